//! Thin wrappers of system calls.

pub mod file;
pub mod process;
pub mod random;
pub mod uevent;
pub mod xattr;
