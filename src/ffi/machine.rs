//! The machine's topology, and what is free on it.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::ptr;

use super::boundary::{Json, free};
use super::idset::cgpin_idset;
use super::words::{Numbered, cgpin_cgroup_mode};
use crate::model::{Capacity, CpuSet, MachineReport, NodeSet, PageSize};

/// The machine when the call returned.
///
/// Ownership: the caller's; free it with cgpin_machine_free(). Threads: any. Fork: plain memory.
pub struct cgpin_machine {
    value: MachineReport,
    online_cpus: cgpin_idset,
    reserved_cpus: cgpin_idset,
    shared_cpus: cgpin_idset,
    allocatable_cpus: cgpin_idset,
    free_cpus: cgpin_idset,
    nodes: cgpin_idset,
    node_cpus: BTreeMap<u32, cgpin_idset>,
    json: Json,
}

impl From<MachineReport> for cgpin_machine {
    fn from(value: MachineReport) -> Self {
        let nodes: NodeSet = value.machine.nodes.iter().map(|node| node.id).collect();
        let cpus_on = |node| -> CpuSet {
            value.machine.cpus.iter().filter(|cpu| cpu.node == node).map(|cpu| cpu.id).collect()
        };
        cgpin_machine {
            online_cpus: (&value.machine.online_cpus()).into(),
            reserved_cpus: (&value.reserved_cpus).into(),
            shared_cpus: (&value.shared_cpus).into(),
            allocatable_cpus: (&value.allocatable_cpus).into(),
            free_cpus: (&value.free_cpus).into(),
            nodes: (&nodes).into(),
            node_cpus: nodes.iter().map(|node| (node, (&cpus_on(node)).into())).collect(),
            json: Json::default(),
            value,
        }
    }
}

fn capacity(machine: Option<&cgpin_machine>, node: u32, page_size: u64) -> Option<Capacity> {
    let node = machine?.value.memory.iter().find(|memory| memory.node == node)?;
    match page_size {
        0 => Some(node.memory),
        _ => node.hugepages.get(&PageSize::from_bytes(page_size).ok()?).copied(),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_cgroup_mode(machine: Option<&cgpin_machine>) -> cgpin_cgroup_mode {
    machine.map_or(0, |machine| machine.value.cgroups.mode.number())
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_online_cpus(machine: Option<&cgpin_machine>) -> Option<&cgpin_idset> {
    Some(&machine?.online_cpus)
}

/// The CPUs that are never granted exclusively.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_reserved_cpus(machine: Option<&cgpin_machine>) -> Option<&cgpin_idset> {
    Some(&machine?.reserved_cpus)
}

/// The shared pool.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_shared_cpus(machine: Option<&cgpin_machine>) -> Option<&cgpin_idset> {
    Some(&machine?.shared_cpus)
}

/// The CPUs that can be granted exclusively on the empty machine.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_allocatable_cpus(machine: Option<&cgpin_machine>) -> Option<&cgpin_idset> {
    Some(&machine?.allocatable_cpus)
}

/// Those of them that nobody holds.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_free_cpus(machine: Option<&cgpin_machine>) -> Option<&cgpin_idset> {
    Some(&machine?.free_cpus)
}

/// The online NUMA nodes.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_nodes(machine: Option<&cgpin_machine>) -> Option<&cgpin_idset> {
    Some(&machine?.nodes)
}

/// NULL if there is no such node.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_node_cpus(
    machine: Option<&cgpin_machine>,
    node: u32,
) -> Option<&cgpin_idset> {
    machine?.node_cpus.get(&node)
}

/// What can be pinned on the empty node: in hugepages of `page_size`, or for 0 in ordinary memory.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_allocatable_bytes(
    machine: Option<&cgpin_machine>,
    node: u32,
    page_size: u64,
) -> u64 {
    capacity(machine, node, page_size).unwrap_or_default().allocatable
}

/// What is left of that.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_free_bytes(
    machine: Option<&cgpin_machine>,
    node: u32,
    page_size: u64,
) -> u64 {
    capacity(machine, node, page_size).unwrap_or_default().free
}

/// All of it, with cores, caches and distances, as the reply of Varlink's GetMachine.
#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_json(machine: Option<&cgpin_machine>) -> *const c_char {
    machine.map_or(ptr::null(), |machine| machine.json.of(&machine.value))
}

#[unsafe(no_mangle)]
pub extern "C" fn cgpin_machine_free(machine: Option<Box<cgpin_machine>>) {
    free(machine);
}
