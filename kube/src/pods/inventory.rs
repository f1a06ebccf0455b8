//! The runtime's pods and containers, in words that NRI and CRI share.

use std::collections::BTreeMap;

use crate::daemon::{Grant, Member};
use crate::log::WarnOnce;

#[derive(Debug, Clone, Default)]
pub struct Pod {
    /// The sandbox's id. A pod that gets a new sandbox is a new workload.
    pub id: String,
    pub uid: String,
    pub name: String,
    pub namespace: String,
    pub annotations: BTreeMap<String, String>,
    /// The pod's cgroup, or one inside it.
    pub cgroup: String,
    /// `linux.cgroupsPath` of the pause process. Empty if there is none.
    pub pause_cgroups_path: String,
    /// The limits of all containers together, if the runtime reports them.
    pub totals: Limits,
    /// The latest container of each name.
    pub containers: BTreeMap<String, Container>,
    pub warning: WarnOnce,
}

impl Pod {
    /// Unique to the sandbox, so that a late notice about its predecessor cannot reach it.
    pub fn workload_name(&self) -> String {
        let part = |text: &str, length| -> String {
            let kept = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
            text.chars().take(length).map(kept).collect()
        };
        let name = format!("{}:{}:{}", part(&self.namespace, 63), part(&self.name, 160), part(&self.id, 13));
        name.trim_start_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned()
    }

    pub fn live_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.values().filter(|container| container.is_live())
    }

    pub fn container_mut(&mut self, id: &str) -> Option<&mut Container> {
        self.containers.values_mut().find(|container| container.id == id)
    }

    /// Under the systemd driver a runtime may name the pod's slice alone.
    pub fn own_cgroup(&self) -> Option<String> {
        if self.cgroup.starts_with('/') { Some(self.cgroup.clone()) } else { slice_path(&self.cgroup) }
    }

    /// The members, given from the oldest, that are taken for finished init containers when `new` is created.
    /// No runtime knows which containers are init containers.
    pub fn finished<'a>(&self, members: &[&'a str], new: &Container) -> Vec<&'a str> {
        let shares = |name: &str| self.containers.get(name).map_or(0, |container| container.limits.shares);
        let state = |name: &str| self.containers.get(name).map_or(State::Succeeded, |known| known.state);
        let (mut finished, kept): (Vec<_>, Vec<_>) =
            members.iter().copied().partition(|name| state(name) == State::Succeeded);
        // The pod's request covers all its containers but the init containers, and those come first.
        let mut held = kept.iter().map(|name| shares(name)).fold(new.limits.shares, u64::saturating_add);
        for name in kept.into_iter().filter(|name| state(name) == State::Stopped) {
            if held > self.totals.shares || self.totals.shares == 0 {
                held = held.saturating_sub(shares(name));
                finished.push(name);
            }
        }
        finished
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    /// Its cgroup may not exist yet.
    #[default]
    Created,
    Running,
    Succeeded,
    Failed,
    /// The runtime gave no exit code. Over NRI, containerd does from 2.3 and CRI-O from 1.36.
    Stopped,
}

impl State {
    pub fn exited(code: i32) -> State {
        if code == 0 { State::Succeeded } else { State::Failed }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub state: State,
    /// `linux.cgroupsPath` of its OCI configuration.
    pub cgroups_path: String,
    pub limits: Limits,
    /// The workloads of the ResourceClaims that it runs on.
    pub claims: Vec<String>,
    /// Whether it has exclusive CPUs.
    pub is_pinned: bool,
    /// What the runtime has on record, if that is known.
    pub applied: Option<Setting>,
    pub warning: WarnOnce,
}

impl Container {
    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Created | State::Running)
    }

    pub fn cgroup(&self) -> Option<String> {
        cgroup_of(&self.cgroups_path)
    }
}

/// Under the systemd driver `cgroupsPath` is `SLICE:PREFIX:NAME`.
pub fn cgroup_of(cgroups_path: &str) -> Option<String> {
    if cgroups_path.starts_with('/') {
        return Some(cgroups_path.to_owned());
    }
    let (slice, scope) = cgroups_path.split_once(':')?;
    let (prefix, name) = scope.split_once(':')?;
    let levels = slice_path(if slice.is_empty() { "system.slice" } else { slice })?;
    Some(format!("{levels}/{prefix}-{name}.scope"))
}

/// Each dash in a slice's name is a level. The root slice's path is empty.
fn slice_path(slice: &str) -> Option<String> {
    let stem = slice.strip_suffix(".slice")?;
    let ends = stem.match_indices('-').map(|(at, _)| at).chain([stem.len()]).filter(|_| stem != "-");
    Some(ends.filter_map(|end| Some(format!("/{}.slice", stem.get(..end)?))).collect())
}

/// As kubelet gave them to the runtime. 0 is unset.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Limits {
    pub shares: u64,
    pub quota: i64,
    pub period: u64,
    pub memory: i64,
    pub swap: i64,
    /// By the kernel's name for the page size, such as `2MB`.
    pub hugepages: BTreeMap<String, u64>,
}

impl Limits {
    /// An update names only what changes.
    pub fn update(&mut self, update: Limits) {
        fn take<T: Default + PartialEq>(old: &mut T, new: T) {
            if new != T::default() {
                *old = new;
            }
        }
        take(&mut self.shares, update.shares);
        take(&mut self.quota, update.quota);
        take(&mut self.period, update.period);
        if update.memory != 0 {
            (self.memory, self.swap) = (update.memory, update.swap);
        }
        self.hugepages.extend(update.hugepages);
    }
}

/// What the bridge has the runtime set for a container.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Setting {
    pub cpus: String,
    /// Empty unless memory is pinned.
    pub mems: String,
    /// On exclusive CPUs a quota would only throttle the container needlessly.
    pub lifts_quota: bool,
    /// Kubelet's quota, for a container that has lost its exclusive CPUs.
    pub restored_quota: Option<i64>,
}

impl Setting {
    /// From the container's claims, or else from its member of the pod's `grant`.
    pub fn for_container<'a>(
        container: &Container,
        claims: impl IntoIterator<Item = &'a Grant>,
        grant: &Grant,
    ) -> Option<Setting> {
        let setting =
            Setting::of_claims(claims).or_else(|| grant.member(&container.name).map(Setting::of))?;
        Some(setting.restoring_quota_of(container))
    }

    fn of(member: &Member) -> Setting {
        Setting {
            cpus: member.values.cpus.clone(),
            mems: member.pinned_mems.text.clone(),
            lifts_quota: !member.exclusive_cpus.is_empty(),
            restored_quota: None,
        }
    }

    /// With the quota back, if it was lifted for CPUs that the container no longer has.
    fn restoring_quota_of(self, container: &Container) -> Setting {
        let was_lifted = container.applied.as_ref().is_some_and(|held| held.lifts_quota);
        let is_due = was_lifted && !self.lifts_quota && container.limits.quota > 0;
        Setting { restored_quota: is_due.then_some(container.limits.quota), ..self }
    }

    pub fn quota(&self) -> Option<i64> {
        self.lifts_quota.then_some(-1).or(self.restored_quota)
    }

    /// For a container that runs on all the members of some claims.
    fn of_claims<'a>(claims: impl IntoIterator<Item = &'a Grant>) -> Option<Setting> {
        let join = |left: String, right: String| if left == right { left } else { format!("{left},{right}") };
        let members = claims.into_iter().flat_map(|claim| &claim.members);
        members.map(Setting::of).reduce(|all, one| Setting {
            cpus: match (all.lifts_quota, one.lifts_quota) {
                (true, true) => join(all.cpus, one.cpus),
                (false, true) => one.cpus,
                (_, false) => all.cpus,
            },
            mems: join(all.mems, one.mems),
            lifts_quota: all.lifts_quota || one.lifts_quota,
            restored_quota: None,
        })
    }

    /// Whether a runtime that has `held` on record needs no update.
    pub fn is_met_by(&self, held: &Setting) -> bool {
        self.cpus == held.cpus
            && (self.mems.is_empty() || self.mems == held.mems)
            && (held.lifts_quota || !self.lifts_quota)
            && self.restored_quota.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_cgroup_drivers_paths_are_found() {
        for (path, cgroup) in [
            ("/kubepods/poda/c", Some("/kubepods/poda/c")),
            ("a-b-poda_1.slice:crio:c", Some("/a.slice/a-b.slice/a-b-poda_1.slice/crio-c.scope")),
            (":crio:c", Some("/system.slice/crio-c.scope")),
            ("-.slice:crio:c", Some("/crio-c.scope")),
            ("relative/c", None),
            ("", None),
        ] {
            let container = Container { cgroups_path: path.into(), ..Container::default() };
            assert_eq!(container.cgroup().as_deref(), cgroup, "{path}");
        }
    }

    #[test]
    fn without_exit_codes_the_pods_request_tells_an_init_container_from_a_crash() {
        let container = |cpus: u64, state| Container {
            state,
            limits: Limits { shares: cpus * 1024, ..Limits::default() },
            ..Container::default()
        };
        let finished = |total, first_state| {
            let containers = [
                ("first".into(), container(2, first_state)),
                ("second".into(), container(2, State::Stopped)),
            ];
            let totals = container(total, State::Running).limits;
            let pod = Pod { totals, containers: containers.into(), ..Pod::default() };
            pod.finished(&["first", "second"], &container(1, State::Created)).join(" ")
        };
        assert_eq!(
            [5, 3, 2, 0].map(|total| finished(total, State::Stopped)),
            ["", "first", "first second", "first second"]
        );
        assert_eq!([finished(3, State::Succeeded), finished(3, State::Failed)], ["first", "second"]);
    }

    #[test]
    fn any_pod_gets_a_valid_workload_name() {
        let pod = |namespace: &str, name: &str| {
            let id = "0123456789abcdef".into();
            Pod { id, namespace: namespace.into(), name: name.into(), ..Pod::default() }.workload_name()
        };
        assert_eq!(pod("shop", "db-0"), "shop:db-0:0123456789abc");
        assert_eq!(pod("", "../é"), "0123456789abc");
        assert!(pod(&"n".repeat(63), &"p".repeat(253)).len() <= 253);
    }
}
