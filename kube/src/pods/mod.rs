//! Keeps the daemon's records in step with the runtime's pods, for NRI and CRI alike.
//!
//! The bridge stores nothing. The runtime says what exists and the daemon where it is, and each step here
//! compares the two first, so that any step may be cut short and repeated.

mod claims;
mod inventory;
mod quota;
mod request;

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tokio::sync::{Mutex, MutexGuard};

pub use self::inventory::{Container, Limits, Pod, Setting, State};
use crate::daemon::{Daemon, Grant, PodRules, Resources, SANDBOX_LABEL};
use crate::error::{Code, Context, Error, Result};
use crate::log;

/// The member of a pod's pause process. No container has capitals in its name.
pub const PAUSE: &str = "POD";

pub struct Pods {
    daemon: Daemon,
    /// By sandbox id. Endings are noted here at once, whether or not the daemon can be told.
    inventory: RefCell<BTreeMap<String, Pod>>,
    lock: Mutex<()>,
}

/// A setting that the runtime does not have yet.
pub struct Update {
    pub pod: String,
    pub container: String,
    pub setting: Setting,
}

impl Pods {
    pub fn new(daemon: Daemon) -> Pods {
        Pods { daemon, inventory: RefCell::default(), lock: Mutex::default() }
    }

    pub fn inventory(&self) -> RefMut<'_, BTreeMap<String, Pod>> {
        self.inventory.borrow_mut()
    }

    pub fn with_container<T>(&self, pod: &str, id: &str, act: impl FnOnce(&mut Container) -> T) -> Option<T> {
        self.inventory().get_mut(pod)?.container_mut(id).map(act)
    }

    /// Forgets a removed container, and returns its name unless it has a successor.
    pub fn forget(&self, pod: &str, id: &str) -> Option<String> {
        let name = self.with_container(pod, id, |container| container.name.clone())?;
        self.inventory().get_mut(pod)?.containers.remove(&name).map(|_| name)
    }

    /// Takes the lock that serializes the bridge's changes to the daemon's records.
    pub async fn lock(&self) -> LockedPods<'_> {
        LockedPods { pods: self, daemon: &self.daemon, _exclusive: self.lock.lock().await }
    }
}

pub struct LockedPods<'a> {
    pods: &'a Pods,
    daemon: &'a Daemon,
    _exclusive: MutexGuard<'a, ()>,
}

impl LockedPods<'_> {
    /// Gives a pod its workload, if it has none.
    pub async fn admit(&self, pod: &Pod) -> Result<Grant> {
        let grant = match self.daemon.get(&pod.workload_name()).await? {
            Some(grant) => grant,
            None => {
                let workload = self.workload(pod).await?;
                self.daemon.grant("Admit", json!({"workload": workload})).await?
            }
        };
        self.pods.inventory().entry(pod.id.clone()).or_insert_with(|| pod.clone());
        Ok(grant)
    }

    /// Keeps the pause process in the shared pool.
    pub async fn confine_pause(&self, grant: &mut Grant, pod: &Pod) -> Result<()> {
        let cgroup = inventory::cgroup_of(&pod.pause_cgroups_path).filter(|_| grant.member(PAUSE).is_none());
        let Some(cgroup) = cgroup else { return Ok(()) };
        let request =
            json!({"name": grant.name, "id": grant.id, "member": {"name": PAUSE, "cgroup": cgroup}});
        match refusal(self.daemon.grant("AddMember", request).await.map(|new| *grant = new))? {
            Some(error) if error.code != Code::NOT_FOUND => self.warn_of_pod(pod, error),
            _ => {}
        }
        Ok(())
    }

    async fn workload(&self, pod: &Pod) -> Result<Map<String, Value>> {
        let machine = self.daemon.machine().await?;
        // Kubelet tells the runtime nothing of a pod's hugepages, but limits them on the pod's cgroup.
        let hugepages = match pod.own_cgroup() {
            Some(cgroup) if request::reserves_totals(pod, &machine) => {
                self.daemon.hugepage_limits(&cgroup).await?
            }
            _ => BTreeMap::new(),
        };
        request::workload(pod, &machine, hugepages)
    }

    /// Places a container that is new, starts or has new limits. A refusal leaves the inventory as it was.
    pub async fn place(&self, pod: &Pod, mut container: Container) -> Result<Setting> {
        let claims = self.claims_of(pod, &container).await?;
        let mut grant = self.admit(pod).await?;
        let pod = self.pods.inventory().get(&pod.id).unwrap_or(pod).clone();
        let is_new = pod.containers.get(&container.name).is_none_or(|known| known.id != container.id);
        if let Some(member) = grant.member(&container.name).filter(|member| is_new && member.cgroup.is_some())
        {
            // A restart, which ends the old binding and keeps the placement.
            grant = self.add(&grant, &container, &member.resources).await?;
        }
        self.size(&mut grant, &pod, &container).await?;
        self.bind(&mut grant, &claims, &container).await?;
        let setting = Setting::for_container(&container, &claims, &grant)
            .ok_or_else(|| Error::other("cgpind's grant lacks the member"))?;
        container.is_pinned = setting.lifts_quota;
        if let Some(error) = refusal(quota::lift(self.daemon, &container).await)? {
            self.warn_of_pod(&pod, error);
        }
        if let Some(pod) = self.pods.inventory().get_mut(&pod.id) {
            container.warning.reset();
            pod.containers.insert(container.name.clone(), container);
        }
        Ok(setting)
    }

    async fn add(&self, grant: &Grant, container: &Container, resources: &Resources) -> Result<Grant> {
        let member = json!({"name": container.name, "resources": resources});
        self.daemon.grant("AddMember", json!({"name": grant.name, "id": grant.id, "member": member})).await
    }

    async fn rules_for(&self, grant: &Grant) -> Result<PodRules> {
        Ok(if grant.shared_only { PodRules::default() } else { self.daemon.machine().await?.pod_rules })
    }

    async fn add_in_place_of_finished(
        &self,
        grant: &Grant,
        pod: &Pod,
        container: &Container,
    ) -> Result<Grant> {
        let members: Vec<_> =
            grant.members.iter().map(|member| member.name.as_str()).filter(|name| *name != PAUSE).collect();
        for finished in pod.finished(&members, container) {
            self.daemon.remove_member(&grant.name, finished).await?;
        }
        let wanted = request::resources(pod, container, self.rules_for(grant).await?);
        let mut in_doubt = members
            .into_iter()
            .filter(|name| pod.containers.get(*name).is_some_and(|known| known.state == State::Stopped));
        loop {
            match (self.add(grant, container, &wanted).await, in_doubt.next()) {
                // An init container that was kept for a crashed one would block its pod for ever.
                (Err(error), Some(name)) if error.code != Code::UNAVAILABLE => {
                    self.daemon.remove_member(&grant.name, name).await?;
                }
                (outcome, _) => return outcome,
            }
        }
    }

    /// Resizes the container's member to match the container's limits.
    async fn size(&self, grant: &mut Grant, pod: &Pod, container: &Container) -> Result<()> {
        let Some(member) = grant.member(&container.name) else {
            *grant = self.add_in_place_of_finished(grant, pod, container).await?;
            return Ok(());
        };
        let wanted = request::resized(pod, container, &member.resources);
        if wanted != member.resources && wanted != Resources::default() {
            let members = json!([{"name": member.name, "resources": wanted}]);
            let request = json!({"name": grant.name, "id": grant.id, "members": members});
            *grant = self.daemon.grant("Resize", request).await?;
        }
        Ok(())
    }

    /// From here on the daemon writes the cpuset itself, also while the bridge is away.
    async fn bind(&self, grant: &mut Grant, claims: &[Grant], container: &Container) -> Result<()> {
        if !claims.is_empty() {
            return self.bind_claim(claims, container).await;
        }
        let bound = grant.member(&container.name).and_then(|member| member.cgroup.as_ref());
        let cgroup = container.cgroup().filter(|_| container.state == State::Running);
        let Some(cgroup) = cgroup.filter(|cgroup| bound != Some(cgroup)) else { return Ok(()) };
        let request = json!({"name": grant.name, "id": grant.id, "member": container.name, "cgroup": cgroup});
        match self.daemon.grant("Bind", request).await {
            // The container has just ended, or runs in a virtual machine. The runtime's updates still reach
            // it.
            Err(error) if error.code == Code::NOT_FOUND => {}
            outcome => *grant = outcome?,
        }
        Ok(())
    }

    pub async fn release(&self, pod: &Pod) -> Result<()> {
        self.daemon.release(&pod.workload_name()).await
    }

    pub async fn remove(&self, pod: &Pod, member: &str) -> Result<()> {
        self.daemon.remove_member(&pod.workload_name(), member).await
    }

    /// Releases the pods that have gone, and places the containers that are not placed. It fails only if the
    /// daemon cannot be reached.
    pub async fn reconcile(&self) -> Result<()> {
        let grants = self.daemon.list_of_root().await?;
        let mut grants: BTreeMap<_, _> =
            grants.into_iter().map(|grant| (grant.name.clone(), grant)).collect();
        let pods: Vec<Pod> = self.pods.inventory().values().cloned().collect();
        let pods: Vec<_> = pods.into_iter().map(|pod| (grants.remove(&pod.workload_name()), pod)).collect();
        for gone in grants.values().filter(|grant| grant.labels.contains_key(SANDBOX_LABEL)) {
            if let Some(error) = refusal(self.daemon.release(&gone.name).await)? {
                log::warning("not-released", &gone.name, &error);
            }
        }
        for (grant, pod) in pods {
            if let Some(error) = refusal(self.adopt(&pod, grant).await)? {
                self.warn_of_pod(&pod, error);
            }
        }
        Ok(())
    }

    fn warn_of_pod(&self, pod: &Pod, error: Error) {
        if let Some(known) = self.pods.inventory().get_mut(&pod.id) {
            known.warning.warn("not-placed", pod.workload_name(), error);
        }
    }

    /// A pod that runs already cannot be refused. If it does not fit, it waits in the shared pool.
    async fn adopt(&self, pod: &Pod, grant: Option<Grant>) -> Result<()> {
        let mut grant = match grant {
            Some(grant) => grant,
            None if pod.live_containers().next().is_none() && pod.pause_cgroups_path.is_empty() => {
                return Ok(());
            }
            None => self.admit_or_share(pod).await?,
        };
        self.confine_pause(&mut grant, pod).await?;
        for container in pod.live_containers() {
            // A container whose claim is gone is placed like any other.
            let (mut container, mut claims) = (container.clone(), Vec::new());
            let mut fault = refusal(self.claims_of(pod, &container).await.map(|found| claims = found))?;
            if fault.is_some() {
                container.claims.clear();
                self.pods.with_container(&pod.id, &container.id, |known| known.claims.clear());
            }
            let container = &container;
            fault = fault.or(refusal(self.size(&mut grant, pod, container).await)?);
            if grant.member(&container.name).is_none() {
                let unplaced = request::unplaced(self.rules_for(&grant).await?);
                fault =
                    fault.or(refusal(self.add(&grant, container, &unplaced).await.map(|new| grant = new))?);
            }
            fault = fault.or(refusal(self.bind(&mut grant, &claims, container).await)?);
            self.pods.with_container(&pod.id, &container.id, |known| match fault {
                Some(error) => {
                    known.warning.warn("not-placed", format_args!("{}/{}", grant.name, known.name), error);
                }
                None => known.warning.reset(),
            });
        }
        Ok(())
    }

    async fn admit_or_share(&self, pod: &Pod) -> Result<Grant> {
        let admit = async |workload| self.daemon.grant("Admit", json!({"workload": workload})).await;
        match async { admit(self.workload(pod).await?).await }.await {
            Err(error) if error.code != Code::UNAVAILABLE => {
                self.warn_of_pod(pod, error);
                admit(request::plain_workload(pod)).await.context("without its annotations")
            }
            outcome => outcome,
        }
    }

    /// Compares all grants with what the runtime has, rather than collecting each reply's `updates`, so that
    /// it also finds what other callers changed and what an earlier reply lost.
    pub async fn updates(&self) -> Result<Vec<Update>> {
        let grants = self.daemon.list_of_root().await?;
        let grants: BTreeMap<_, _> = grants.iter().map(|grant| (grant.name.as_str(), grant)).collect();
        let mut updates = Vec::new();
        for pod in self.pods.inventory().values_mut() {
            let Some(grant) = grants.get(pod.workload_name().as_str()) else { continue };
            for container in pod.containers.values_mut().filter(|container| container.is_live()) {
                let claims = container.claims.iter().filter_map(|name| grants.get(name.as_str()).copied());
                let Some(setting) = Setting::for_container(container, claims, grant) else { continue };
                container.is_pinned = setting.lifts_quota;
                if !container.applied.as_ref().is_some_and(|held| setting.is_met_by(held)) {
                    updates.push(Update { pod: pod.id.clone(), container: container.id.clone(), setting });
                }
            }
        }
        Ok(updates)
    }
}

/// Separates a refusal by the daemon from a failure to reach it.
fn refusal(outcome: Result<()>) -> Result<Option<Error>> {
    match outcome {
        Err(error) if error.code == Code::UNAVAILABLE => Err(error),
        outcome => Ok(outcome.err()),
    }
}
