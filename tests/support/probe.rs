//! Runs `tests/guest/probe.rs`, which reports from inside a workload, and reads its report.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use serde::Deserialize;

use super::process::Process;

/// The step that waits for [`Process::write_line`], so that the probe can be moved first.
pub const WAIT: &str = "wait";
/// The step that keeps the probe and its mappings after the report.
pub const HOLD: &str = "hold";

/// The step that maps and touches hugepages.
pub fn huge(page_bytes: u64, bytes: u64) -> String {
    format!("huge={page_bytes}:{bytes}")
}

/// The step that maps and touches ordinary pages.
pub fn touch(bytes: u64) -> String {
    format!("touch={bytes}")
}

/// Cargo puts tests in `deps` and the probe in `examples` beside it.
pub fn path() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples/probe")
}

pub fn spawn(steps: &[&str]) -> Process {
    Process::spawn(Command::new(path()).args(steps))
}

#[derive(Debug, Deserialize)]
pub struct Report {
    pub pid: u32,
    /// A kernel list, such as `0-3`.
    pub cpus: String,
    pub mems: String,
    /// The text of `/proc/self/cgroup`.
    pub cgroups: String,
    pub env_cpus: Option<String>,
    pub env_mems: Option<String>,
    /// One for each step that maps.
    pub mappings: Vec<Mapping>,
}

#[derive(Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Mapping {
    /// Every page was touched, and they lie on these nodes.
    OnNodes(Vec<u32>),
    /// The name of mmap's errno.
    Failed(String),
}

impl Mapping {
    pub fn enomem() -> Self {
        Self::Failed("ENOMEM".to_owned())
    }
}

impl Report {
    #[track_caller]
    pub fn parse(output: impl AsRef<[u8]>) -> Self {
        let output = String::from_utf8_lossy(output.as_ref());
        serde_json::from_str(&output)
            .unwrap_or_else(|error| panic!("{output:?} is no report of the probe: {error}"))
    }

    /// The report of a process that is the probe, or passes on its output.
    #[track_caller]
    pub fn of(process: &mut Process) -> Self {
        Self::parse(process.read_line())
    }
}
