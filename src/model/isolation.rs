//! Taking the host off a grant's exclusive CPUs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CgroupPath, CpuSet, Enforcement, Workload, word_enum};

word_enum! {
    /// How the host's tasks are kept off.
    IsolationMethod, "isolation method" {
        /// Each member's cpuset is an isolated partition.
        Partition = "partition",
        /// The host's systemd slices are confined to the other CPUs.
        Slices = "slices",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct IsolationConfig {
    /// Without it, a partition is tried first.
    pub method: Option<IsolationMethod>,
    /// How often the daemon looks at the host's masks while CPUs are isolated.
    pub check_interval_ms: Option<u64>,
}

impl IsolationConfig {
    pub fn allows(&self, method: IsolationMethod) -> bool {
        self.method.is_none_or(|only| only == method)
    }

    pub fn check_interval(&self) -> Duration {
        Duration::from_millis(self.check_interval_ms.unwrap_or(10_000))
    }
}

/// What isolating a grant has achieved.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Isolation {
    pub method: IsolationMethod,
    /// The exclusive CPUs of the members that have a cgroup.
    pub cpus: CpuSet,
    /// What may still run on them, such as a managed interrupt.
    pub unmoved: Vec<String>,
    /// Whether irqbalance runs, which may move interrupts back.
    pub irqbalance: bool,
}

/// A bound member of an isolated workload.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Island {
    pub cgroup: CgroupPath,
    /// Empty for a member on the shared pool.
    pub cpus: CpuSet,
    pub method: IsolationMethod,
    /// Whether its parent is its workload's cgroup.
    pub is_own: bool,
}

impl Workload {
    pub fn islands(&self) -> impl Iterator<Item = Island> {
        self.members.iter().filter_map(|member| {
            Some(Island {
                method: self.isolation?,
                cgroup: member.binding.as_ref()?.cgroup.clone(),
                cpus: member.placement.cpus.clone(),
                is_own: self.enforcement == Enforcement::Own,
            })
        })
    }

    pub fn isolated_cpus(&self) -> CpuSet {
        cpus_of(&self.islands().collect::<Vec<_>>())
    }
}

pub fn cpus_of<'a>(islands: impl IntoIterator<Item = &'a Island>) -> CpuSet {
    islands.into_iter().fold(CpuSet::new(), |all, island| all | &island.cpus)
}
