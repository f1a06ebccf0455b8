//! Sets of CPUs or nodes, as lists and as masks.

use std::ffi::{CString, c_char, c_ulong, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use super::boundary::{attempt, c_pointer, c_string, required};
use super::error::{CGPIN_ERR_SHORT_BUFFER, cgpin_code, cgpin_error};
use crate::model::{CpuSet, IdKind, IdSet};

/// A set of CPU or NUMA node ids, of any width.
///
/// Ownership: borrowed from the object that gave it. Threads: any. Fork: plain memory.
pub struct cgpin_idset {
    ids: CpuSet,
    list: OnceLock<CString>,
}

impl<K: IdKind> From<&IdSet<K>> for cgpin_idset {
    fn from(ids: &IdSet<K>) -> Self {
        cgpin_idset { ids: ids.iter().collect(), list: OnceLock::new() }
    }
}

/// The kernel's masks are arrays of `unsigned long`, in the machine's byte order.
fn mask_words(ids: &CpuSet) -> Vec<c_ulong> {
    let mut words = Vec::new();
    for id in ids.iter() {
        words.resize((id / c_ulong::BITS) as usize + 1, 0);
        if let Some(word) = words.last_mut() {
            *word |= 1 << (id % c_ulong::BITS);
        }
    }
    words
}

/// The set in the kernel's list syntax, such as "0-3,8", or "" if it is empty.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_idset_list(set: Option<&cgpin_idset>) -> *const c_char {
    c_pointer(set.map(|set| set.list.get_or_init(|| c_string(set.ids.to_string()))))
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_idset_count(set: Option<&cgpin_idset>) -> usize {
    set.map_or(0, |set| set.ids.len() as usize)
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_idset_contains(set: Option<&cgpin_idset>, id: u32) -> bool {
    set.is_some_and(|set| set.ids.contains(id))
}

/// Fills `size` bytes at `mask` with the set, as a cpu_set_t or the node mask of mbind().
///
/// `*needed`, unless `needed` is NULL, gets the least size that will do. It does so also on
/// CGPIN_ERR_SHORT_BUFFER, which leaves the mask as it was. `mask` may be NULL if `size` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgpin_idset_mask(
    set: Option<&cgpin_idset>,
    mask: *mut c_void,
    size: usize,
    needed: Option<&mut MaybeUninit<usize>>,
    error: Option<&mut MaybeUninit<Box<cgpin_error>>>,
) -> cgpin_code {
    attempt(error, || {
        let words = mask_words(&required(set, "the set")?.ids);
        required((size == 0 || !mask.is_null()).then_some(()), "the mask")?;
        let bytes = size_of_val(words.as_slice());
        if let Some(needed) = needed {
            needed.write(bytes);
        }
        if size < bytes {
            let message = format!("the mask has {size} bytes, and the set needs {bytes}");
            return Err(cgpin_error::new(CGPIN_ERR_SHORT_BUFFER, message));
        }
        // SAFETY: the caller lends `size` bytes, which `bytes` does not exceed. Bytes need no alignment,
        // and a null pointer is allowed with a count of 0.
        unsafe {
            mask.cast::<u8>().write_bytes(0, size);
            mask.cast::<u8>().copy_from_nonoverlapping(words.as_ptr().cast(), bytes);
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_is_as_wide_as_its_highest_id() {
        let words = mask_words(&"0-1,8191".parse().unwrap());
        assert_eq!(size_of_val(words.as_slice()), 1024);
        assert_eq!((words[0], words[words.len() - 1]), (3, 1 << (c_ulong::BITS - 1)));
        assert_eq!(words.iter().map(|word| word.count_ones()).sum::<u32>(), 3);
    }
}
