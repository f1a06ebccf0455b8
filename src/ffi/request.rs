//! The one request object behind every change.

use std::collections::BTreeMap;
use std::ptr;

use super::boundary::{Outcome, Part, Text, free, required};
use super::draft::{Draft, Editable, edit, put};
use super::error::cgpin_code;
use super::grant::cgpin_grant;
use super::member::cgpin_member;
use super::resources::cgpin_resources;
use super::words::{
    Numbered, cgpin_align, cgpin_core_kind, cgpin_cpu_options, cgpin_enforcement, cgpin_node_order,
    cgpin_scope, cpu_options,
};
use crate::model::{Enforcement, Id, Name, Overhead, Policy};

/// A change to one workload: its name, and what the call is to do.
///
/// A setter that fails returns a code and also spoils the request, so that the call fails with the
/// setter's error: there is no need to check each. A call refuses a setting that it does not take.
///
/// Ownership: the caller's; free it with cgpin_request_free(). Calls leave it as it is.
/// Threads: one may set it, or any number may use it in calls. Fork: plain memory.
pub struct cgpin_request {
    pub(super) name: Outcome<Name>,
    pub(super) draft: Draft<RequestFields>,
    pub(super) limits: Part<cgpin_resources>,
    pub(super) reserve: Part<cgpin_resources>,
    pub(super) members: Vec<Part<cgpin_member>>,
}

#[derive(Default)]
pub struct RequestFields {
    pub id: Option<Id>,
    pub binding_id: Option<Id>,
    pub token: Option<String>,
    pub dry_run: bool,
    pub wait_ms: u64,
    pub force: bool,
    pub kill: bool,
    pub labels: BTreeMap<String, String>,
    pub enforcement: Option<Enforcement>,
    pub shared_only: bool,
    pub isolate: bool,
    pub auto_release: bool,
    pub policy: Policy,
    pub overhead: Overhead,
}

impl Editable for cgpin_request {
    type Value = RequestFields;

    fn draft(&mut self) -> &mut Draft<RequestFields> {
        &mut self.draft
    }
}

impl cgpin_request {
    fn new(name: Outcome<Name>) -> Box<Self> {
        let (draft, limits, reserve, members) = Default::default();
        Box::new(cgpin_request { name, draft, limits, reserve, members })
    }
}

/// Starts a request for the workload of this name. Never NULL: a bad name spoils the request.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_new(name: Text<'_>) -> Box<cgpin_request> {
    cgpin_request::new(name.parse("the workload's name"))
}

/// Starts a request for a change to this very grant, by its name and id, so that the change never
/// reaches a successor under the same name. Never NULL.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_new_for_grant(grant: Option<&cgpin_grant>) -> Box<cgpin_request> {
    let mut request = cgpin_request::new(required(grant, "the grant").map(|grant| grant.value.name.clone()));
    edit(Some(&mut *request), "set_id", |asked| put(&mut asked.id, grant.map(|grant| grant.value.id)));
    request
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_free(request: Option<Box<cgpin_request>>) {
    free(request);
}

/// The request's member of this name, which is added if it is new. Members start in the order added.
///
/// A NULL name stands for "main" in a new member, and otherwise for the workload's only member.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_member(
    request: Option<&mut cgpin_request>,
    name: Text<'_>,
) -> *mut cgpin_member {
    let Some(request) = request else { return ptr::null_mut() };
    let mut member = cgpin_member::default();
    edit(Some(&mut member), "name", |asked| {
        put(&mut asked.name, name.optional("the member's name")?.map(str::parse).transpose()?)
    });
    if let Ok(new) = member.draft.value()
        && let Some(known) = request
            .members
            .iter()
            .find(|known| known.get().draft.value().is_ok_and(|known| known.name == new.name))
    {
        return known.pointer();
    }
    let member = Part::new(member);
    let pointer = member.pointer();
    request.members.push(member);
    pointer
}

/// Bandwidth, weight, memory and hugepages of the workload as a whole. Each defaults to the members' peak.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_limits(request: Option<&mut cgpin_request>) -> *mut cgpin_resources {
    request.map_or(ptr::null_mut(), |request| request.limits.pointer())
}

/// Totals of exclusive CPUs, pinned memory, hugepages and devices to hold for members, present and future.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_reserve(request: Option<&mut cgpin_request>) -> *mut cgpin_resources {
    request.map_or(ptr::null_mut(), |request| request.reserve.pointer())
}

/// Meant for the grant with this id only; see cgpin_grant_id().
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_id(request: Option<&mut cgpin_request>, id: Text<'_>) -> cgpin_code {
    edit(request, "set_id", |asked| put(&mut asked.id, Some(id.parse("the id")?)))
}

/// Releases or removes only while a member has this binding; see cgpin_member_grant_binding_id().
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_binding_id(
    request: Option<&mut cgpin_request>,
    id: Text<'_>,
) -> cgpin_code {
    edit(request, "set_binding_id", |asked| put(&mut asked.binding_id, Some(id.parse("the binding id")?)))
}

/// A call that repeats the token gets the first answer. The library's own retries need none: set one
/// to retry after a timeout, or after a restart of the caller.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_token(
    request: Option<&mut cgpin_request>,
    token: Text<'_>,
) -> cgpin_code {
    edit(request, "set_token", |asked| put(&mut asked.token, Some(token.required("the token")?.to_owned())))
}

/// Gives the answer and changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_dry_run(request: Option<&mut cgpin_request>, on: bool) -> cgpin_code {
    edit(request, "set_dry_run", |asked| put(&mut asked.dry_run, on))
}

/// Waits this long for room before it gives CGPIN_ERR_DEFERRED.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_wait_ms(
    request: Option<&mut cgpin_request>,
    milliseconds: u64,
) -> cgpin_code {
    edit(request, "set_wait_ms", |asked| put(&mut asked.wait_ms, milliseconds))
}

/// Lowers a memory limit under current use, which may kill the workload.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_force(request: Option<&mut cgpin_request>, on: bool) -> cgpin_code {
    edit(request, "set_force", |asked| put(&mut asked.force, on))
}

/// Kills the tasks left in cgpin's own cgroups. Without it they give CGPIN_ERR_BUSY.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_kill(request: Option<&mut cgpin_request>, on: bool) -> cgpin_code {
    edit(request, "set_kill", |asked| put(&mut asked.kill, on))
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_label(
    request: Option<&mut cgpin_request>,
    key: Text<'_>,
    value: Text<'_>,
) -> cgpin_code {
    edit(request, "set_label", |asked| {
        let (key, value) = (key.required("the label's key")?, value.required("the label's value")?);
        asked.labels.insert(key.to_owned(), value.to_owned());
        Ok(())
    })
}

/// The default is adopted if a member names a cgroup or a unit, and own otherwise.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_enforcement(
    request: Option<&mut cgpin_request>,
    enforcement: cgpin_enforcement,
) -> cgpin_code {
    edit(request, "set_enforcement", |asked| {
        put(&mut asked.enforcement, Some(Numbered::from_number(enforcement)?))
    })
}

/// Promises never to ask for a cpuset of its own, so that one write can move all such workloads.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_shared_only(request: Option<&mut cgpin_request>, on: bool) -> cgpin_code {
    edit(request, "set_shared_only", |asked| put(&mut asked.shared_only, on))
}

/// Takes the host's tasks and interrupts off the exclusive CPUs.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_isolate(request: Option<&mut cgpin_request>, on: bool) -> cgpin_code {
    edit(request, "set_isolate", |asked| put(&mut asked.isolate, on))
}

/// Ends the grant once every member has run and ended, or its adopted cgroup is gone.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_auto_release(
    request: Option<&mut cgpin_request>,
    on: bool,
) -> cgpin_code {
    edit(request, "set_auto_release", |asked| put(&mut asked.auto_release, on))
}

/// Added to the limits of the whole, where it has any. `memory` is in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_overhead(
    request: Option<&mut cgpin_request>,
    millicores: u64,
    memory: u64,
) -> cgpin_code {
    edit(request, "set_overhead", |asked| put(&mut asked.overhead, Overhead { millicores, memory }))
}

/// This and the next five override the machine's policy.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_align(
    request: Option<&mut cgpin_request>,
    align: cgpin_align,
) -> cgpin_code {
    edit(request, "set_align", |asked| put(&mut asked.policy.align, Some(Numbered::from_number(align)?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_scope(
    request: Option<&mut cgpin_request>,
    scope: cgpin_scope,
) -> cgpin_code {
    edit(request, "set_scope", |asked| put(&mut asked.policy.scope, Some(Numbered::from_number(scope)?)))
}

/// Replaces the machine's CPU options. 0 means none.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_cpu_options(
    request: Option<&mut cgpin_request>,
    options: cgpin_cpu_options,
) -> cgpin_code {
    edit(request, "set_cpu_options", |asked| put(&mut asked.policy.cpu_options, Some(cpu_options(options)?)))
}

/// Among sets of nodes of one size, prefers the closest together.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_prefer_closest_nodes(
    request: Option<&mut cgpin_request>,
    on: bool,
) -> cgpin_code {
    edit(request, "set_prefer_closest_nodes", |asked| put(&mut asked.policy.prefer_closest_nodes, Some(on)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_node_order(
    request: Option<&mut cgpin_request>,
    order: cgpin_node_order,
) -> cgpin_code {
    edit(request, "set_node_order", |asked| {
        put(&mut asked.policy.node_order, Some(Numbered::from_number(order)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_request_set_core_kind(
    request: Option<&mut cgpin_request>,
    kind: cgpin_core_kind,
) -> cgpin_code {
    edit(request, "set_core_kind", |asked| {
        put(&mut asked.policy.core_kind, Some(Numbered::from_number(kind)?))
    })
}
