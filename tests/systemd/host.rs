//! Driving the guest as an operator would.

use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::{fs, thread};

use serde_json::Value;

use crate::support::guest::{self, Guest};
use crate::support::rig::{CGPIN, CGPIND};
use crate::support::{MIB, read, view, wait_until, write};

pub const TREE_UNIT: &str = "cgpin-tree.service";
pub const SOCKET: &str = "/run/cgpin/api/socket";
pub const STATE_DIR: &str = "/run/cgpin";

/// CPUs above 7 show a mask with its bytes in the wrong order, and 12.345% is no whole percent.
pub const LIMITS: &str = "--cpu-quota 12345 --memory 64Mi --hugepages 2Mi=4Mi";

/// Runs a command line whose words have no spaces.
#[track_caller]
pub fn attempt(line: &str) -> Output {
    eprintln!("{:5} s: {line}", read("/proc/uptime").split('.').next().unwrap());
    let words: Vec<_> = line.split_whitespace().collect();
    let output = Command::new(words[0]).args(&words[1..]).stdin(Stdio::null()).output();
    output.unwrap_or_else(|error| panic!("cannot run {line}: {error}"))
}

/// Like [`attempt`], for a command that must succeed. Gives its standard output.
#[track_caller]
pub fn run(line: &str) -> String {
    let output = attempt(line);
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{line}: {}\n{stdout}{stderr}", output.status);
    stdout.trim().to_owned()
}

#[track_caller]
pub fn cgpin(arguments: &str) -> Value {
    serde_json::from_str(&run(&format!("{CGPIN} --json {arguments}"))).unwrap()
}

/// The values of a unit's properties, in systemd's order and with spaces between them.
#[track_caller]
pub fn show(unit: &str, properties: &str) -> String {
    run(&format!("systemctl show --property {properties} {unit}")).replace('\n', " ")
}

#[track_caller]
pub fn main_pid(unit: &str) -> u32 {
    run(&format!("systemctl show --value --property MainPID {unit}")).parse().unwrap()
}

/// Writes a service that sleeps, with `settings` as further lines.
pub fn define_service(unit: &str, settings: &str) {
    let text = format!("[Service]\nType=exec\nExecStart=/bin/sleep 3600\n{settings}\n");
    write(Path::new("/run/systemd/system").join(unit), &text);
}

#[track_caller]
pub fn start(unit: &str) -> u32 {
    run(&format!("systemctl start {unit}"));
    main_pid(unit)
}

/// Starts the daemon that cargo built, without the package.
pub fn start_daemon() {
    run(&format!("systemd-run --quiet --collect --unit test-cgpind --service-type notify {CGPIND}"));
}

/// Returns once systemd has rewritten the units' cgroups, which it does before it takes the next call.
pub fn reload(verb: &str) {
    run(&format!("systemctl {verb}"));
    show("init.scope", "Id");
}

/// Checks that a process has `cpus`, node 1 and [`LIMITS`], with `quota` as their quota.
#[track_caller]
pub fn assert_pinned(guest: Guest, pid: u32, cpus: &str, quota: u64, when: &str) {
    let sets = (view::cpus(pid), view::mems(pid));
    assert_eq!(sets, (cpus.to_owned(), "1".to_owned()), "{when}");
    let limits = (guest.bandwidth(pid).0, guest.memory_limit(pid), guest.hugetlb_limits(pid, "2MB").0);
    assert_eq!(limits, (Some(quota), Some(64 * MIB), Some(4 * MIB)), "{when}");
}

/// A guest with hugepages on node 1. Dropping it ends the test's units and cgpin's, and removes the state.
pub struct Host {
    pub guest: Guest,
    _pool: guest::Setting,
}

#[track_caller]
pub fn enter() -> Option<Host> {
    let guest = guest::enter()?;
    assert!(guest.systemd, "these tests need a guest with --systemd");
    Some(Host { guest, _pool: guest.hugepages(1, 2 * MIB, 8) })
}

impl Drop for Host {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", String::from_utf8_lossy(&attempt("journalctl --output cat --lines 25").stdout));
        }
        attempt("systemctl stop test-db* test-web* test-cgpind* cgpind.*");
        if attempt(&format!("systemctl kill {TREE_UNIT}")).status.success() {
            wait_until("the tree's unit ends", || show(TREE_UNIT, "ActiveState") != "ActiveState=active");
        }
        // On v1, a ledger would be rebuilt from these.
        attempt("find /sys/fs/cgroup/cpuset /sys/fs/cgroup/hugetlb -mindepth 1 -type d -delete");
        let _ = fs::remove_dir_all(STATE_DIR);
    }
}
