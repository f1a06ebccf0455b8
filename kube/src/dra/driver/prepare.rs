//! Kubelet's calls: registration, and preparing and unpreparing claims.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use k8s_openapi::api::resource::v1::{DeviceAllocationResult, DeviceRequestAllocationResult, ResourceClaim};
use kube::Api;
use prost::Message;
use serde_json::json;
use tokio::time::sleep;

use super::{Driver, NAME, RETRY, ask, claim, pool_name};
use crate::daemon::CLAIM_VARIABLE;
use crate::dra::api::{self, Claim};
use crate::error::{Context, Error, Result};
use crate::log::{self, WarnOnce};

const CDI_KIND: &str = "dra.cgpin.io/claim";
const STALE_CLAIMS_INTERVAL: Duration = Duration::from_secs(10 * 60);

impl Driver {
    /// One socket serves both services: without an endpoint, kubelet calls the one that registered.
    pub(super) async fn answer(&self, method: &str, request: Bytes) -> Result<Vec<u8>> {
        let reason = |claim: &Claim, error: Error| {
            log::warning("refused", claim.workload_name(), &error);
            format!("cgpin: {error}")
        };
        match method {
            "pluginregistration.Registration/GetInfo" => {
                let (kind, supported_versions) = ("DRAPlugin".into(), vec!["v1.DRAPlugin".into()]);
                Ok(api::PluginInfo { kind, name: NAME.into(), endpoint: String::new(), supported_versions }
                    .encode_to_vec())
            }
            "pluginregistration.Registration/NotifyRegistrationStatus" => {
                match Message::decode(request)? {
                    api::RegistrationStatus { is_registered: true, .. } => {
                        log::info("registered", &[("driver", &NAME)])
                    }
                    api::RegistrationStatus { error, .. } => {
                        log::warning("not-registered", NAME, &Error::other(error))
                    }
                }
                Ok(Vec::new())
            }
            "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources" => {
                let mut reply = api::PrepareResponse::default();
                for claim in api::Claims::decode(request)?.claims {
                    let prepared = match self.prepare(&claim).await {
                        Ok(devices) => api::Prepared { devices, error: String::new() },
                        Err(error) => api::Prepared { devices: Vec::new(), error: reason(&claim, error) },
                    };
                    reply.by_uid.insert(claim.uid, prepared);
                }
                Ok(reply.encode_to_vec())
            }
            "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources" => {
                let mut reply = api::UnprepareResponse::default();
                for claim in api::Claims::decode(request)?.claims {
                    let error = self.unprepare(&claim).await.err().map(|error| reason(&claim, error));
                    reply.by_uid.insert(claim.uid, api::Unprepared { error: error.unwrap_or_default() });
                }
                Ok(reply.encode_to_vec())
            }
            _ => Err(Error::unimplemented(method)),
        }
    }

    /// `None` too if the claim was deleted, whether or not another has its name now.
    async fn allocation_of(&self, claim: &Claim) -> Result<Option<DeviceAllocationResult>> {
        let claims: Api<ResourceClaim> = Api::namespaced(self.client.clone(), &claim.namespace);
        Ok(ask(claims.get_opt(&claim.name))
            .await?
            .filter(|found| found.metadata.uid.as_ref() == Some(&claim.uid))
            .and_then(|found| found.status?.allocation?.devices))
    }

    fn cdi_file(&self, claim: &Claim) -> PathBuf {
        self.options.cdi_directory.join(format!("{NAME}-{}.json", claim.uid))
    }

    async fn prepare(&self, claim: &Claim) -> Result<Vec<api::PreparedDevice>> {
        claim.check()?;
        let allocation = self.allocation_of(claim).await?;
        let allocation =
            allocation.ok_or_else(|| Error::invalid("the claim is deleted, or not allocated"))?;
        let device = |share: &DeviceRequestAllocationResult| api::PreparedDevice {
            requests: share.request.split('/').take(1).map(str::to_owned).collect(),
            pool: share.pool.clone(),
            name: share.device.clone(),
            cdi_devices: vec![format!("{CDI_KIND}={}", claim.uid)],
            share_id: share.share_id.clone(),
        };
        let devices: Vec<_> = claim::shares(&allocation).map(device).collect();
        if devices.is_empty() {
            return Ok(devices);
        }
        let _changing = self.claims_lock.lock().await;
        let workload =
            claim::workload(claim, &allocation, &self.options.node, &self.daemon.machine().await?)?;
        let known = self.daemon.get(&claim.workload_name()).await?;
        let is_new = !known.as_ref().is_some_and(|grant| claim::is_placed_as(grant, &allocation));
        if is_new {
            // The workload of an earlier allocation, which kubelet never unprepared.
            if known.is_some() {
                self.daemon.release(&claim.workload_name()).await?;
            }
            self.daemon.grant("Admit", json!({"workload": workload})).await?;
        }
        let written = self.write_cdi_file(claim);
        if written.is_err() && is_new {
            self.daemon.release(&claim.workload_name()).await?;
        }
        written.map(|()| devices)
    }

    /// The runtime adds the variable to each container that uses the claim, where the NRI plugin finds it.
    fn write_cdi_file(&self, claim: &Claim) -> Result<()> {
        let variable =
            format!("{CLAIM_VARIABLE}{}={}", claim.uid.replace(['-', '.'], "_"), claim.workload_name());
        let devices = json!([{"name": claim.uid, "containerEdits": {"env": [variable]}}]);
        let spec = json!({"cdiVersion": "0.5.0", "kind": CDI_KIND, "devices": devices});
        let path = self.cdi_file(claim);
        // The runtime watches the directory, and reads only names that end in .json or .yaml.
        let unfinished = path.with_extension("tmp");
        fs::create_dir_all(&self.options.cdi_directory)
            .and_then(|()| fs::write(&unfinished, spec.to_string()))
            .and_then(|()| fs::rename(&unfinished, &path))
            .context(format_args!("cannot write {}", path.display()))
    }

    async fn unprepare(&self, claim: &Claim) -> Result<()> {
        claim.check()?;
        let _changing = self.claims_lock.lock().await;
        match fs::remove_file(self.cdi_file(claim)) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(cause).context("cannot remove its CDI file")
            }
            _ => self.daemon.release(&claim.workload_name()).await,
        }
    }

    /// A kubelet that has lost its checkpoint never unprepares what it had.
    pub(super) async fn keep_releasing_stale_claims(&self) {
        let mut warning = WarnOnce::default();
        loop {
            let outcome = self.release_stale_claims().await;
            let pause = if outcome.is_ok() { STALE_CLAIMS_INTERVAL } else { RETRY * 5 };
            outcome.unwrap_or_else(|error| warning.warn("behind", "claims", error));
            sleep(pause).await;
        }
    }

    async fn release_stale_claims(&self) -> Result<()> {
        for grant in self.daemon.list_of_root().await? {
            let Some(claim) = Claim::of_labels(&grant.labels).filter(|claim| claim.check().is_ok()) else {
                continue;
            };
            let is_here = |share: &DeviceRequestAllocationResult| {
                share.pool == pool_name(&self.options.node, &share.device)
            };
            if !self.allocation_of(&claim).await?.is_some_and(|it| claim::shares(&it).any(is_here)) {
                self.unprepare(&claim).await?;
            }
        }
        Ok(())
    }
}
