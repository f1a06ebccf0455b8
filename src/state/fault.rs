//! Faults for the unit tests: a kill after a given number of bytes, and a full file system.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

thread_local! {
    static BYTES_LEFT: Cell<usize> = const { Cell::new(usize::MAX) };
    /// How many more files can be given blocks.
    pub static ALLOCATIONS_LEFT: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Killed;

/// Unwinds when it is dropped. The store cleans up no file in a destructor, so this acts as a kill.
pub struct Kill;

impl Drop for Kill {
    fn drop(&mut self) {
        resume_unwind(Box::new(Killed));
    }
}

/// The part of a write that happens, and the kill that follows if that is not all of it.
pub fn cut(bytes: &[u8]) -> (&[u8], Option<Kill>) {
    let left = BYTES_LEFT.get();
    BYTES_LEFT.set(left.saturating_sub(bytes.len()));
    if left < bytes.len() { (&bytes[..left], Some(Kill)) } else { (bytes, None) }
}

/// A system call that counts as one byte.
pub fn step() {
    drop(cut(&[0]));
}

pub fn allocation() -> io::Result<()> {
    step();
    let left = ALLOCATIONS_LEFT.get().checked_sub(1).ok_or(io::Error::from_raw_os_error(libc::ENOSPC))?;
    ALLOCATIONS_LEFT.set(left);
    Ok(())
}

/// Whether `work` finished within `bytes`.
pub fn survives(bytes: usize, work: impl FnOnce()) -> bool {
    BYTES_LEFT.set(bytes);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    BYTES_LEFT.set(usize::MAX);
    match outcome {
        Err(panic) if !panic.is::<Killed>() => resume_unwind(panic),
        outcome => outcome.is_ok(),
    }
}
