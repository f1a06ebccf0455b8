//! A member of a request.

use std::ptr;

use super::boundary::{Part, Text};
use super::draft::{Draft, Editable, edit, put};
use super::error::cgpin_code;
use super::resources::cgpin_resources;
use super::words::{Numbered, cgpin_role};
use crate::model::{CgroupPath, Name, Role};

/// The member that a request describes or addresses.
///
/// Ownership: a part of a cgpin_request, and freed with it. Threads and fork: as the request.
#[derive(Default)]
pub struct cgpin_member {
    pub(super) draft: Draft<MemberFields>,
    pub(super) resources: Part<cgpin_resources>,
}

#[derive(Default)]
pub struct MemberFields {
    pub name: Option<Name>,
    pub role: Role,
    pub cgroup: Option<CgroupPath>,
    pub unit: Option<String>,
    pub pid: Option<i32>,
}

impl Editable for cgpin_member {
    type Value = MemberFields;

    fn draft(&mut self) -> &mut Draft<MemberFields> {
        &mut self.draft
    }
}

/// The member's resources, to be filled in.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_member_resources(member: Option<&mut cgpin_member>) -> *mut cgpin_resources {
    member.map_or(ptr::null_mut(), |member| member.resources.pointer())
}

/// The default is CGPIN_ROLE_APP.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_member_set_role(member: Option<&mut cgpin_member>, role: cgpin_role) -> cgpin_code {
    edit(member, "set_role", |asked| put(&mut asked.role, Role::from_number(role)?))
}

/// The cgroup to adopt, as /proc/PID/cgroup names it: "/machine/vm1", without the mount point.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_member_set_cgroup(member: Option<&mut cgpin_member>, cgroup: Text<'_>) -> cgpin_code {
    edit(member, "set_cgroup", |asked| put(&mut asked.cgroup, Some(cgroup.parse("the cgroup")?)))
}

/// The systemd unit whose cgroup to adopt.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_member_set_unit(member: Option<&mut cgpin_member>, unit: Text<'_>) -> cgpin_code {
    edit(member, "set_unit", |asked| put(&mut asked.unit, Some(unit.required("the unit")?.to_owned())))
}

/// A process to move into the member's cgroup. An adopted or external member that names no cgroup
/// or unit is bound to the cgroup of this process instead.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_member_set_pid(member: Option<&mut cgpin_member>, pid: i32) -> cgpin_code {
    edit(member, "set_pid", |asked| put(&mut asked.pid, Some(pid)))
}
