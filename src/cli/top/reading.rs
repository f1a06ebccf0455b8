//! A cgroup's counters at one moment. What this host does not count is `None`.

use std::collections::BTreeMap;

use crate::cgroup::{Controller, Hierarchies, Version, usage};
use crate::model::{CgroupPath, PageSize, Result};

/// Times are in microseconds since the cgroup was made.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub cpu_time: Option<u64>,
    pub periods: Option<u64>,
    pub throttled_periods: Option<u64>,
    /// The time in which some task waited for a CPU, and for memory.
    pub cpu_stall: Option<u64>,
    pub memory_stall: Option<u64>,
    pub memory: Option<u64>,
    pub hugepages: u64,
    /// Bytes by node, hugepages included.
    pub by_node: BTreeMap<u32, u64>,
}

/// The number on the line that starts with `key`.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

fn stall(pressure: &str) -> Option<u64> {
    pressure.lines().find(|line| line.starts_with("some "))?.rsplit_once("total=")?.1.parse().ok()
}

/// v1 has one line with the sum, in pages. v2 has one for each kind of memory, in bytes.
fn by_node(stat: &str, version: Version, page_bytes: u64) -> BTreeMap<u32, u64> {
    let (starts, unit): (&[_], _) = match version {
        Version::V1 => (&["hierarchical_total="], page_bytes),
        Version::V2 => (&["anon ", "file "], 1),
    };
    let mut nodes = BTreeMap::<u32, u64>::new();
    for line in stat.lines().filter(|line| starts.iter().any(|start| line.starts_with(start))) {
        for (node, amount) in usage::node_amounts(line) {
            let sum = nodes.entry(node).or_default();
            *sum = sum.saturating_add(amount.saturating_mul(unit));
        }
    }
    nodes
}

impl Reading {
    pub fn of(hierarchies: &Hierarchies, cgroup: &CgroupPath, sizes: &[PageSize]) -> Result<Reading> {
        let version = hierarchies.version();
        let read = |controller, file| -> Result<String> {
            let Some(mount) = hierarchies.mounts().of(controller) else { return Ok(String::new()) };
            Ok(hierarchies.read(mount, cgroup, file)?.unwrap_or_default())
        };
        // A kernel with pressure accounting switched off has the files, and refuses to read them.
        let stall = |file| read(Controller::Cpu, file).ok().and_then(|text| stall(&text));
        let cpu = read(Controller::Cpu, "cpu.stat")?;
        let (cpu_time, memory) = match version {
            Version::V1 => {
                let nanoseconds = read(Controller::Cpu, "cpuacct.usage")?.parse::<u64>().ok();
                (nanoseconds.map(|time| time / 1000), "memory.usage_in_bytes")
            }
            Version::V2 => (field(&cpu, "usage_usec"), "memory.current"),
        };
        let mut reading = Reading {
            cpu_time,
            periods: field(&cpu, "nr_periods"),
            throttled_periods: field(&cpu, "nr_throttled"),
            cpu_stall: stall("cpu.pressure"),
            memory_stall: stall("memory.pressure"),
            memory: read(Controller::Memory, memory)?.parse().ok(),
            hugepages: 0,
            by_node: by_node(
                &read(Controller::Memory, "memory.numa_stat")?,
                version,
                hierarchies.page_bytes(),
            ),
        };
        for size in sizes {
            let used = usage::hugepages(hierarchies, cgroup, *size)?;
            reading.hugepages = reading.hugepages.saturating_add(used.touched);
            for (node, bytes) in used.by_node {
                let sum = reading.by_node.entry(node).or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
        Ok(reading)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_has_its_own_lines_and_units() {
        let v1 = "total=9 N0=9 N1=0\nhierarchical_total=3 N0=1 N1=2\nhierarchical_file=1 N0=1 N1=0";
        let v2 = "anon N0=4096 N1=4096\nfile N0=0 N1=4096\nfile_mapped N0=0 N1=4096\nanon_thp N0=7 N1=7";
        let expected = BTreeMap::from([(0, 4096), (1, 8192)]);
        assert_eq!(
            [by_node(v1, Version::V1, 4096), by_node(v2, Version::V2, 4096)],
            [expected.clone(), expected]
        );
        assert_eq!(stall("some avg10=0.00 total=17\nfull avg10=0.00 total=5"), Some(17));
        assert_eq!(field("nr_periods_x 1\nnr_periods 2", "nr_periods"), Some(2));
    }
}
