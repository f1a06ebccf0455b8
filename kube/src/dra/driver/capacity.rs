//! The device of each NUMA node, and how much of it the scheduler may give to claims. No I/O.

use std::collections::BTreeSet;

use k8s_openapi::api::resource::v1::{
    CapacityRequestPolicy, CapacityRequestPolicyRange, Device, DeviceAttribute, DeviceCapacity,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::quantity::{self, canonical};
use crate::daemon::{CLAIM_LABEL, Grant, Machine, Member, NodeMemory};

pub const DEVICE_PREFIX: &str = "numa-";
/// Hardware threads, with those that a claim keeps idle.
pub const CPUS: &str = "exclusiveCpus";
pub const MEMORY: &str = "memory";
/// The page size follows: `hugepages2Mi`.
pub const HUGEPAGES_PREFIX: &str = "hugepages";
pub const WHOLE_CORES: &str = "full-pcpus-only";

/// Kubernetes 1.37's standard name, and the one that drivers took from DRANET before that.
const NODE_ATTRIBUTES: [&str; 2] = ["resource.kubernetes.io/numaNode", "dra.net/numaNode"];
const MEMORY_STEP: u64 = 1 << 20;

/// Claims tie their CPUs to a node by its memory, so a node without any has no device.
pub fn devices(machine: &Machine, grants: &[Grant]) -> Vec<Device> {
    let nodes = machine.memory.iter().filter(|node| node.memory.allocatable > 0);
    nodes.map(|node| device(machine, grants, node)).collect()
}

/// The scheduler subtracts the claims by itself, so what they hold counts as free.
fn device(machine: &Machine, grants: &[Grant], memory: &NodeMemory) -> Device {
    let node = memory.node;
    let on_node = |member: &&Member| member.pinned_mems.ids().any(|id| id == node);
    // Any user can give a workload the label of a claim.
    let claims = grants.iter().filter(|grant| grant.owner == 0 && grant.labels.contains_key(CLAIM_LABEL));
    let claimed: Vec<_> = claims.flat_map(|grant| &grant.members).filter(on_node).collect();
    let held =
        claimed.iter().flat_map(|member| member.exclusive_cpus.ids().chain(member.idle_siblings.ids()));
    let usable: BTreeSet<_> = machine.free_cpus.ids().chain(held).collect();
    let cpus = machine.machine.cpus.iter().filter(|cpu| cpu.node == node && usable.contains(&cpu.id)).count();
    let threads = machine.threads_per_core(node);
    let has_whole_cores = machine.policy.cpu_options.iter().any(|option| option == WHOLE_CORES);

    // While memory is pinned to this node together with others, none can be pinned to it alone.
    let is_in_group = grants.iter().flat_map(|grant| &grant.members).filter(on_node).any(|member| {
        let is_sized = member.resources.memory_to_pin() > 0 || !member.resources.hugepages.is_empty();
        is_sized && member.pinned_mems.ids().count() > 1
    });
    let bytes = |free: u64, of: &dyn Fn(&Member) -> u64, step: u64| {
        let free = if is_in_group { 0 } else { free };
        capacity(claimed.iter().map(|member| of(member)).fold(free, u64::saturating_add), step)
    };
    let hugepages = memory.hugepages.iter().filter_map(|(size, pool)| {
        let step = quantity::parse(&Quantity(size.clone()))?;
        let of = |member: &Member| member.resources.hugepages.get(size).copied().unwrap_or(0);
        Some((format!("{HUGEPAGES_PREFIX}{size}"), bytes(pool.free, &of, step)))
    });
    let capacities = [
        (CPUS.to_owned(), capacity(cpus as u64, if has_whole_cores { threads } else { 1 })),
        (
            MEMORY.to_owned(),
            bytes(memory.memory.free, &|member| member.resources.memory_to_pin(), MEMORY_STEP),
        ),
    ];
    let attributes = NODE_ATTRIBUTES
        .map(|name| (name, node))
        .into_iter()
        .chain([("threadsPerCore", threads.cast_signed())]);
    let attribute = |(name, int): (&str, i64)| {
        (name.to_owned(), DeviceAttribute { int: Some(int), ..Default::default() })
    };
    Device {
        name: format!("{DEVICE_PREFIX}{node}"),
        allow_multiple_allocations: Some(true),
        attributes: Some(attributes.map(attribute).collect()),
        capacity: Some(capacities.into_iter().chain(hugepages).collect()),
        ..Device::default()
    }
}

/// Without a default of 0, a claim that does not name a capacity takes all of it. The API server refuses a step
/// above the value.
fn capacity(amount: u64, step: u64) -> DeviceCapacity {
    let value = amount - amount.checked_rem(step).unwrap_or(0);
    let range = CapacityRequestPolicyRange { min: canonical(0), step: Some(canonical(step)), max: None };
    DeviceCapacity {
        value: canonical(value),
        request_policy: Some(CapacityRequestPolicy {
            default: Some(canonical(0)),
            valid_range: (value > 0).then_some(range),
            valid_values: None,
        }),
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// CPUs 0-3 are the two cores of node 0, and 4-7 those of node 1.
    pub fn machine(free_cpus: &str, free_memory: u64, options: Value) -> Machine {
        let cpus: Vec<_> = (0..8).map(|id| json!({"id": id, "core": id / 2, "node": id / 4})).collect();
        let node = |node, free| {
            let pages = json!({"2Mi": {"allocatable": 8 << 20, "free": 8 << 20}});
            json!({"node": node, "memory": {"allocatable": 1 << 30, "free": free}, "hugepages": pages})
        };
        let machine = json!({
            "machine": {"cpus": cpus}, "policy": {"cpuOptions": options}, "allocatableCpus": "1-7", "freeCpus": free_cpus,
            "podRules": {"exclusiveCpus": true, "pinMemory": true}, "memory": [node(0, 1 << 30), node(1, free_memory)],
        });
        serde_json::from_value(machine).unwrap()
    }

    fn grant(labels: Value, nodes: &str) -> Grant {
        let member = json!({
            "name": "m", "role": "app", "resources": {"memoryRequest": 1 << 29}, "exclusiveCpus": "4", "idleSiblings": "5",
            "pinnedMems": nodes, "values": {},
        });
        let grant = json!({"name": "w", "id": "1", "owner": 0, "labels": labels, "sharedOnly": false, "members": [member]});
        serde_json::from_value(grant).unwrap()
    }

    fn values(devices: Vec<Device>) -> Vec<String> {
        let values =
            |device: Device| device.capacity.unwrap().into_values().map(|it| it.value.0).collect::<Vec<_>>();
        devices.into_iter().map(|device| values(device).join(" ")).collect()
    }

    #[test]
    fn a_claim_changes_no_capacity_and_any_other_grant_does() {
        let (empty, used) = (machine("1-7", 1 << 30, json!([])), machine("1-3,6-7", 1 << 29, json!([])));
        assert_eq!(values(devices(&empty, &[])), ["3 8Mi 1Gi", "4 8Mi 1Gi"]);
        assert_eq!(devices(&used, &[grant(json!({CLAIM_LABEL: "a/b/c"}), "1")]), devices(&empty, &[]));
        assert_eq!(values(devices(&used, &[grant(json!({}), "1")])), ["3 8Mi 1Gi", "2 8Mi 512Mi"]);
        let of_a_user = Grant { owner: 1000, ..grant(json!({CLAIM_LABEL: "a/b/c"}), "1") };
        assert_eq!(values(devices(&used, &[of_a_user])), ["3 8Mi 1Gi", "2 8Mi 512Mi"]);
        assert_eq!(values(devices(&used, &[grant(json!({}), "0-1")])), ["3 0 0", "2 0 0"]);
    }

    #[test]
    fn a_machine_of_whole_cores_offers_only_those() {
        assert_eq!(values(devices(&machine("1-7", 0, json!([WHOLE_CORES])), &[])), ["2 8Mi 1Gi", "4 8Mi 0"]);
    }
}
