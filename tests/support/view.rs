//! What the kernel says of a process and its cgroups.

use std::path::{Path, PathBuf};

use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::cpuset::CpuSetController;
use cgroups_rs::fs::memory::MemController;

use super::guest::Guest;
use super::read;

/// A field of `/proc/PID/status`.
#[track_caller]
pub fn status(pid: u32, field: &str) -> String {
    let text = read(format!("/proc/{pid}/status"));
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("process {pid} has no {field}")).trim().to_owned()
}

/// The CPUs that a process may run on, as a kernel list.
#[track_caller]
pub fn cpus(pid: u32) -> String {
    status(pid, "Cpus_allowed_list")
}

/// The nodes that a process may take memory from, as a kernel list.
#[track_caller]
pub fn mems(pid: u32) -> String {
    status(pid, "Mems_allowed_list")
}

/// v1 shows "no limit" as the largest multiple of the page size that fits a signed 64-bit number.
const V1_UNLIMITED_FROM: u64 = 1 << 62;

/// The bytes in a limit file, or `None` for no limit.
pub fn limit(text: &str) -> Option<u64> {
    (text != "max").then(|| text.parse().unwrap()).filter(|&bytes| bytes < V1_UNLIMITED_FROM)
}

/// A limit of `None` is no limit. Each is that of the process's own cgroup, whatever its ancestors have.
impl Guest {
    /// The directory of a process's cgroup for `controller`. In hybrid mode `unified` names the v2 hierarchy.
    #[track_caller]
    pub fn cgroup_of(self, pid: u32, controller: &str) -> PathBuf {
        let listed_as = if self.is_v2() || controller == "unified" { "" } else { controller };
        let text = read(format!("/proc/{pid}/cgroup"));
        let path = text.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == listed_as).then_some(path)
        });
        self.hierarchy(controller).join(path.unwrap_or_else(|| panic!("no {controller} cgroup in {text:?}")))
    }

    /// A file of a process's cgroup, such as `cpu.max`. The name tells the controller.
    #[track_caller]
    pub fn cgroup_file(self, pid: u32, file: &str) -> String {
        read(self.cgroup_of(pid, file.split('.').next().unwrap()).join(file))
    }

    #[track_caller]
    pub fn effective_cpus(self, cgroup: &Path) -> String {
        read(cgroup.join(if self.is_v2() { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" }))
    }

    /// `cpuset.cpus` as cgroups-rs reads it: a list of inclusive ranges.
    pub fn written_cpus(self, pid: u32) -> Vec<(u64, u64)> {
        CpuSetController::new(self.cgroup_of(pid, "cpuset"), self.hierarchy("cpuset"), self.is_v2())
            .cpuset()
            .cpus
    }

    /// The quota and the period in microseconds, as cgroups-rs reads them.
    pub fn bandwidth(self, pid: u32) -> (Option<u64>, u64) {
        let cpu = self.cpu_controller(pid);
        (u64::try_from(cpu.cfs_quota().unwrap()).ok(), cpu.cfs_period().unwrap())
    }

    /// `cpu.shares` on v1 and `cpu.weight` on v2, as cgroups-rs reads them.
    pub fn shares_or_weight(self, pid: u32) -> u64 {
        self.cpu_controller(pid).shares().unwrap()
    }

    /// The memory limit in bytes, as cgroups-rs reads it.
    pub fn memory_limit(self, pid: u32) -> Option<u64> {
        let memory =
            MemController::new(self.cgroup_of(pid, "memory"), self.hierarchy("memory"), self.is_v2());
        if !self.is_v2() {
            return limit(&memory.memory_stat().limit_in_bytes.to_string());
        }
        match memory.get_mem().unwrap().max.expect("the cgroup has no memory.max") {
            MaxValue::Max => None,
            MaxValue::Value(bytes) => Some(bytes.try_into().unwrap()),
        }
    }

    /// The fault limit and the reservation limit in bytes, for a size such as `2MB`. cgroups-rs can read neither fully.
    #[track_caller]
    pub fn hugetlb_limits(self, pid: u32, size: &str) -> (Option<u64>, Option<u64>) {
        let ending = if self.is_v2() { "max" } else { "limit_in_bytes" };
        let read = |kind: &str| limit(&self.cgroup_file(pid, &format!("hugetlb.{size}.{kind}{ending}")));
        (read(""), read("rsvd."))
    }

    fn cpu_controller(self, pid: u32) -> CpuController {
        CpuController::new(self.cgroup_of(pid, "cpu"), self.hierarchy("cpu"), self.is_v2())
    }
}
