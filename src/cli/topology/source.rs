//! Which machine a command is about: this one, a captured sysfs, or a machine file.

use std::path::{Path, PathBuf};

use crate::cli::import;
use crate::host::Host;
use crate::model::{Config, Error, Machine, Result};
use crate::placement::Placer;

#[derive(clap::Args)]
pub struct MachineFlags {
    /// Read the machine from a copy of /sys and /proc under this directory
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// Read the machine from the output of cgpin topology --json
    #[arg(long, value_name = "FILE", conflicts_with = "sysroot")]
    machine: Option<PathBuf>,
}

impl MachineFlags {
    pub fn is_this_machine(&self) -> bool {
        self.sysroot.is_none() && self.machine.is_none()
    }

    pub fn read(&self) -> Result<Machine> {
        if let Some(file) = &self.machine {
            let machine = import::typed(&import::read_document(file)?);
            return machine.and_then(tidy_machine).map_err(|error| error.context(file.display()));
        }
        match &self.sysroot {
            Some(root) => Host::new(root).discover().map_err(|error| Error::invalid(error.message())),
            None => Host::new(Path::new("/")).discover(),
        }
    }
}

/// Sorts the CPUs of a machine from a file, and checks that it is one.
pub fn tidy_machine(mut machine: Machine) -> Result<Machine> {
    machine.cpus.sort_by_key(|cpu| cpu.id);
    Placer::tolerant(&machine, &Config::default())?;
    Ok(machine)
}
