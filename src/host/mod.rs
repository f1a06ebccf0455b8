//! Reads the machine from sysfs and procfs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::model::{CpuSet, Error, Machine, NodeSet, PageSize, Result};

/// The directory that holds `sys` and `proc`: `/`, or a captured machine.
#[derive(Debug, Clone)]
pub struct Host {
    root: PathBuf,
}

/// One node's pool of one page size, in pages.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct HugepagePool {
    pub total: u64,
    /// Not yet touched, whether or not a mapping has reserved them.
    pub free: u64,
}

/// The memory of a machine at one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MemorySample {
    /// Each node's memory in bytes, hugepages included.
    pub totals: BTreeMap<u32, u64>,
    pub pools: BTreeMap<(u32, PageSize), HugepagePool>,
    /// Pages that mappings have reserved and not touched. The kernel does not say on which node.
    pub reserved: BTreeMap<PageSize, u64>,
}

/// Kept-open files that tell cheaply whether CPUs or memory nodes came or went.
#[derive(Debug)]
pub struct Presence {}

impl Presence {
    /// The online CPUs, and the nodes that have memory.
    pub fn read(&self) -> Result<(CpuSet, NodeSet)> {
        Err(Error::internal("not built yet"))
    }
}

impl Host {
    pub fn new(root: &Path) -> Host {
        Host { root: root.to_owned() }
    }

    pub fn discover(&self) -> Result<Machine> {
        Err(Error::internal("not built yet"))
    }

    pub fn presence(&self) -> Result<Presence> {
        Err(Error::internal("not built yet"))
    }

    /// Reads again what `discover` found of the machine's memory.
    pub fn sample_memory(&self, _machine: &Machine) -> Result<MemorySample> {
        Err(Error::internal("not built yet"))
    }

    pub fn boot_id(&self) -> Result<[u8; 16]> {
        Err(Error::internal("not built yet"))
    }
}
