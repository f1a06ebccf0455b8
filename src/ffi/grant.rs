//! Grants, and lists of them.

use std::ffi::{CString, c_char};
use std::ptr;

use super::boundary::{Json, Text, c_pointer, c_string, free};
use super::idset::cgpin_idset;
use super::member_grant::cgpin_member_grant;
use super::words::{Numbered, cgpin_enforcement};
use crate::model::Grant;

/// What a workload held when the call returned. It does not follow later changes.
///
/// Ownership: borrowed from a reply, a list or an event. Threads: any. Fork: plain memory.
pub struct cgpin_grant {
    pub(super) value: Grant,
    name: CString,
    id: CString,
    labels: Vec<(CString, CString)>,
    cgroup: Option<CString>,
    exclusive_cpus: cgpin_idset,
    degraded: Option<CString>,
    members: Vec<cgpin_member_grant>,
    json: Json,
}

impl From<Grant> for cgpin_grant {
    fn from(value: Grant) -> Self {
        cgpin_grant {
            name: c_string(value.name.as_str()),
            id: c_string(value.id.to_string()),
            labels: value.labels.iter().map(|(key, value)| (c_string(key), c_string(value))).collect(),
            cgroup: value.cgroup.as_ref().map(|cgroup| c_string(cgroup.as_str())),
            exclusive_cpus: (&value.exclusive_cpus).into(),
            degraded: value.degraded.as_ref().map(c_string),
            members: value.members.iter().map(cgpin_member_grant::from).collect(),
            json: Json::default(),
            value,
        }
    }
}

/// Grants in the order of their names.
///
/// Ownership: the caller's if cgpin_client_list() gave it; free it with cgpin_grant_list_free().
/// Threads: any. Fork: plain memory.
pub struct cgpin_grant_list {
    grants: Vec<cgpin_grant>,
}

impl From<Vec<Grant>> for cgpin_grant_list {
    fn from(grants: Vec<Grant>) -> Self {
        cgpin_grant_list { grants: grants.into_iter().map(cgpin_grant::from).collect() }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_name(grant: Option<&cgpin_grant>) -> *const c_char {
    c_pointer(grant.map(|grant| &grant.name))
}

/// 16 hex digits that tell this grant from any other under the same name.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_id(grant: Option<&cgpin_grant>) -> *const c_char {
    c_pointer(grant.map(|grant| &grant.id))
}

/// The user id of the caller that was granted it, or UINT32_MAX for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_owner(grant: Option<&cgpin_grant>) -> u32 {
    grant.map_or(u32::MAX, |grant| grant.value.owner)
}

/// NULL if there is no such label.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_label(grant: Option<&cgpin_grant>, key: Text<'_>) -> *const c_char {
    let key = key.required("the key").ok().map(str::as_bytes);
    let label = grant.and_then(|grant| grant.labels.iter().find(|label| Some(label.0.as_bytes()) == key));
    c_pointer(label.map(|label| &label.1))
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_enforcement(grant: Option<&cgpin_grant>) -> cgpin_enforcement {
    grant.map_or(0, |grant| grant.value.enforcement.number())
}

/// The parent of the members' cgroups under own enforcement, and otherwise NULL.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_cgroup(grant: Option<&cgpin_grant>) -> *const c_char {
    c_pointer(grant.and_then(|grant| grant.cgroup.as_ref()))
}

/// Every CPU that the workload holds, reserved totals included.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_exclusive_cpus(grant: Option<&cgpin_grant>) -> Option<&cgpin_idset> {
    Some(&grant?.exclusive_cpus)
}

/// Why the workload has less than it was granted, or NULL if it has it all.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_degraded(grant: Option<&cgpin_grant>) -> *const c_char {
    c_pointer(grant.and_then(|grant| grant.degraded.as_ref()))
}

/// The member of this name, or for a NULL name the only member. NULL if there is no such member.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_member<'a>(
    grant: Option<&'a cgpin_grant>,
    name: Text<'_>,
) -> Option<&'a cgpin_member_grant> {
    let grant = grant?;
    grant.members.get(match name.optional("the name").ok()? {
        Some(name) => grant.value.members.iter().position(|member| member.name.as_str() == name)?,
        None => (grant.members.len() == 1).then_some(0)?,
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_member_count(grant: Option<&cgpin_grant>) -> usize {
    grant.map_or(0, |grant| grant.members.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_member_at(
    grant: Option<&cgpin_grant>,
    index: usize,
) -> Option<&cgpin_member_grant> {
    grant?.members.get(index)
}

/// The whole grant, as Varlink's type Grant.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_json(grant: Option<&cgpin_grant>) -> *const c_char {
    grant.map_or(ptr::null(), |grant| grant.json.of(&grant.value))
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_list_count(list: Option<&cgpin_grant_list>) -> usize {
    list.map_or(0, |list| list.grants.len())
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_list_at(list: Option<&cgpin_grant_list>, index: usize) -> Option<&cgpin_grant> {
    list?.grants.get(index)
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_grant_list_free(list: Option<Box<cgpin_grant_list>>) {
    free(list);
}
