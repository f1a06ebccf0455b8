//! Thin wrappers of system calls.

#[cfg(feature = "daemon")]
pub mod activation;
pub mod file;
pub mod process;
pub mod random;
pub mod uevent;
pub mod xattr;
