//! Isolation on a systemd host: by its slices on Linux 6.1, and by a partition on 6.12.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::host::{self, attempt, cgpin, run, show};
use crate::support::isolation::{assert_masks_avoid, assert_runs_off, masks, movable_interrupt};
use crate::support::process::Process;
use crate::support::rig::{CGPIN, CGPIND};
use crate::support::{view, wait_until};

fn refusal(arguments: &str) -> String {
    let output = attempt(&format!("{CGPIN} {arguments}"));
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// Starts the daemon with the restrictions of the packaged unit, which hide the build directory.
fn start_confined_daemon() {
    const COPY: &str = "/usr/local/sbin/test-cgpind";
    fs::copy(CGPIND, COPY).unwrap();
    // With the drop-in that allows partitions.
    let unit = include_str!("../../packaging/systemd/cgpind.service.in")
        .replace("CAP_KILL", "CAP_KILL CAP_SYS_ADMIN");
    let settings = unit
        .lines()
        .skip_while(|line| !line.starts_with("RuntimeDirectory="))
        .take_while(|line| *line != "[Install]");
    let properties =
        settings.filter(|line| line.starts_with(char::is_uppercase)).flat_map(|line| ["--property", line]);
    let mut command = Command::new("systemd-run");
    command.args(["--quiet", "--collect", "--unit=test-cgpind", "--service-type=notify"]).args(properties);
    // Without the socket unit, the daemon gives its socket a group itself.
    command.arg("--property=SystemCallFilter=@chown");
    assert!(command.arg(COPY).status().unwrap().success());
}

#[test]
fn the_host_leaves_isolated_cpus_and_returns_after_a_kill_and_the_release() {
    let Some(host) = host::enter() else { return };
    if !host.guest.is_v2() {
        return assert!(refusal("admit a --exclusive-cpus 2 --isolate").contains("only on cgroup v2"));
    }
    let has_partitions = Path::new("/sys/fs/cgroup/cpuset.cpus.isolated").exists();
    let _steered = host.guest.set(movable_interrupt(), "0400");
    let originals = masks();
    host::define_service(
        "test-web.service",
        "ExecStart=\nExecStart=/bin/sh -c 'while :; do :; done'\nNice=19",
    );
    let busy = host::start("test-web.service");
    run("systemctl set-property --runtime user.slice AllowedCPUs=0-11");
    assert_runs_off(busy, "");
    start_confined_daemon();

    let inside = Process::sleeper();
    let grant = cgpin(&format!("admit a --exclusive-cpuset 10-11 --isolate --pid {}", inside.pid()));
    assert_eq!(grant["isolation"]["method"], if has_partitions { "partition" } else { "slices" });
    assert_eq!(grant["isolation"]["unmoved"].to_string().contains("root cgroup"), !has_partitions);
    let check = || {
        assert_runs_off(busy, "10-11");
        assert_eq!([view::cpus(1), view::cpus(inside.pid())], ["0-9,12-15", "10-11"]);
        assert_masks_avoid(&originals, "10-11");
    };
    check();
    run("systemctl kill --signal KILL test-cgpind");
    wait_until("the daemon's unit is gone", || show("test-cgpind", "LoadState") == "LoadState=not-found");
    host::reload("daemon-reload");
    check();
    start_confined_daemon();
    cgpin("health");

    let unit = "admit web --exclusive-cpuset 4 --isolate --unit test-web";
    if has_partitions {
        cgpin(unit);
        assert_eq!([view::cpus(busy), view::cpus(1)], ["4", "0-3,5-9,12-15"]);
        cgpin("release web");
    } else {
        assert_eq!(show("user.slice", "AllowedCPUs"), "AllowedCPUs=0-9");
        assert!(refusal(unit).contains("lies in system.slice"));
    }

    cgpin("release a --kill");
    assert_runs_off(busy, "");
    assert_eq!((view::cpus(1), masks()), ("0-15".into(), originals));
    assert_eq!(show("system.slice user.slice", "AllowedCPUs"), "AllowedCPUs=  AllowedCPUs=0-11");
    run("systemctl set-property --runtime user.slice AllowedCPUs=");
}
