//! The state file: a checksummed, memory-mapped log of keys and values, with a redundant copy.

use std::path::Path;
use std::time::Instant;

use crate::model::{Error, Result};

/// Who opens the state.
#[derive(Debug, Clone, Copy)]
pub enum Owner<'a> {
    /// Holds the state until the store is dropped, and records the socket for others to name.
    Daemon { socket: &'a Path },
    /// Shares the state with other processes, one `lock` at a time.
    Embedded,
}

/// One change to one key. `None` deletes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Option<Vec<u8>>,
}

/// What happened to the state since this store last saw it.
#[derive(Debug, Default)]
pub struct News {
    /// Forget everything: `entries` are all the live keys.
    pub reset: bool,
    /// The last change of each key that changed.
    pub entries: Vec<Entry>,
    /// The state is new or was unreadable, so the kernel may hold workloads that it lacks. It stays
    /// so until something is committed.
    pub blank: bool,
    /// Damage that was found and what was done about it.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct Store {}

impl Store {
    /// Makes the directory if need be. The files are first read by `lock`.
    pub fn open(_path: &Path, _owner: Owner<'_>, _boot_id: [u8; 16]) -> Result<Store> {
        Err(Error::internal("not built yet"))
    }

    /// Begins a call: excludes other processes, and catches up. `DaemonRunning` while a daemon owns
    /// the state. If the files were deleted or damaged under this store, it mends them, or else
    /// reports `blank`.
    pub fn lock(&mut self, _deadline: Option<Instant>) -> Result<News> {
        Err(Error::internal("not built yet"))
    }

    pub fn unlock(&mut self) {}

    /// Makes sure that commits of `bytes` of keys and values in all cannot fail for lack of space.
    pub fn reserve(&mut self, _bytes: usize) -> Result<()> {
        Err(Error::internal("not built yet"))
    }

    /// Records all the entries or none.
    pub fn commit(&mut self, _entries: &[Entry]) -> Result<()> {
        Err(Error::internal("not built yet"))
    }

    pub fn generation(&self) -> u64 {
        0
    }
}

/// The socket of the daemon that owns the state at `path`, if one does.
pub fn owning_socket(_path: &Path) -> Result<Option<std::path::PathBuf>> {
    Ok(None)
}
