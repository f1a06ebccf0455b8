//! `cgpin topology`

mod source;

use std::process::ExitCode;

use serde::Serialize;

pub use self::source::{MachineFlags, tidy_machine};
use super::table::{Table, joined};
use super::{Global, output};
use crate::cgroup::Hierarchies;
use crate::model::{Bytes, CgroupReport, CpuSet, Machine, Result};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  cgpin topology
  cgpin topology --json > server.json     for cgpin simulate --machine")]
pub struct Args {
    #[command(flatten)]
    machine: MachineFlags,
}

#[derive(Serialize)]
struct Topology<'a> {
    #[serde(flatten)]
    machine: &'a Machine,
    #[serde(skip_serializing_if = "Option::is_none")]
    cgroups: Option<CgroupReport>,
}

impl Args {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let machine = self.machine.read()?;
        let cgroups = self.machine.is_this_machine().then(Hierarchies::discover).and_then(Result::ok);
        let topology = Topology { machine: &machine, cgroups: cgroups.map(|cgroups| cgroups.report()) };
        output::show(global, &topology, || {
            let mut table = Table::new(&["NODE", "CPUS", "MEMORY", "HUGEPAGES"]);
            for node in &machine.nodes {
                let cpus: CpuSet =
                    machine.cpus.iter().filter(|cpu| cpu.node == node.id).map(|cpu| cpu.id).collect();
                let pools = node.hugepages.iter().map(|(size, pages)| format!("{pages}x{size}"));
                table.row(&[&node.id, &cpus, &Bytes(node.memory_bytes), &joined(pools, ",")]);
            }
            table.to_string()
        })
    }
}
