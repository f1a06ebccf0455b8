//! Pure write plans, and their executor for cgroup v1 and v2.

use std::os::fd::OwnedFd;

use crate::model::{CgroupPath, CgroupReport, Error, Result};

/// The mounted hierarchies that have the controllers cgpin uses. Needs no privilege.
#[derive(Debug)]
pub struct Hierarchies {}

impl Hierarchies {
    pub fn discover() -> Result<Hierarchies> {
        Err(Error::internal("not built yet"))
    }
    pub fn report(&self) -> CgroupReport {
        CgroupReport { mode: crate::model::CgroupMode::V2, controllers: Default::default() }
    }
    /// A descriptor for `CLONE_INTO_CGROUP`; `Unsupported` on v1.
    pub fn open_for_clone(&self, _cgroup: &CgroupPath) -> Result<OwnedFd> {
        Err(Error::internal("not built yet"))
    }
}
