//! Whether the kernel holds what the books say.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Health {
    /// True exactly when there are no problems.
    pub healthy: bool,
    pub problems: Vec<String>,
    /// Things to know that break no promise.
    pub notes: Vec<String>,
    /// The release of the engine that answered.
    pub version: String,
    /// Whether a daemon answered, and not the embedded engine.
    pub served: bool,
    /// Rises with every recorded change.
    pub generation: u64,
    pub workloads: u64,
}

impl Health {
    pub fn add_problem(&mut self, problem: String) {
        self.healthy = false;
        self.problems.push(problem);
    }
}
