//! Which cgroups a workload has, and what each of their files should hold. Pure.
//!
//! ```text
//! TREE/w-NAME/m-MEMBER          a workload and its members
//! TREE/w-NAME/i-MEMBER          an empty partition, which keeps the host off a member's idle siblings
//! TREE/shared/w-NAME/m-MEMBER   the same for sharedOnly workloads, under the one cpuset of `shared`
//! TREE/pool/w-NAME/m-MEMBER     the same for a crowd of ordinary workloads; see `pool_group`
//! ```
//!
//! The prefixes keep a name such as `tasks` or `cpu.max` apart from the kernel's files.

use super::systemd::UnitChange;
use super::values::{member_cpus, member_limits, workload_cpus, workload_values};
use super::{Controller, Controllers, Knob, Mark, Mounts, Settings, Value, Version, pool_group};
use crate::model::{
    Bandwidth, Binding, CgroupPath, CpuSet, Enforcement, GroupSums, IsolationMethod, Limit, Member, Name,
    NodeSet, PROTECTIONS, PageSize, Resources, Shares, TreeSums, Values, Workload, is_grouped,
};

const GROUP: &str = "shared";
const WORKLOAD_PREFIX: &str = "w-";
const MEMBER_PREFIX: &str = "m-";
pub(super) const IDLE_PREFIX: &str = "i-";

/// Whether cgpin would give a cgroup in its tree this name.
pub(super) fn is_name_in_tree(name: &str) -> bool {
    [GROUP, pool_group::NAME].contains(&name)
        || [WORKLOAD_PREFIX, MEMBER_PREFIX, IDLE_PREFIX].iter().any(|prefix| name.starts_with(prefix))
}

/// Everything about the host that the wanted values depend on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    pub mounts: Mounts,
    pub tree: CgroupPath,
    /// The controllers that work in the tree.
    pub controllers: Controllers,
    /// Goes into each [`Mark`].
    pub ledger: u32,
    pub online: CpuSet,
    /// The reserved CPUs, which take tasks that have nowhere else to run.
    pub fallback_cpus: CpuSet,
    /// The online CPUs of `isolcpus=` that are not reserved.
    pub boot_isolated: CpuSet,
    pub mems: NodeSet,
    pub page_sizes: Vec<PageSize>,
    pub page_bytes: u64,
    /// Whether hugepages count against the memory limit, which must then have room for them.
    pub charges_hugepages: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// cgpin makes and removes the cgroup, and every managed file in it is cgpin's.
    Cgpin,
    /// Only the files that have a wanted value are cgpin's.
    Other,
}

/// One cgroup as it should be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub path: CgroupPath,
    pub owner: Owner,
    /// Its values bound those of managed cgroups below it.
    pub is_parent: bool,
    /// Its sets say where it may run at most, so an ancestor's narrower ones are no fault.
    pub is_flexible: bool,
    /// The hierarchies in which it exists.
    pub mounts: Controllers,
    pub settings: Settings,
    /// The unit whose properties must follow the settings.
    pub unit: Option<Box<UnitChange>>,
}

impl Layout {
    pub fn group_path(&self) -> CgroupPath {
        self.tree.child(GROUP)
    }

    pub fn workload_path(&self, workload: &Workload) -> CgroupPath {
        let parent = match is_grouped(workload) {
            true => &self.group_path(),
            false if workload.in_pool_group => &self.pool_group_path(),
            false => &self.tree,
        };
        parent.child(format_args!("{WORKLOAD_PREFIX}{}", workload.name))
    }

    pub fn member_path(&self, workload: &Workload, member: &Name) -> CgroupPath {
        self.workload_path(workload).child(format_args!("{MEMBER_PREFIX}{member}"))
    }

    /// The workload and the member that a cgroup in the tree belongs to by its path.
    pub fn names_in(&self, path: &CgroupPath) -> Option<(Name, Option<Name>)> {
        let below = path.as_str().strip_prefix(self.tree.as_str())?.strip_prefix('/')?;
        let mut components = below.split('/').peekable();
        components.next_if(|name| [GROUP, pool_group::NAME].contains(name));
        let mut next = |prefix| components.next()?.strip_prefix(prefix)?.parse().ok();
        Some((next(WORKLOAD_PREFIX)?, next(MEMBER_PREFIX)))
    }

    /// Whether a workload takes its cpuset from the group.
    pub fn shares_cpuset(&self, workload: &Workload) -> bool {
        is_grouped(workload) && self.mounts.can_share_cpuset()
    }

    pub(super) fn pool_or_fallback(&self, pool: &CpuSet) -> CpuSet {
        [pool, &self.fallback_cpus].into_iter().find(|cpus| !cpus.is_empty()).unwrap_or(&self.online).clone()
    }

    pub(super) fn tree_node(
        &self,
        path: CgroupPath,
        is_parent: bool,
        cpus: CpuSet,
        offered: Controllers,
    ) -> Node {
        let mut settings = Settings::default();
        self.set_cpuset(&mut settings, cpus, self.mems.clone());
        self.set_subtree(&mut settings, offered);
        settings.retain(|knob| knob.controller().is_none_or(|controller| self.controllers.has(controller)));
        let mounts = self.mounts.holding(self.controllers);
        Node { path, owner: Owner::Cgpin, is_parent, is_flexible: false, mounts, settings, unit: None }
    }

    /// The top of the tree and the group.
    pub fn tree_nodes(&self, pool: &CpuSet, sums: TreeSums) -> Vec<Node> {
        let mut top = self.tree_node(self.tree.clone(), true, self.online.clone(), self.controllers);
        if self.mounts.version == Version::V2 {
            top.settings.retain(|knob| knob == Knob::Subtree);
        }
        let (path, offered) = (self.group_path(), self.without(Controller::Cpuset));
        let mut group = match self.mounts.can_share_cpuset() {
            true => self.tree_node(path, false, self.pool_or_fallback(pool), offered),
            false => self.tree_node(path, true, self.online.clone(), self.controllers),
        };
        self.set_protection(&mut top, sums.all);
        let weight = self.weight(Shares::clamped(sums.shared_only.shares));
        self.set_sums(&mut group, sums.shared_only, weight);
        vec![top, group]
    }

    pub(super) fn set_sums(&self, group: &mut Node, sums: GroupSums, weight: Value) {
        if self.controllers.has(Controller::Cpu) {
            group.settings.set(Knob::Weight, weight);
        }
        self.set_protection(group, sums);
    }

    fn set_protection(&self, node: &mut Node, sums: GroupSums) {
        if self.mounts.version == Version::V2 && self.controllers.has(Controller::Memory) {
            let knobs = PROTECTIONS.into_iter().filter_map(Knob::of);
            for (knob, bytes) in knobs.zip(sums.protection).filter(|(_, sum)| *sum > 0) {
                let limit = u64::try_from(bytes).map_or(Limit::Max, Limit::At);
                node.settings.set(knob, Value::bytes(limit, self.page_bytes));
            }
        }
    }

    /// Those of [`Layout::nodes`] that follow the pool, with only what it changes. A change of the pool takes
    /// two sets of them for each workload, so they leave out all that they can.
    pub fn pool_nodes(&self, pool: &CpuSet, workload: &Workload) -> Vec<Node> {
        let is_own = workload.enforcement == Enforcement::Own;
        let controllers = if is_own { self.controllers } else { self.mounts.controllers() };
        let is_special = |binding: &Binding| binding.unit.is_some() || binding.lacks_cpuset;
        if !controllers.has(Controller::Cpuset)
            || workload.isolation.is_some()
            || workload.bindings().any(is_special)
        {
            return self.nodes(pool, workload);
        }
        let owner = if is_own { Owner::Cgpin } else { Owner::Other };
        let mounts = self.mounts.holding([Controller::Cpuset].into_iter().collect());
        let node = |path, cpus, is_parent, is_flexible| {
            let mut settings = Settings::default();
            settings.set(Knob::Cpus, Value::Cpus(cpus));
            Node { path, owner, is_parent, is_flexible, mounts, settings, unit: None }
        };
        let parent = is_own
            .then(|| node(self.workload_path(workload), workload_cpus(self, pool, workload), true, false));
        let members = workload.members.iter().filter(|member| member.follows_pool()).filter_map(|member| {
            let (path, is_flexible) =
                (member.binding.as_ref()?.cgroup.clone(), !is_own && member.placement.mems.is_empty());
            Some(node(path, member_cpus(self, pool, member), false, is_flexible))
        });
        parent.into_iter().chain(members).collect()
    }

    /// A workload's cgroups, each before its children. Unbound members have none.
    pub fn nodes(&self, pool: &CpuSet, workload: &Workload) -> Vec<Node> {
        let mut nodes = Vec::with_capacity(workload.members.len() + 1);
        if workload.enforcement == Enforcement::Own {
            let values = workload_values(self, pool, workload);
            let named = workload.members.iter().flat_map(|member| controllers_named_by(&member.resources));
            let mut parent = self.own_node(workload, self.workload_path(workload), values, named.collect());
            parent.is_parent = true;
            self.set_subtree(&mut parent.settings, self.own_controllers(workload, self.controllers));
            if self.mounts.version == Version::V2 {
                parent.settings.retain(|knob| knob != Knob::Mems);
            }
            if workload.isolation == Some(IsolationMethod::Partition) {
                // A partition's CPUs leave the effective set of its parent too.
                parent.is_flexible = true;
                parent.settings.set(Knob::Exclusive, Value::Cpus(workload.isolated_cpus() & &self.online));
                if let Some(Value::Cpus(cpus)) = parent.settings.get(Knob::Cpus) {
                    parent
                        .settings
                        .set(Knob::Cpus, Value::Cpus(cpus | &(workload.isolated_cpus() & &self.online)));
                }
            }
            nodes.push(parent);
            nodes.extend(self.idle_partitions(workload));
        }
        nodes.extend(workload.members.iter().filter_map(|member| self.member_node(pool, workload, member)));
        nodes
    }

    pub fn member_node(&self, pool: &CpuSet, workload: &Workload, member: &Member) -> Option<Node> {
        let binding = member.binding.as_ref()?;
        let values = member_limits(self, pool, workload, member);
        let pins_memory = !member.placement.mems.is_empty();
        let mut node = match workload.enforcement {
            Enforcement::Own => self.own_node(
                workload,
                binding.cgroup.clone(),
                values,
                controllers_named_by(&member.resources).collect(),
            ),
            Enforcement::Adopted | Enforcement::External => {
                let mut settings = self.settings(values, self.mounts.controllers());
                settings.retain(|knob| {
                    (knob != Knob::Mems || pins_memory) && (knob != Knob::Cpus || !binding.lacks_cpuset)
                });
                let used = settings.iter().filter_map(|(knob, _)| knob.controller()).collect();
                Node {
                    path: binding.cgroup.clone(),
                    owner: Owner::Other,
                    is_parent: false,
                    is_flexible: member.follows_pool() && !pins_memory,
                    mounts: self.mounts.holding(used),
                    settings,
                    unit: UnitChange::of(binding),
                }
            }
        };
        if pins_memory && self.mounts.version == Version::V1 {
            node.settings.set(Knob::Migrate, Value::number(1));
        }
        if workload.isolation == Some(IsolationMethod::Partition) {
            self.set_partition(
                &mut node,
                &member.placement.running_cpus(),
                member.resources.load_balance == Some(true),
            );
        }
        node.settings.set(Knob::Mark, self.mark(workload, member, binding));
        Some(node)
    }

    fn without(&self, left_out: Controller) -> Controllers {
        self.controllers.iter().filter(|controller| *controller != left_out).collect()
    }

    /// On v1, joining a memory, pids or blkio cgroup lifts a process out of the limits of its present one, so
    /// that happens only where the request names a limit in their place.
    fn own_controllers(&self, workload: &Workload, named: Controllers) -> Controllers {
        let named = workload
            .limits
            .iter()
            .flat_map(|limits| controllers_named_by(limits))
            .fold(named, Controllers::with);
        let is_used = |controller: &Controller| match controller {
            Controller::Cpuset => !self.shares_cpuset(workload),
            Controller::Memory | Controller::Pids | Controller::Io => {
                named.has(*controller) || self.mounts.version == Version::V2
            }
            Controller::Cpu | Controller::Hugetlb => true,
        };
        self.controllers.iter().filter(is_used).collect()
    }

    fn own_node(&self, workload: &Workload, path: CgroupPath, values: Values, named: Controllers) -> Node {
        let controllers = self.own_controllers(workload, named);
        let mut settings = self.settings(values, controllers);
        for knob in Knob::requestable().filter(|knob| !knob.is_managed_on_request()) {
            if settings.get(knob).is_none()
                && knob.controller().is_some_and(|controller| controllers.has(controller))
            {
                settings.set(knob, knob.initial(self.mounts.version));
            }
        }
        let mounts = self.mounts.holding(controllers);
        Node { path, owner: Owner::Cgpin, is_parent: false, is_flexible: false, mounts, settings, unit: None }
    }

    fn settings(&self, mut values: Values, controllers: Controllers) -> Settings {
        let mut settings = Settings::preallocated();
        for (field, knob) in Knob::scalars() {
            if let Some(amount) = values.field_mut(field).and_then(|value| value.amount()) {
                settings.set_scalar(knob, amount, field.row().unit, self.mounts.version, self.page_bytes);
            }
        }
        settings.set_io_max(&values.io_max);
        self.set_cpuset(&mut settings, values.cpus, values.mems);
        if let Some((quota, period)) = values.cpu_quota.zip(values.cpu_period) {
            settings.set(Knob::Bandwidth, Value::Bandwidth(Bandwidth { quota, period }));
        }
        if let Some(shares) = values.cpu_shares {
            settings.set(Knob::Weight, self.weight(Shares::clamped(shares)));
        }
        if let Some((memory, total)) = values.memory.zip(values.memory_swap) {
            let swap = match (self.mounts.version, memory) {
                (Version::V2, Limit::At(memory)) => total.map(|total| total.saturating_sub(memory)),
                _ => total,
            };
            settings.set(Knob::Swap, Value::bytes(swap, self.page_bytes));
        }
        for (size, limit) in values.hugepages {
            // With the fault limit alone, a mapping beyond it succeeds and the first touch is SIGBUS.
            settings.set(Knob::Hugetlb(size), Value::bytes(limit, size.bytes()));
            settings.set(Knob::HugetlbReserved(size), Value::bytes(limit, size.bytes()));
        }
        settings.retain(|knob| knob.controller().is_some_and(|controller| controllers.has(controller)));
        settings
    }

    fn set_cpuset(&self, settings: &mut Settings, cpus: CpuSet, mems: NodeSet) {
        settings.set(Knob::Cpus, Value::Cpus(cpus));
        settings.set(Knob::Mems, Value::Nodes(mems));
    }

    fn set_subtree(&self, settings: &mut Settings, controllers: Controllers) {
        if self.mounts.version == Version::V2 {
            settings.set(Knob::Subtree, Value::Controllers(controllers));
        }
    }

    fn weight(&self, shares: Shares) -> Value {
        Value::number(if self.mounts.version == Version::V1 { shares.get() } else { shares.weight() })
    }

    fn mark(&self, workload: &Workload, member: &Member, binding: &Binding) -> Value {
        Value::Mark(Box::new(Mark {
            ledger: self.ledger,
            name: workload.name.clone(),
            id: workload.id,
            member: member.name.clone(),
            binding_id: binding.id,
            owner: workload.owner,
            enforcement: workload.enforcement,
            role: member.role,
            unit: binding.unit.clone(),
            auto_release: workload.auto_release,
            isolation: workload.isolation,
            leftover: workload.leftover,
            exclusive: !member.follows_pool(),
            beside_pool: if member.follows_pool() { member.placement.running_cpus() } else { CpuSet::new() },
            idle_siblings: member.placement.idle_siblings(),
            load_balance: member.resources.load_balance,
            confined: member.resources.cpuset_cpus.is_some(),
            pins_memory: !member.placement.mems.is_empty(),
        }))
    }
}

fn controllers_named_by(resources: &Resources) -> impl Iterator<Item = Controller> {
    let io = (!resources.io_max.is_empty()).then_some(Controller::Io);
    resources.named().filter_map(|field| Knob::of(field)?.controller()).chain(io)
}

#[cfg(test)]
impl Layout {
    /// CPUs 0-7 with 0 reserved, two nodes, and every controller.
    pub(crate) fn example(version: Version) -> Layout {
        let mounts = Mounts::complete(version);
        Layout {
            mounts,
            tree: "/t".parse().unwrap(),
            controllers: mounts.controllers(),
            ledger: 1,
            online: "0-7".parse().unwrap(),
            fallback_cpus: "0".parse().unwrap(),
            boot_isolated: CpuSet::new(),
            mems: "0-1".parse().unwrap(),
            page_sizes: vec!["2Mi".parse().unwrap(), "1Gi".parse().unwrap()],
            page_bytes: 4096,
            charges_hugepages: false,
        }
    }

    /// A bound workload whose members with exclusive CPUs have `cpus`.
    pub(crate) fn example_workload(spec: serde_json::Value, cpus: &str) -> Workload {
        let spec: crate::model::WorkloadSpec = serde_json::from_value(spec).unwrap();
        let id = crate::model::Id(1);
        let mut workload = Workload::new(&spec, id, 0).unwrap();
        for (index, asked) in spec.members.iter().enumerate() {
            let own = Layout::example(Version::V2).member_path(&workload, &asked.name);
            let member = &mut workload.members[index];
            member.binding = Some(Binding::new(id, asked.cgroup.clone().unwrap_or(own)));
            if asked.resources.exclusive_count() > 0 {
                member.placement.cpus = cpus.parse().unwrap();
            }
        }
        workload
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::{Field, FieldUnit};

    fn nodes(version: Version, spec: serde_json::Value) -> Vec<Node> {
        Layout::example(version).nodes(&"0-7".parse().unwrap(), &Layout::example_workload(spec, "1"))
    }

    #[test]
    fn on_v1_only_a_named_memory_limit_moves_a_workload_to_a_memory_cgroup() {
        for (resources, moves) in [(json!({"millicores": 500}), false), (json!({"memory": -1}), true)] {
            let nodes = nodes(Version::V1, json!({"name": "w", "members": [{"resources": resources}]}));
            assert!(nodes.iter().all(|node| node.mounts.has(Controller::Memory) == moves));
        }
    }

    #[test]
    fn a_shared_only_workload_has_no_cpuset_of_its_own() {
        for version in [Version::V1, Version::V2] {
            let nodes = nodes(version, json!({"name": "w", "sharedOnly": true, "members": [{}]}));
            assert_eq!(nodes[1].path.as_str(), "/t/shared/w-w/m-main");
            assert!(nodes.iter().all(|node| node.settings.get(Knob::Cpus).is_none()));
        }
    }

    #[test]
    fn an_adopted_cgroup_gets_its_cpus_and_what_is_named() {
        let nodes = nodes(
            Version::V2,
            json!({"name": "w", "members": [{"cgroup": "/a", "resources": {"cpuWeight": 7}}]}),
        );
        let knobs: Vec<_> =
            nodes.iter().flat_map(|node| node.settings.iter().map(|(knob, _)| knob)).collect();
        assert_eq!(knobs, [Knob::Mark, Knob::Cpus, Knob::Weight]);
    }

    #[test]
    fn every_number_of_a_request_reaches_the_file_of_the_member_and_of_the_workload() {
        for version in [Version::V1, Version::V2] {
            for field in Field::all() {
                let number = match field.row().unit {
                    FieldUnit::Number | FieldUnit::Microseconds => 2000,
                    FieldUnit::Size => 2 << 20,
                    _ => continue,
                };
                let Some(knob) = Knob::of(field).filter(|knob| knob.exists_on(version)) else { continue };
                // A burst needs a quota, and swap a memory limit.
                let mut resources = match field {
                    Field::CpuPeriod | Field::CpuBurst => json!({"cpuQuota": 5000}),
                    Field::MemorySwap => json!({"memory": 1 << 20}),
                    _ => json!({}),
                };
                let values = |resources: &serde_json::Value| -> Vec<_> {
                    let nodes = nodes(version, json!({"name": "w", "members": [{"resources": resources}]}));
                    nodes.iter().map(|node| node.settings.get(knob).cloned()).collect()
                };
                let without = values(&resources);
                resources[field.row().name] = json!(number);
                let with = values(&resources);
                assert!(with[0] != without[0] && with[1] != without[1], "{field:?} on {version:?}");
            }
        }
    }

    #[test]
    fn a_workload_is_idle_if_all_its_members_are() {
        for (second, limits, expected) in
            [(true, json!({}), 1), (false, json!({}), 0), (true, json!({"cpuWeight": 5}), 0)]
        {
            let member = |name, idle| json!({"name": name, "resources": {"cpuIdle": idle}});
            let spec =
                json!({"name": "w", "limits": limits, "members": [member("a", true), member("b", second)]});
            let held = nodes(Version::V2, spec)[0].settings.get(Knob::Idle).cloned();
            assert_eq!(held.unwrap_or(Value::number(0)), Value::number(expected), "{second} {limits}");
        }
    }

    #[test]
    fn the_tree_protects_what_its_workloads_do() {
        let mut sums = TreeSums::default();
        for (shared_only, bytes) in [(true, 1 << 20), (false, 2 << 20)] {
            let spec = json!({"name": "w", "sharedOnly": shared_only, "members": [{"resources": {"memoryMin": bytes}}]});
            sums += TreeSums::of(&Layout::example_workload(spec, "1"));
        }
        let nodes = Layout::example(Version::V2).tree_nodes(&"0-7".parse().unwrap(), sums);
        let held = |knob| nodes.iter().map(|node| node.settings.get(knob).cloned()).collect::<Vec<_>>();
        assert_eq!(held(Knob::MemoryMin), [3 << 20, 1 << 20].map(|bytes| Some(Value::number(bytes))));
        assert_eq!(held(Knob::MemoryLow), [None, None]);
    }

    #[test]
    fn a_path_in_the_tree_gives_its_names() {
        let names = |path: &str| {
            let (workload, member) = Layout::example(Version::V2).names_in(&path.parse().unwrap())?;
            Some(format!("{workload} {member:?}"))
        };
        assert_eq!(names("/t/shared/w-a/m-b/nested").unwrap(), "a Some(Name(\"b\"))");
        assert_eq!(names("/t/w-shared").unwrap(), "shared None");
        assert_eq!([names("/t/shared"), names("/t/other"), names("/tw-a")], [None, None, None]);
    }
}
