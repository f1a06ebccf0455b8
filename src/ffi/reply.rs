//! The answers to changes.

use std::ffi::{CString, c_char};

use super::boundary::{c_pointer, c_string, free};
use super::grant::cgpin_grant;
use super::idset::cgpin_idset;
use crate::model::{GrantReply, ReleaseReply, Update};

/// The answer to a change, or to cgpin_client_get(). Freeing it releases nothing.
///
/// Ownership: the caller's; free it with cgpin_reply_free(). Threads: any. Fork: plain memory.
pub struct cgpin_reply {
    grant: Option<cgpin_grant>,
    released: bool,
    updates: Vec<cgpin_update>,
}

/// A new cpuset for a member of another workload under external enforcement, for the caller to write.
///
/// Ownership: borrowed from a cgpin_reply. Threads: any. Fork: plain memory.
pub struct cgpin_update {
    name: CString,
    member: CString,
    cpus: cgpin_idset,
    mems: cgpin_idset,
}

fn updates(updates: &[Update]) -> Vec<cgpin_update> {
    let convert = |update: &Update| cgpin_update {
        name: c_string(update.name.as_str()),
        member: c_string(update.member.as_str()),
        cpus: (&update.cpus).into(),
        mems: (&update.mems).into(),
    };
    updates.iter().map(convert).collect()
}

impl From<GrantReply> for cgpin_reply {
    fn from(reply: GrantReply) -> Self {
        cgpin_reply { grant: Some(reply.grant.into()), released: false, updates: updates(&reply.updates) }
    }
}

impl From<ReleaseReply> for cgpin_reply {
    fn from(reply: ReleaseReply) -> Self {
        cgpin_reply { grant: None, released: reply.released, updates: updates(&reply.updates) }
    }
}

/// NULL after a release or the removal of a member.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_reply_grant(reply: Option<&cgpin_reply>) -> Option<&cgpin_grant> {
    reply?.grant.as_ref()
}

/// Whether a release or a removal freed something. False if it was gone already or the id was stale.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_reply_released(reply: Option<&cgpin_reply>) -> bool {
    reply.is_some_and(|reply| reply.released)
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_reply_update_count(reply: Option<&cgpin_reply>) -> usize {
    reply.map_or(0, |reply| reply.updates.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_reply_update_at(reply: Option<&cgpin_reply>, index: usize) -> Option<&cgpin_update> {
    reply?.updates.get(index)
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_reply_free(reply: Option<Box<cgpin_reply>>) {
    free(reply);
}

/// The workload's name.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_update_name(update: Option<&cgpin_update>) -> *const c_char {
    c_pointer(update.map(|update| &update.name))
}

/// The member's name.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_update_member(update: Option<&cgpin_update>) -> *const c_char {
    c_pointer(update.map(|update| &update.member))
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_update_cpus(update: Option<&cgpin_update>) -> Option<&cgpin_idset> {
    Some(&update?.cpus)
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_update_mems(update: Option<&cgpin_update>) -> Option<&cgpin_idset> {
    Some(&update?.mems)
}
