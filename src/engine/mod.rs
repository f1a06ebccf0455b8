//! The one transaction, with recovery and repair.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::Instant;

use crate::model::*;

#[derive(Debug, Clone)]
pub struct Options {
    pub state: PathBuf,
    /// `None` keeps the configuration that the state records, or the defaults.
    pub config: Option<Config>,
    /// The socket, when a daemon opens the engine.
    pub socket: Option<PathBuf>,
    pub deadline: Option<Instant>,
}

/// Makes changes, one at a time.
#[derive(Debug)]
pub struct Engine {}

/// Answers queries from the last recorded state, on any thread, while a change is under way.
#[derive(Debug, Clone)]
pub struct Reader {}

/// The engine with the state locked and caught up.
#[derive(Debug)]
pub struct Session<'a> {
    engine: &'a mut Engine,
}

fn todo<T>() -> Result<T> {
    Err(Error::internal("not built yet"))
}

impl Engine {
    /// Recovers. A configuration that does not suit the machine is `InvalidInput`.
    pub fn open(_options: Options) -> Result<Engine> {
        todo()
    }
    pub fn reader(&self) -> Reader {
        Reader {}
    }
    pub fn session(&mut self, _deadline: Option<Instant>) -> Result<Session<'_>> {
        Ok(Session { engine: self })
    }
    /// What happened since the last call of this. Only a daemon's engine collects events.
    pub fn take_events(&mut self) -> Vec<Event> {
        Vec::new()
    }
    /// Readable when `Session::tend` has something to do. Only a daemon's engine has one.
    pub fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    /// When `Session::tend` must run even if nothing is readable. `None` at rest.
    pub fn wake_at(&self) -> Option<Instant> {
        None
    }
}

impl Session<'_> {
    pub fn reader(&self) -> Reader {
        self.engine.reader()
    }
    pub fn admit(&mut self, _caller: &Caller, _request: &AdmitRequest) -> Result<GrantReply> {
        todo()
    }
    pub fn add_member(&mut self, _caller: &Caller, _request: &AddMemberRequest) -> Result<GrantReply> {
        todo()
    }
    pub fn remove_member(
        &mut self,
        _caller: &Caller,
        _request: &RemoveMemberRequest,
    ) -> Result<ReleaseReply> {
        todo()
    }
    pub fn bind(&mut self, _caller: &Caller, _request: &BindRequest) -> Result<GrantReply> {
        todo()
    }
    pub fn attach(&mut self, _caller: &Caller, _request: &AttachRequest) -> Result<GrantReply> {
        todo()
    }
    pub fn resize(&mut self, _caller: &Caller, _request: &ResizeRequest) -> Result<GrantReply> {
        todo()
    }
    pub fn release(&mut self, _caller: &Caller, _request: &ReleaseRequest) -> Result<ReleaseReply> {
        todo()
    }
    /// Puts a configuration in force, or changes nothing.
    pub fn reload(&mut self, _config: Config) -> Result<()> {
        todo()
    }
    /// Handles what woke the daemon: endings, outside writes and hotplug.
    pub fn tend(&mut self) {}
    /// Releases every workload that has ended.
    pub fn sweep(&mut self) {}
    /// Compares every managed file with the books and undoes drift. Gives what it repaired.
    pub fn repair(&mut self) -> Vec<String> {
        Vec::new()
    }
}

impl Reader {
    pub fn get(&self, _name: &Name) -> Result<Grant> {
        todo()
    }
    /// By name.
    pub fn list(&self) -> Result<Vec<Grant>> {
        todo()
    }
    pub fn machine(&self) -> Result<MachineReport> {
        todo()
    }
    /// Reads the kernel and writes nothing.
    pub fn health(&self) -> Health {
        Health::default()
    }
    pub fn config(&self) -> std::sync::Arc<Config> {
        Default::default()
    }
    /// Looks at the recorded workloads.
    pub fn with_ledger<T>(&self, look: impl FnOnce(&Ledger) -> T) -> T {
        look(&Ledger::default())
    }
}
