//! Tests against a real kernel. `tests/guest/run` runs them one at a time in each guest; elsewhere they are skipped.

#[path = "../support/mod.rs"]
mod support;

mod discovery;
mod harness;
