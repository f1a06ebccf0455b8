//! Extended attributes of an open file.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

const MAX_VALUE_BYTES: usize = 8192;

pub fn get(file: BorrowedFd<'_>, name: &CStr) -> nix::Result<Option<Vec<u8>>> {
    let mut value = [0u8; MAX_VALUE_BYTES];
    // SAFETY: the name ends in NUL, and the pointer and the length describe `value`.
    let length =
        unsafe { libc::fgetxattr(file.as_raw_fd(), name.as_ptr(), value.as_mut_ptr().cast(), value.len()) };
    match Errno::result(length) {
        Ok(length) => Ok(value.get(..length.unsigned_abs()).map(<[u8]>::to_vec)),
        Err(Errno::ENODATA) => Ok(None),
        Err(errno) => Err(errno),
    }
}

/// `None` removes the attribute.
pub fn set(file: BorrowedFd<'_>, name: &CStr, value: Option<&[u8]>) -> nix::Result<()> {
    let result = match value {
        // SAFETY: the name ends in NUL, and the pointer and the length describe `value`.
        Some(value) => unsafe {
            libc::fsetxattr(file.as_raw_fd(), name.as_ptr(), value.as_ptr().cast(), value.len(), 0)
        },
        // SAFETY: the name ends in NUL.
        None => unsafe { libc::fremovexattr(file.as_raw_fd(), name.as_ptr()) },
    };
    match Errno::result(result) {
        Ok(_) | Err(Errno::ENODATA) => Ok(()),
        Err(errno) => Err(errno),
    }
}
