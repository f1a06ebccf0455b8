//! What the running kernel offers.

#![allow(unsafe_code)]

/// The version of Landlock's interface. `None` if Landlock is not built in, or not switched on.
pub fn landlock_abi() -> Option<u32> {
    const CREATE_RULESET_VERSION: u32 = 1;
    let no_attributes = std::ptr::null::<libc::c_void>();
    // SAFETY: with this flag the call reads no memory and makes no descriptor.
    let abi = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, no_attributes, 0usize, CREATE_RULESET_VERSION)
    };
    abi.try_into().ok()
}
