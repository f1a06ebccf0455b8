//! The client of `cgpind`.

mod provider;
mod types;
pub mod varlink;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

pub use self::provider::{MAX_DEVICES, Report, ReportedDevice, printable};
pub use self::types::*;
use self::varlink::Connection;
use crate::error::{Code, Context, Error, Result, within};
use crate::log::WarnOnce;
use crate::socket::{self, RETRY};

const CALL_LIMIT: Duration = Duration::from_secs(60);
/// How long a call waits for a daemon that is restarting. NRI allows 2 s for a whole request.
const RESTART_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_REPLY_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub struct Daemon {
    socket: Rc<Path>,
    changes: watch::Sender<()>,
}

#[derive(Deserialize)]
struct GrantReply {
    grant: Grant,
}

impl Daemon {
    pub fn new(socket: PathBuf) -> Daemon {
        Daemon { socket: socket.into(), changes: watch::Sender::new(()) }
    }

    async fn connect(&self) -> Result<Connection> {
        let deadline = Instant::now() + RESTART_TIMEOUT;
        loop {
            match socket::connect(&self.socket).await {
                Err(_) if Instant::now() < deadline => sleep(RESTART_TIMEOUT / 20).await,
                stream => return Ok(Connection::new(stream.context("is cgpind running?")?, MAX_REPLY_BYTES)),
            }
        }
    }

    /// Each call has a connection of its own, so that giving up on one leaves nothing half read.
    pub async fn call<T: DeserializeOwned>(&self, method: &str, parameters: Value) -> Result<T> {
        within(CALL_LIMIT, async { self.connect().await?.call(method, parameters).await }).await
    }

    /// Calls a method that answers with a grant.
    pub async fn grant(&self, method: &str, parameters: Value) -> Result<Grant> {
        self.call(method, parameters).await.map(|reply: GrantReply| reply.grant)
    }

    /// Fails if a user has taken the name.
    pub async fn get(&self, name: &str) -> Result<Option<Grant>> {
        match self.get_of_anyone(name).await? {
            Some(Grant { owner: owner @ 1.., .. }) => {
                Err(Error::other(format_args!("the workload {name:?} belongs to user {owner}; release it")))
            }
            grant => Ok(grant),
        }
    }

    async fn get_of_anyone(&self, name: &str) -> Result<Option<Grant>> {
        match self.grant("Get", json!({"name": name})).await {
            Err(error) if error.code == Code::NOT_FOUND => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub async fn list(&self) -> Result<Vec<Grant>> {
        #[derive(Deserialize)]
        struct Reply {
            grants: Vec<Grant>,
        }
        self.call("List", json!({})).await.map(|reply: Reply| reply.grants)
    }

    /// For a search by name or label: any user can give a workload those of a pod or a claim.
    pub async fn list_of_root(&self) -> Result<Vec<Grant>> {
        Ok(self.list().await?.into_iter().filter(|grant| grant.owner == 0).collect())
    }

    pub async fn machine(&self) -> Result<Machine> {
        self.call("GetMachine", json!({})).await
    }

    /// `None` if the cgroup does not exist.
    async fn stats(&self, cgroup: &str) -> Result<Option<Stats>> {
        match self.call("Stats", json!({"cgroup": cgroup})).await {
            Err(error) if error.code == Code::NOT_FOUND => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub async fn has_cgroup(&self, cgroup: &str) -> Result<bool> {
        Ok(self.stats(cgroup).await?.is_some())
    }

    /// Whether the cgroup exists, and it or an ancestor has a quota.
    pub async fn has_quota(&self, cgroup: &str) -> Result<bool> {
        Ok(self.stats(cgroup).await?.and_then(|stats| stats.limits.cpu_quota).is_some_and(|quota| quota > 0))
    }

    /// Those that are set and above 0, in bytes by page size.
    pub async fn hugepage_limits(&self, cgroup: &str) -> Result<BTreeMap<String, u64>> {
        let limits = self.stats(cgroup).await?.unwrap_or_default().limits.hugepages.into_iter();
        Ok(limits
            .filter(|(_, bytes)| *bytes > 0)
            .map(|(size, bytes)| (size, bytes.cast_unsigned()))
            .collect())
    }

    pub async fn release(&self, name: &str) -> Result<()> {
        self.call_unless_a_users("Release", name, json!({"name": name})).await
    }

    pub async fn remove_member(&self, name: &str, member: &str) -> Result<()> {
        self.call_unless_a_users("RemoveMember", name, json!({"name": name, "member": member})).await
    }

    /// A user's workload with the name of a pod or a claim does not end with it.
    async fn call_unless_a_users(&self, method: &str, name: &str, parameters: Value) -> Result<()> {
        match self.get_of_anyone(name).await? {
            Some(Grant { owner: 1.., .. }) => Ok(()),
            _ => self.call::<IgnoredAny>(method, parameters).await.map(drop),
        }
    }

    /// Wakes after each event of the daemon, and when the daemon is back. It needs [`Daemon::watch`] running.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub async fn watch(self) {
        let mut warning = WarnOnce::default();
        loop {
            let watching = async {
                let mut connection = self.connect().await?;
                connection.send(&json!({"method": "io.cgpin.Watch", "more": true})).await?;
                loop {
                    connection.reply::<IgnoredAny>().await?;
                    warning.reset();
                    self.changes.send_replace(());
                }
            };
            let Err(error): Result<std::convert::Infallible> = watching.await;
            warning.warn("disconnected", "cgpind", error);
            sleep(RETRY).await;
        }
    }
}
