//! The sums over all workloads that a placement needs. Their size depends on the machine alone.

use super::{CpuSet, Workload};

/// A function of the set of workloads: the order in which they came leaves no trace.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Books {
    /// The CPUs that workloads hold exclusively.
    pub exclusive: CpuSet,
}

impl Books {
    pub fn add(&mut self, workload: &Workload) {
        self.exclusive |= &workload.held_cpus();
    }

    pub fn remove(&mut self, workload: &Workload) {
        self.exclusive -= &workload.held_cpus();
    }
}
