//! The host as isolation must leave it, by the kernel's view.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::process::Process;
use super::{ids, read, view, wait_until};

pub const DEFAULT_MASK: &str = "/proc/irq/default_smp_affinity";
pub const WORKQUEUE_MASK: &str = "/sys/devices/virtual/workqueue/cpumask";

/// The specification of an isolated workload with one member.
pub fn isolated(name: &str, cpus: &str) -> Value {
    json!({"name": name, "isolate": true, "members": [{"resources": {"exclusiveCpuset": cpus}}]})
}

/// Every mask, with CPU n as bit n. The guest has 16 CPUs.
pub fn masks() -> BTreeMap<PathBuf, u32> {
    let irqs = fs::read_dir("/proc/irq").unwrap().map(|entry| entry.unwrap().path().join("smp_affinity"));
    let files = irqs.filter(|file| file.exists()).chain([DEFAULT_MASK.into(), WORKQUEUE_MASK.into()]);
    files.map(|file| (file.clone(), u32::from_str_radix(&read(file), 16).unwrap())).collect()
}

/// The `smp_affinity` of an interrupt that is in use and can be moved.
pub fn movable_interrupt() -> PathBuf {
    let is_movable = |file: &PathBuf| {
        let has_handler = |irq: &_| fs::read_dir(irq).unwrap().any(|entry| entry.unwrap().path().is_dir());
        file.ends_with("smp_affinity")
            && file.parent().is_some_and(has_handler)
            && fs::write(file, read(file)).is_ok()
    };
    masks().into_keys().find(is_movable).expect("the guest has no movable interrupt")
}

/// Checks that each mask is its original without `cpus`, or anywhere else if that leaves nothing. One that
/// the kernel does not let change is as it was.
#[track_caller]
pub fn assert_masks_avoid(originals: &BTreeMap<PathBuf, u32>, cpus: &str) {
    let isolated = ids(cpus).iter().fold(0, |mask, cpu| mask | 1 << cpu);
    for (file, mask) in masks() {
        let original = originals[&file];
        let expected = Some(original & !isolated).filter(|left| *left != 0).unwrap_or(0xffff & !isolated);
        let is_fixed = || mask == original && fs::write(&file, format!("{mask:x}")).is_err();
        assert!(mask == expected || is_fixed(), "{} is {mask:x}, not {expected:x}", file.display());
    }
}

/// A process that never sleeps.
pub fn spinner() -> Process {
    Process::spawn(Command::new("/bin/sh").args(["-c", "while :; do :; done"]))
}

/// Checks that a busy process may run anywhere but on `cpus`, and watches where it does run. It is
/// then left stopped, as it would slow an emulated guest down.
#[track_caller]
pub fn assert_runs_off(pid: u32, cpus: &str) {
    let others: BTreeSet<_> = &ids("0-15") - &ids(cpus);
    assert_eq!(ids(&view::cpus(pid)), others);
    // The user time in ticks, and the CPU that it last ran on.
    let stat = || {
        let text = read(format!("/proc/{pid}/stat"));
        let fields: Vec<_> = text.rsplit_once(") ").unwrap().1.split(' ').collect();
        [11, 36].map(|index| fields[index].parse::<u32>().unwrap())
    };
    let signal = |signal| kill(Pid::from_raw(pid.cast_signed()), signal).unwrap();
    let [start, _] = stat();
    signal(Signal::SIGCONT);
    wait_until("the busy process has run", || {
        let [ticks, cpu] = stat();
        assert!(ticks == start || others.contains(&cpu), "it ran on CPU {cpu}");
        ticks > start + 5
    });
    signal(Signal::SIGSTOP);
}
