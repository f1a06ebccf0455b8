//! The root of the static library that `mk/library.mk` links. It is no module of the crate.

extern crate cgpin;
