//! What the books hold for a member, or for a workload as a whole.

use std::collections::BTreeMap;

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
