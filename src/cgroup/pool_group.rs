//! The cgroup that moves a crowd of ordinary workloads with one write, on v2. Pure.
//!
//! A cpuset's effective CPUs are its own within its parent's. The group has the shared pool, and its workloads
//! name all CPUs. v2 cannot move a cgroup, so a workload that is resized to exclusive CPUs stays. The group
//! then has those too, and its other workloads leave them out.

use super::{Controller, Knob, Layout, Node, Value, Version};
use crate::model::{CgroupPath, CpuSet, GroupSums, WEIGHTS, Workload};

pub(super) const NAME: &str = "pool";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PoolGroup {
    pool: CpuSet,
    /// The group's CPUs beyond the pool: those that its workloads hold, or fall back on.
    pub beyond_pool: CpuSet,
    has_holder: bool,
    sums: GroupSums,
}

impl Layout {
    pub fn pool_group_path(&self) -> CgroupPath {
        self.tree.child(NAME)
    }

    pub fn can_have_pool_group(&self) -> bool {
        self.mounts.version == Version::V2 && self.controllers.has(Controller::Cpuset)
    }

    /// `held` are the CPUs that the group's workloads hold. There is no group without a workload.
    pub fn pool_group(
        &self,
        pool: &CpuSet,
        sums: GroupSums,
        held: impl FnOnce() -> CpuSet,
    ) -> Option<PoolGroup> {
        (sums.shares > 0).then(|| {
            let (pool, held) = (self.pool_or_fallback(pool), held() & &self.online);
            let has_holder = !held.is_empty();
            PoolGroup { beyond_pool: (held | &self.fallback_cpus) - &pool, has_holder, pool, sums }
        })
    }

    /// Like [`Layout::nodes`], whose cpusets do not depend on the pool if `group` moves the workload.
    pub fn nodes_with(&self, pool: &CpuSet, group: Option<&PoolGroup>, workload: &Workload) -> Vec<Node> {
        let mut nodes = self.nodes(pool, workload);
        if let Some(group) = group.filter(|_| workload.moves_with_pool_group()) {
            for node in &mut nodes {
                let mut cpus = &self.online - &group.beyond_pool;
                // A member that loses all its CPUs runs on its parent's, and must not reach the group's.
                if node.is_parent {
                    cpus |= &self.fallback_cpus;
                }
                node.settings.set(Knob::Cpus, Value::Cpus(cpus));
                node.is_flexible = true;
            }
        }
        nodes
    }
}

impl PoolGroup {
    pub fn node(&self, layout: &Layout) -> Node {
        let cpus = &self.pool | &self.beyond_pool;
        // Without a holder its cpuset is its tasks' own, so it gains CPUs after others lose them, as a leaf does.
        let mut node = layout.tree_node(layout.pool_group_path(), self.has_holder, cpus, layout.controllers);
        node.settings.retain(|knob| knob != Knob::Mems);
        // The curve from shares to weights is not linear, so the weight of the summed shares would be too low.
        layout.set_sums(&mut node, self.sums, Value::number(self.sums.weight.min(*WEIGHTS.end())));
        node
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::TreeSums;

    fn group_of(layout: &Layout, held: &str) -> (PoolGroup, Workload) {
        let mut workload = Layout::example_workload(json!({"name": "w", "members": [{}]}), "");
        workload.in_pool_group = true;
        let sums = TreeSums::of(&workload).pool_group;
        (layout.pool_group(&"4-7".parse().unwrap(), sums, || held.parse().unwrap()).unwrap(), workload)
    }

    fn cpus(node: &Node) -> String {
        match node.settings.get(Knob::Cpus) {
            Some(Value::Cpus(cpus)) => cpus.to_string(),
            other => panic!("{other:?} is no cpuset"),
        }
    }

    #[test]
    fn the_group_is_written_as_a_parent_only_while_it_has_a_holder() {
        let layout = Layout::example(Version::V2);
        let nodes = ["", "2"].map(|held| group_of(&layout, held).0.node(&layout));
        assert_eq!(nodes.each_ref().map(|node| node.is_parent), [false, true]);
        assert_eq!(nodes.each_ref().map(cpus), ["0,4-7", "0,2,4-7"]);
    }

    #[test]
    fn a_member_without_cpus_falls_back_on_none_that_are_held() {
        let layout = Layout::example(Version::V2);
        let (group, workload) = group_of(&layout, "2");
        let ceiling: CpuSet = cpus(&group.node(&layout)).parse().unwrap();
        let nodes = layout.nodes_with(&group.pool, Some(&group), &workload);
        let effective =
            nodes.iter().map(|node| (cpus(node).parse::<CpuSet>().unwrap() & &ceiling).to_string());
        assert_eq!(effective.collect::<Vec<_>>(), ["0,4-7", "4-7"]);
    }
}
