//! The model's enumerations and limits as numbers. No enumeration uses 0, which a getter gives for NULL.

use super::boundary::Outcome;
use crate::model::{
    Alignment, CgroupMode, CoreKind, CpuOption, DeviceHealth, Enforcement, Error, Limit, NodeOrder, Role,
    Scope,
};

/// No limit, as a quota, a memory limit or a timeout.
pub const CGPIN_UNLIMITED: i64 = -1;
/// From a getter: cgpin leaves this value as the kernel or the cgroup's maker has it.
pub const CGPIN_UNSET: i64 = -2;

pub fn limit_number(limit: Option<Limit>) -> i64 {
    limit.map_or(CGPIN_UNSET, i64::from)
}

/// When a member runs.
pub type cgpin_role = u32;
pub const CGPIN_ROLE_APP: cgpin_role = 1;
/// Starts before the apps and runs beside them.
pub const CGPIN_ROLE_SIDECAR: cgpin_role = 2;
/// Runs to completion before the members after it, which may reuse what it held.
pub const CGPIN_ROLE_INIT: cgpin_role = 3;

/// Who makes and writes a workload's cgroups.
pub type cgpin_enforcement = u32;
/// cgpin makes the cgroups in its own tree.
pub const CGPIN_ENFORCEMENT_OWN: cgpin_enforcement = 1;
/// The caller made them, and cgpin writes the cpuset and what the request names.
pub const CGPIN_ENFORCEMENT_ADOPTED: cgpin_enforcement = 2;
/// The caller writes the values that cgpin returns. A bound member is treated as adopted.
pub const CGPIN_ENFORCEMENT_EXTERNAL: cgpin_enforcement = 3;

/// How strictly CPUs, memory and devices must share NUMA nodes.
pub type cgpin_align = u32;
pub const CGPIN_ALIGN_NONE: cgpin_align = 1;
pub const CGPIN_ALIGN_BEST_EFFORT: cgpin_align = 2;
pub const CGPIN_ALIGN_RESTRICTED: cgpin_align = 3;
pub const CGPIN_ALIGN_SINGLE_NUMA_NODE: cgpin_align = 4;

/// What is aligned as one.
pub type cgpin_scope = u32;
pub const CGPIN_SCOPE_MEMBER: cgpin_scope = 1;
pub const CGPIN_SCOPE_WORKLOAD: cgpin_scope = 2;

/// Which nodes win among equally good ones.
pub type cgpin_node_order = u32;
pub const CGPIN_NODE_ORDER_LOWEST: cgpin_node_order = 1;
pub const CGPIN_NODE_ORDER_PACK: cgpin_node_order = 2;
pub const CGPIN_NODE_ORDER_SPREAD: cgpin_node_order = 3;

/// The kind of a core on a hybrid CPU.
pub type cgpin_core_kind = u32;
pub const CGPIN_CORE_KIND_PERFORMANCE: cgpin_core_kind = 1;
pub const CGPIN_CORE_KIND_EFFICIENCY: cgpin_core_kind = 2;

/// What a device's provider last said of it.
pub type cgpin_device_health = u32;
pub const CGPIN_DEVICE_HEALTHY: cgpin_device_health = 1;
pub const CGPIN_DEVICE_UNHEALTHY: cgpin_device_health = 2;
pub const CGPIN_DEVICE_UNKNOWN: cgpin_device_health = 3;

/// How the host mounts its cgroups.
pub type cgpin_cgroup_mode = u32;
pub const CGPIN_CGROUP_MODE_V1: cgpin_cgroup_mode = 1;
pub const CGPIN_CGROUP_MODE_V2: cgpin_cgroup_mode = 2;
/// The controllers are on v1, and a v2 hierarchy is mounted beside them.
pub const CGPIN_CGROUP_MODE_HYBRID: cgpin_cgroup_mode = 3;

/// CGPIN_CPU_OPTION_ bits, joined with |.
pub type cgpin_cpu_options = u32;
pub const CGPIN_CPU_OPTION_FULL_PCPUS_ONLY: cgpin_cpu_options = 1;
pub const CGPIN_CPU_OPTION_STRICT_CPU_RESERVATION: cgpin_cpu_options = 2;
pub const CGPIN_CPU_OPTION_PREFER_ALIGN_CPUS_BY_UNCORECACHE: cgpin_cpu_options = 4;
pub const CGPIN_CPU_OPTION_DISTRIBUTE_CPUS_ACROSS_NUMA: cgpin_cpu_options = 8;
pub const CGPIN_CPU_OPTION_ALIGN_BY_SOCKET: cgpin_cpu_options = 16;
pub const CGPIN_CPU_OPTION_DISTRIBUTE_CPUS_ACROSS_CORES: cgpin_cpu_options = 32;

pub trait Numbered: Sized {
    fn number(self) -> u32;
    fn from_number(number: u32) -> Outcome<Self>;
}

macro_rules! numbered {
    ($($type:ident, $prefix:literal { $($variant:ident = $number:ident,)* })*) => {$(
        impl Numbered for $type {
            fn number(self) -> u32 {
                match self { $(Self::$variant => $number,)* }
            }

            fn from_number(number: u32) -> Outcome<Self> {
                match number {
                    $($number => Ok(Self::$variant),)*
                    _ => Err(Error::invalid(format!("{number} is not a {} value of this release", $prefix)).into()),
                }
            }
        }
    )*};
}

numbered! {
    Role, "CGPIN_ROLE_" {
        App = CGPIN_ROLE_APP,
        Sidecar = CGPIN_ROLE_SIDECAR,
        Init = CGPIN_ROLE_INIT,
    }
    Enforcement, "CGPIN_ENFORCEMENT_" {
        Own = CGPIN_ENFORCEMENT_OWN,
        Adopted = CGPIN_ENFORCEMENT_ADOPTED,
        External = CGPIN_ENFORCEMENT_EXTERNAL,
    }
    Alignment, "CGPIN_ALIGN_" {
        None = CGPIN_ALIGN_NONE,
        BestEffort = CGPIN_ALIGN_BEST_EFFORT,
        Restricted = CGPIN_ALIGN_RESTRICTED,
        SingleNumaNode = CGPIN_ALIGN_SINGLE_NUMA_NODE,
    }
    Scope, "CGPIN_SCOPE_" {
        Member = CGPIN_SCOPE_MEMBER,
        Workload = CGPIN_SCOPE_WORKLOAD,
    }
    NodeOrder, "CGPIN_NODE_ORDER_" {
        Lowest = CGPIN_NODE_ORDER_LOWEST,
        Pack = CGPIN_NODE_ORDER_PACK,
        Spread = CGPIN_NODE_ORDER_SPREAD,
    }
    CoreKind, "CGPIN_CORE_KIND_" {
        Performance = CGPIN_CORE_KIND_PERFORMANCE,
        Efficiency = CGPIN_CORE_KIND_EFFICIENCY,
    }
    DeviceHealth, "CGPIN_DEVICE_" {
        Healthy = CGPIN_DEVICE_HEALTHY,
        Unhealthy = CGPIN_DEVICE_UNHEALTHY,
        Unknown = CGPIN_DEVICE_UNKNOWN,
    }
    CgroupMode, "CGPIN_CGROUP_MODE_" {
        V1 = CGPIN_CGROUP_MODE_V1,
        V2 = CGPIN_CGROUP_MODE_V2,
        Hybrid = CGPIN_CGROUP_MODE_HYBRID,
    }
    CpuOption, "CGPIN_CPU_OPTION_" {
        FullPcpusOnly = CGPIN_CPU_OPTION_FULL_PCPUS_ONLY,
        StrictCpuReservation = CGPIN_CPU_OPTION_STRICT_CPU_RESERVATION,
        PreferAlignCpusByUncorecache = CGPIN_CPU_OPTION_PREFER_ALIGN_CPUS_BY_UNCORECACHE,
        DistributeCpusAcrossNuma = CGPIN_CPU_OPTION_DISTRIBUTE_CPUS_ACROSS_NUMA,
        AlignBySocket = CGPIN_CPU_OPTION_ALIGN_BY_SOCKET,
        DistributeCpusAcrossCores = CGPIN_CPU_OPTION_DISTRIBUTE_CPUS_ACROSS_CORES,
    }
}

pub fn cpu_options(bits: cgpin_cpu_options) -> Outcome<Vec<CpuOption>> {
    (0..u32::BITS)
        .map(|place| bits & (1 << place))
        .filter(|bit| *bit != 0)
        .map(CpuOption::from_number)
        .collect()
}
