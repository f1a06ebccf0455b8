//! Random ids.
#![allow(unsafe_code)]

use nix::errno::Errno;

use crate::model::{Error, Id, Result};

/// Asks the kernel each time, so that a forked process never repeats its parent's ids.
pub fn id() -> Result<Id> {
    let mut bytes = [0u8; 8];
    // Ids must differ, and need not be secret: early in a boot, waiting for entropy would only stall.
    let mut flags = libc::GRND_INSECURE;
    loop {
        // SAFETY: the pointer and the length describe `bytes`, which outlives the call.
        match Errno::result(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), flags) }) {
            Ok(8) => return Ok(Id(u64::from_ne_bytes(bytes))),
            Ok(_) | Err(Errno::EINTR) => {}
            Err(Errno::EINVAL) if flags != 0 => flags = 0,
            Err(errno) => return Err(Error::io("cannot draw a random id", errno)),
        }
    }
}
