//! Tests against a real kernel. `tests/guest/run` runs them one at a time in each guest; elsewhere they are skipped.

#[path = "../support/mod.rs"]
mod support;

mod confinement;
mod daemon;
mod discovery;
mod harness;
mod limits;
mod reload;
mod rights;
mod run;
mod watch;
