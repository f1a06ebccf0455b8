//! What the books hold for a member, or for a workload as a whole.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{CpuSet, NodeSet, PageSize, is_default};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Placement {
    /// The exclusive CPUs; empty on the shared pool.
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: CpuSet,
    /// The nodes that memory is pinned to; empty if it is not.
    #[serde(skip_serializing_if = "is_default")]
    pub mems: NodeSet,
    /// Bytes booked on `mems`.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: u64,
    /// Bytes booked on `mems`, by page size.
    #[serde(skip_serializing_if = "is_default")]
    pub hugepages: BTreeMap<PageSize, u64>,
}

/// What memory is booked as.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemoryKind {
    Ordinary,
    Huge(PageSize),
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            MemoryKind::Ordinary => f.write_str("memory"),
            MemoryKind::Huge(size) => write!(f, "{size} hugepages"),
        }
    }
}
