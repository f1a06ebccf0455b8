//! A workload as the ledger records it. The state file stores this type, so its fields are a format.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::model::limits::{MAX_LABELS, MAX_MEMBERS};
use crate::model::{
    CgroupPath, CpuSet, Enforcement, Error, Field, HeldDevice, Id, MAX_AMOUNT, MemberSpec, Name, Overhead,
    Placement, Policy, Resources, Result, Role, Shares, Sum, WorkloadSpec, at_most_one, check_range,
    check_text, is_default, peak,
};

const LEFTOVER: &str = "leftover";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    pub name: Name,
    pub id: Id,
    /// The user id of the caller that admitted it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub owner: u32,
    #[serde(default, rename = "receipt", skip_serializing_if = "is_default")]
    pub idempotency_key: Option<IdempotencyKey>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub enforcement: Enforcement,
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared_only: bool,
    /// Its cgroups lie in the tree's `pool`. Chosen at its admission, because v2 cannot move a cgroup.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_pool_group: bool,
    /// Chosen at the admission of a workload that asks to be isolated.
    #[serde(default, skip_serializing_if = "is_default")]
    pub isolation: Option<crate::model::IsolationMethod>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub auto_release: bool,
    /// Admitted by `Apply`, which may also release it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub declared: bool,
    /// Its unit released it while restarting. It keeps what it holds until the unit admits it again, or stays down.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restarting: bool,
    /// Not a grant, but an adopted cgroup whose tasks outlived theirs and follow the shared pool.
    #[serde(default, skip_serializing_if = "is_default")]
    pub leftover: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub policy: Policy,
    /// Admitted under the machine's `full-pcpus-only`. A grant from before that option was not promised it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub whole_cores: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: Option<Box<Resources>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub overhead: Overhead,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reserve: Option<Box<Resources>>,
    /// What is allocated to the workload as a whole: the reserved totals, and hugepages that members inherit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reservation: Option<Box<Placement>>,
    /// CPUs that no member has, but that tasks may still run on because an undo failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held_back: CpuSet,
    /// Why the workload has less than it was granted, if it has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub degraded: Option<Degraded>,
    pub members: Vec<Member>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Degraded {
    /// The hardware no longer has what was granted. Placement sets and clears this.
    Shortfall(String),
    /// A change failed and so did its undo. A successful repair clears this.
    FailedUndo(String),
    /// The admission itself failed and so did its undo. Only a release ends this.
    FailedAdmission(String),
}

impl Degraded {
    pub fn reason(&self) -> &str {
        let (Degraded::Shortfall(reason) | Degraded::FailedUndo(reason) | Degraded::FailedAdmission(reason)) =
            self;
        reason
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub name: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
    #[serde(default, rename = "receipt", skip_serializing_if = "is_default")]
    pub idempotency_key: Option<IdempotencyKey>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resources: Resources,
    #[serde(default, skip_serializing_if = "is_default")]
    pub placement: Placement,
    /// An own member always has one; the others once they are bound.
    #[serde(default, skip_serializing_if = "is_default")]
    pub binding: Option<Binding>,
    /// Whether a task has been seen in its cgroup.
    #[serde(default, skip_serializing_if = "is_default")]
    pub started: bool,
    /// An init member that has finished: it holds nothing, and any task left runs on the shared pool.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retired: bool,
    /// The OOM kills that a daemon has seen. A unit's own count goes with its cgroup at each restart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub oom_kills: u64,
}

/// Ties one instance of a member to a cgroup.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub id: Id,
    pub cgroup: CgroupPath,
    /// The systemd unit that owns the cgroup, if one does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unit: Option<String>,
    /// What the unit had before cgpin set its properties, and gets back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unit_originals: crate::model::UnitProperties,
    /// The CPUs to which an adopted cgroup's ancestors confined it when it was bound, if not all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub within: Option<CpuSet>,
    /// The cgroup was used before, so its CPU time does not prove that this instance ran.
    #[serde(default, rename = "has_past", skip_serializing_if = "is_default")]
    pub is_reused: bool,
    /// An adopted cgroup in a subtree to which the cpuset controller is not delegated.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lacks_cpuset: bool,
}

impl Binding {
    /// A binding to a cgroup that no unit owns.
    pub fn new(id: Id, cgroup: CgroupPath) -> Binding {
        Binding {
            id,
            cgroup,
            unit: None,
            unit_originals: Default::default(),
            within: Default::default(),
            is_reused: false,
            lacks_cpuset: false,
        }
    }
}

/// Recognises a retry: the caller's token, and a checksum of the request that came with it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdempotencyKey {
    pub token: Box<str>,
    pub request: u32,
}

impl Member {
    /// A member that has no placement and no cgroup yet.
    pub fn new(spec: &MemberSpec) -> Member {
        Member {
            name: spec.name.clone(),
            role: spec.role,
            idempotency_key: Default::default(),
            resources: spec.resources.clone(),
            placement: Default::default(),
            binding: None,
            started: false,
            retired: false,
            oom_kills: 0,
        }
    }

    /// Whether it runs on the shared pool, or on the part of it that `cpusetCpus` names.
    pub fn is_shared(&self) -> bool {
        self.placement.cpus.is_empty()
    }

    /// Whether its cpuset changes with the shared pool.
    pub fn follows_pool(&self) -> bool {
        self.is_shared() || self.resources.also_shared == Some(true)
    }
}

impl Workload {
    /// A validated workload that has no placement and no cgroups yet.
    pub fn new(spec: &WorkloadSpec, id: Id, owner: u32) -> Result<Workload> {
        let boxed = |resources: &Resources| (!is_default(resources)).then(|| Box::new(resources.clone()));
        let names_cgroup = spec.members.iter().any(|member| member.cgroup.is_some() || member.unit.is_some());
        let implied = if names_cgroup { Enforcement::Adopted } else { Enforcement::Own };
        let workload = Workload {
            name: spec.name.clone(),
            id,
            owner,
            idempotency_key: None,
            labels: spec.labels.clone(),
            enforcement: spec.enforcement.unwrap_or(implied),
            shared_only: spec.shared_only,
            in_pool_group: false,
            isolation: None,
            auto_release: spec.auto_release,
            declared: false,
            restarting: false,
            leftover: false,
            policy: spec.policy.clone(),
            limits: boxed(&spec.limits),
            overhead: spec.overhead,
            reserve: boxed(&spec.reserve),
            reservation: None,
            whole_cores: false,
            held_back: Default::default(),
            degraded: None,
            members: spec.members.iter().map(Member::new).collect(),
        };
        workload.validate()?;
        Ok(workload)
    }

    /// The record that keeps an adopted cgroup on the shared pool for as long as it has tasks.
    pub fn leftover(binding: &Binding) -> Result<Workload> {
        let members = vec![MemberSpec::new(Name::main(), Role::App, Resources::default())];
        let spec = WorkloadSpec {
            enforcement: Some(Enforcement::Adopted),
            auto_release: true,
            ..WorkloadSpec::new(Name::generated(LEFTOVER, binding.id), members)
        };
        let mut leftover = Workload { leftover: true, ..Workload::new(&spec, binding.id, 0)? };
        for only in &mut leftover.members {
            (only.binding, only.started) = (Some(binding.clone()), true);
        }
        Ok(leftover)
    }

    /// Whether the name is of the form that only leftovers may have.
    pub fn has_reserved_name(&self) -> bool {
        self.name
            .as_str()
            .split_once('-')
            .is_some_and(|(prefix, id)| prefix == LEFTOVER && id.parse::<Id>().is_ok())
    }

    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.members.iter().filter_map(|member| member.binding.as_ref())
    }

    /// Whether the grant can end without a further call.
    pub fn can_end(&self) -> bool {
        self.auto_release || self.restarting
    }

    /// Whether it needs writes outside its cgroups: to the host's files, or to its threads' affinities.
    pub fn is_tuned(&self) -> bool {
        let is_tuned = |asked: &Resources| asked.has_host_settings() || asked.thread_per_cpu.is_some();
        self.members.iter().any(|member| !member.is_shared() && is_tuned(&member.resources))
    }

    /// Whether the record changes when a task of it starts or exits.
    pub fn awaits_tasks(&self) -> bool {
        self.can_end() || self.members.iter().any(|member| !member.started)
    }

    /// Whether it holds nothing, and each member runs on the whole shared pool.
    pub fn is_ordinary(&self) -> bool {
        !self.holds_anything() && self.members.iter().all(|member| member.resources.cpuset_cpus.is_none())
    }

    pub fn moves_with_pool_group(&self) -> bool {
        self.in_pool_group && self.is_ordinary()
    }

    /// Whether release 0.1.0, which drops the fields that it does not know, would lose something of the record.
    pub fn needs_second_format(&self) -> bool {
        let members = self.members.iter().map(|member| &member.resources);
        let mut asked = members.chain(self.limits.as_deref()).chain(self.reserve.as_deref());
        let is_later = |field: Field| field as usize > Field::Near as usize;
        self.in_pool_group
            || self.declared
            || self.bindings().any(|binding| binding.lacks_cpuset)
            || asked.any(|resources| resources.named().any(is_later))
    }

    /// Every placement of the workload: its members' and its own.
    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        self.members.iter().map(|member| &member.placement).chain(self.reservation.as_deref())
    }

    /// Whether the workload holds any CPUs, memory or devices.
    pub fn holds_anything(&self) -> bool {
        !self.held_back.is_empty()
            || self.reservation.is_some()
            || self.members.iter().any(|member| !is_default(&member.placement))
    }

    /// The CPUs of `boot_isolated` that members run on without excluding one another.
    pub fn shared_among(&self, boot_isolated: &CpuSet) -> CpuSet {
        let named = self.members.iter().filter_map(|member| member.resources.boot_isolated_cpuset());
        named.fold(CpuSet::new(), |all, cpus| all | cpus) & boot_isolated
    }

    /// Every CPU that no other workload may have.
    pub fn held_cpus(&self) -> CpuSet {
        self.placements().fold(CpuSet::clone(&self.held_back), |held, placement| held | &placement.cpus)
    }

    /// A device that the whole and a member hold, or an init and a later member, is listed once for each.
    pub fn held_devices(&self) -> impl Iterator<Item = &HeldDevice> {
        self.placements().flat_map(Placement::claimed)
    }

    /// The weight of the whole, if it or any member names one.
    pub fn shares(&self) -> Option<Shares> {
        let of_members = || {
            self.members.iter().find_map(|member| member.resources.shares())?;
            let each =
                |member: &Member| (member.role, member.resources.shares().unwrap_or(Shares::DEFAULT).get());
            Some(peak(self.members.iter().map(each)))
        };
        let named = self.limits.as_ref().and_then(|limits| limits.shares());
        let total = named.map(Shares::get).or_else(of_members)?;
        Some(Shares::clamped(total.saturating_add(self.overhead.millicores.saturating_mul(1024) / 1000)))
    }

    /// The position of a member. A workload with one member needs no name for it.
    pub fn member_index(&self, name: Option<&Name>) -> Result<usize> {
        let names = || self.members.iter().map(|member| member.name.as_str()).collect::<Vec<_>>().join(", ");
        match name {
            None if self.members.len() == 1 => Ok(0),
            _ if self.members.is_empty() => {
                Err(Error::not_found(format!("{} has no members yet", self.name)))
            }
            None => {
                Err(Error::invalid(format!("{} has several members; name one of: {}", self.name, names())))
            }
            Some(name) => self.members.iter().position(|member| member.name == *name).ok_or_else(|| {
                Error::not_found(format!("{} has no member {name}; it has: {}", self.name, names()))
            }),
        }
    }

    /// Checks what holds on any machine.
    pub fn validate(&self) -> Result<()> {
        if self.members.len() > MAX_MEMBERS || self.labels.len() > MAX_LABELS {
            return Err(Error::limit_exceeded(format!(
                "a workload has at most {MAX_MEMBERS} members and {MAX_LABELS} labels"
            )));
        }
        for (key, value) in self.labels.iter() {
            check_text("the label", key)?;
            if !value.is_empty() {
                check_text("the label value", value)?;
            }
        }
        check_range("overhead.millicores", Some(self.overhead.millicores), 0..=u32::MAX.into())?;
        check_range("overhead.memory", Some(self.overhead.memory), 0..=MAX_AMOUNT)?;
        if let Some(limits) = &self.limits {
            validate_limits(limits).map_err(|error| error.context("limits"))?;
        }
        if let Some(reserve) = &self.reserve {
            self.validate_resources(reserve).map_err(|error| error.context("reserve"))?;
            if let Some(field) = reserve.named().find(|field| field.is_for_exclusive_cpus()) {
                return Err(Error::invalid(format!("reserve: {} is for a member", field.row().name)));
            }
        }
        let mut names = HashSet::new();
        for member in &self.members {
            if self.members.len() > 1 && !names.insert(&member.name) {
                return Err(Error::invalid(format!(
                    "two members are named {}; give each its own name",
                    member.name
                )));
            }
            self.validate_member(&member.resources).map_err(|error| match self.members.len() {
                1 => error,
                _ => error.context(format_args!("member {}", member.name)),
            })?;
        }
        Ok(())
    }

    fn validate_resources(&self, resources: &Resources) -> Result<()> {
        resources.validate()?;
        let own_cpuset =
            resources.exclusive_count() > 0 || resources.cpuset_cpus.is_some() || resources.pins_memory();
        at_most_one(&[("sharedOnly", self.shared_only), ("CPUs or memory nodes of its own", own_cpuset)])
    }

    fn validate_member(&self, resources: &Resources) -> Result<()> {
        self.validate_resources(resources)?;
        let period = resources.period();
        if self.enforcement != Enforcement::Own
            && resources.cpu_period.is_some()
            && resources.demand(period).is_none()
        {
            return Err(Error::invalid(
                "cpuPeriod needs a quota in a cgroup that cgpin did not make; name both",
            ));
        }
        let Some(limits) = &self.limits else { return Ok(()) };
        let above =
            |own: Option<u64>, whole: Option<u64>| own.zip(whole).is_some_and(|(own, whole)| own > whole);
        let quota = |resources: &Resources| resources.demand(period).and_then(|quota| quota.finite());
        let excess = [
            ("quota", above(quota(resources), quota(limits))),
            ("memory limit", above(resources.memory_bytes(), limits.memory_bytes())),
            (
                "hugepage limit",
                resources
                    .hugepages
                    .iter()
                    .any(|(size, own)| above(Some(*own), limits.hugepages.get(size).copied())),
            ),
        ];
        match excess.iter().find(|(_, is_above)| *is_above) {
            Some((what, _)) => Err(Error::invalid(format!(
                "the member's {what} is above the workload's; raise the workload's too"
            ))),
            None => Ok(()),
        }
    }
}

fn validate_limits(limits: &Resources) -> Result<()> {
    limits.validate()?;
    // bootIsolated can only be false here, which asks for nothing.
    if limits.named().any(|field| field.row().sum == Sum::Placement && field != Field::BootIsolated) {
        return Err(Error::invalid(
            "only bandwidth, weight, memory, hugepages, tasks and I/O can be limited for the whole; \
             ask for CPUs, nodes and devices in a member or in reserve",
        ));
    }
    Ok(())
}

#[cfg(test)]
impl Workload {
    /// An unplaced workload from the JSON of its specification.
    pub(crate) fn from_json(spec: serde_json::Value) -> Result<Workload> {
        Workload::new(&serde_json::from_value(spec).unwrap(), Id(1), 0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_workload_that_contradicts_itself_is_refused() {
        let member = |resources| json!([{"resources": resources}]);
        for (mut spec, fault) in [
            (json!({"members": [{"name": "a"}, {"name": "a"}]}), "two members"),
            (json!({"sharedOnly": true, "members": member(json!({"exclusiveCpus": 1}))}), "sharedOnly"),
            (json!({"limits": {"exclusiveCpus": 1}}), "in a member or in reserve"),
            (
                json!({"limits": {"millicores": 100}, "members": member(json!({"cpuQuota": 10_001}))}),
                "quota is above",
            ),
            (json!({"labels": {"a": "\u{1b}"}}), "control characters"),
            (json!({"members": vec![json!({}); MAX_MEMBERS + 1]}), "at most 256 members"),
        ] {
            spec["name"] = json!("w");
            let error = Workload::from_json(spec).unwrap_err();
            assert!(error.message().contains(fault), "{error}");
        }
    }

    #[test]
    fn a_binding_without_a_cpuset_needs_the_second_format() {
        let mut workload = Workload::from_json(json!({"name": "w", "members": [{"cgroup": "/a"}]})).unwrap();
        for lacks_cpuset in [false, true] {
            workload.members[0].binding =
                Some(Binding { lacks_cpuset, ..Binding::new(Id(1), "/a".parse().unwrap()) });
            assert_eq!(workload.needs_second_format(), lacks_cpuset);
        }
    }

    #[test]
    fn naming_a_cgroup_implies_adoption() {
        let workload = Workload::from_json(json!({"name": "w", "members": [{"cgroup": "/a"}]})).unwrap();
        assert_eq!(workload.enforcement, Enforcement::Adopted);
    }
}
