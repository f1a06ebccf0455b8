//! Decides where workloads go: (machine, ledger, request) -> placed workload or refusal. No I/O.

use crate::model::{
    Config, CpuSet, Error, Ledger, Machine, Member, NodeMemory, Policy, Pools, Result, Supply, Workload,
};

/// A machine and its configuration, indexed for deciding.
#[derive(Debug)]
pub struct Placer {
    pools: Pools,
}

impl Placer {
    /// Fails if the configuration does not suit the machine.
    pub fn new(_machine: &Machine, _config: &Config) -> Result<Placer> {
        Err(Error::internal("not built yet"))
    }

    /// For hardware that changed under a configuration in force: drops what no longer suits the
    /// machine, and says what. Fails only for a machine that is not valid in itself.
    pub fn tolerant(_machine: &Machine, _config: &Config) -> Result<(Placer, Vec<String>)> {
        Err(Error::internal("not built yet"))
    }

    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    /// The machine's defaults, filled in.
    pub fn policy(&self) -> Policy {
        Policy::default()
    }

    pub fn allocatable_cpus(&self) -> CpuSet {
        CpuSet::new()
    }

    pub fn node_memory(&self, _ledger: &Ledger, _supply: &Supply) -> Vec<NodeMemory> {
        Vec::new()
    }

    /// Places a validated workload that is not in the ledger.
    pub fn admit(&self, _ledger: &Ledger, _supply: &Supply, _workload: Workload) -> Result<Workload> {
        Err(Error::internal("not built yet"))
    }

    /// Places a new member of a workload that is in the ledger, and appends it.
    pub fn add_member(
        &self,
        _ledger: &Ledger,
        _supply: &Supply,
        _workload: &Workload,
        _member: Member,
    ) -> Result<Workload> {
        Err(Error::internal("not built yet"))
    }

    /// Places `wanted`, a copy of the ledger's `current` in which only resources and limits differ.
    pub fn resize(
        &self,
        _ledger: &Ledger,
        _supply: &Supply,
        _current: &Workload,
        _wanted: Workload,
    ) -> Result<Workload> {
        Err(Error::internal("not built yet"))
    }

    /// Fits a workload of the ledger to changed hardware: keeps what is valid, drops offline CPUs,
    /// tops up where it can, and sets or clears `Degraded::Shortfall`. `None` if nothing changes.
    pub fn refit(&self, _ledger: &Ledger, _supply: &Supply, _workload: &Workload) -> Option<Workload> {
        None
    }
}

/// Takes a member out, and frees what no other member and no reserved total holds.
pub fn remove_member(workload: &mut Workload, index: usize) {
    workload.members.remove(index);
}

/// Marks a member as started. The first app to start retires the inits and frees their surplus.
pub fn start_member(workload: &mut Workload, index: usize) {
    workload.members[index].started = true;
}
