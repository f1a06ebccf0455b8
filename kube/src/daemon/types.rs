//! The parts of `io.cgpin` that the bridge reads and writes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

pub const NAMESPACE_LABEL: &str = "io.kubernetes.pod.namespace";
pub const NAME_LABEL: &str = "io.kubernetes.pod.name";
pub const UID_LABEL: &str = "io.kubernetes.pod.uid";
/// Marks the workloads that the bridge admitted, and so may release.
pub const SANDBOX_LABEL: &str = "io.cgpin.sandbox";
/// Marks the workload of a ResourceClaim, and holds the claim's `NAMESPACE/NAME/UID`.
pub const CLAIM_LABEL: &str = "io.cgpin.claim";
/// Starts the name of each variable that gives a container a claim. The value is the claim's workload.
pub const CLAIM_VARIABLE: &str = "CGPIN_CLAIM_";

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    pub name: String,
    pub id: String,
    pub owner: u32,
    pub labels: BTreeMap<String, String>,
    pub shared_only: bool,
    pub members: Vec<Member>,
}

impl Grant {
    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub name: String,
    pub role: String,
    pub resources: Resources,
    pub exclusive_cpus: IdList,
    #[serde(default)]
    pub idle_siblings: IdList,
    pub pinned_mems: IdList,
    pub values: Values,
    pub cgroup: Option<String>,
    #[serde(default)]
    pub devices: Vec<Device>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Values {
    pub cpus: String,
    pub cpu_quota: Option<i64>,
    /// -1 is no limit.
    pub hugepages: BTreeMap<String, i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Stats {
    pub limits: Values,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resources {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclusive_cpus: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pin_memory: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_request: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_swap: Option<i64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub hugepages: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub near: Vec<String>,
}

impl Resources {
    pub fn memory_to_pin(&self) -> u64 {
        self.memory_request.or(self.memory.and_then(|bytes| bytes.try_into().ok())).unwrap_or(0)
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub resource: String,
    pub id: String,
    pub nodes: Option<IdList>,
    pub health: Health,
    pub held_by: Option<serde::de::IgnoredAny>,
    pub prepare: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Healthy,
    Unhealthy,
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    pub machine: Hardware,
    pub policy: Policy,
    pub pod_rules: PodRules,
    pub allocatable_cpus: IdList,
    pub free_cpus: IdList,
    pub memory: Vec<NodeMemory>,
    #[serde(default)]
    pub devices: Vec<Device>,
}

#[derive(Debug, Deserialize)]
pub struct Hardware {
    pub cpus: Vec<Cpu>,
}

#[derive(Debug, Deserialize)]
pub struct Cpu {
    pub id: i64,
    pub core: i64,
    pub node: i64,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    pub scope: Option<String>,
    #[serde(default)]
    pub cpu_options: Vec<String>,
}

impl Machine {
    /// The most threads that a core of the node has.
    pub fn threads_per_core(&self, node: i64) -> u64 {
        let mut threads = BTreeMap::new();
        for cpu in self.machine.cpus.iter().filter(|cpu| cpu.node == node) {
            *threads.entry(cpu.core).or_insert(0) += 1;
        }
        threads.into_values().max().unwrap_or(1)
    }
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodRules {
    pub exclusive_cpus: bool,
    pub pin_memory: bool,
}

#[derive(Debug, Deserialize)]
pub struct NodeMemory {
    pub node: i64,
    pub memory: Capacity,
    pub hugepages: BTreeMap<String, Capacity>,
}

#[derive(Debug, Deserialize)]
pub struct Capacity {
    pub allocatable: u64,
    pub free: u64,
}

/// A kernel list of CPUs or nodes, such as `0-3,8`.
#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct IdList {
    pub text: String,
    ranges: Vec<(u16, u16)>,
}

impl IdList {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn ids(&self) -> impl Iterator<Item = i64> {
        self.ranges.iter().flat_map(|&(first, last)| first..=last).map(i64::from)
    }
}

impl TryFrom<String> for IdList {
    type Error = Error;

    fn try_from(text: String) -> Result<IdList> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            first.parse().ok().zip(last.parse().ok())
        };
        match text.split_terminator(',').map(range).collect() {
            Some(ranges) => Ok(IdList { text, ranges }),
            None => Err(Error::invalid(format_args!("{text:?} is no list of ids"))),
        }
    }
}
