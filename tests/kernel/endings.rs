//! Grants that end with their processes.

use std::fs;
use std::time::{Duration, Instant};

use cgpin::internals::model::ErrorKind;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::probe::{self, Report};
use crate::support::process::Process;
use crate::support::rig::{Rig, Way, assert_refused, both_ways, cgroup};
use crate::support::{MIB, guest, read, view, wait_until, write};

const HOURLY: &str = "[cgroup]\npoll-interval-ms = 3600000";
const OFTEN: &str = "[cgroup]\npoll-interval-ms = 20";

fn ending(name: &str, members: Value) -> Value {
    json!({"name": name, "autoRelease": true, "members": members})
}

fn pinned() -> Value {
    json!([{"resources": {"exclusiveCpus": 2, "memory": 64 * MIB}}])
}

#[test]
fn no_query_shows_an_ended_workload_whatever_the_timers_period() {
    let Some(guest) = guest::enter() else { return };
    for way in [Way::Embedded, Way::Served] {
        let rig = Rig::with_config(guest, way, HOURLY);
        let free = || {
            let machine = rig.machine();
            (machine.free_cpus, machine.memory)
        };
        let empty = free();
        let questions: [&dyn Fn(); 4] = [
            &|| drop(assert_refused(rig.try_get("a"), ErrorKind::NotFound, &[])),
            &|| assert_eq!(rig.names(), [""; 0]),
            &|| assert_eq!(free(), empty),
            &|| assert_eq!(rig.admit("b", json!({"exclusiveCpus": 15})).exclusive_cpus.len(), 15),
        ];
        for question in questions {
            rig.try_admit(ending("a", pinned())).unwrap();
            let process = rig.sleeper_in("a");
            assert_ne!(free(), empty);
            drop(process);
            question();
        }
        rig.check();
    }
}

#[test]
fn a_daemon_gives_the_cpus_back_without_being_asked() {
    let Some(guest) = guest::enter() else { return };
    let mut rig = Rig::with_config(guest, Way::Served, OFTEN);
    rig.admit("shared", json!({}));
    let shared = rig.sleeper_in("shared");
    let cpus_return = || wait_until("the pool has every CPU", || view::cpus(shared.pid()) == "0-15");

    let grant = rig.try_admit(ending("own", pinned())).unwrap();
    let process = rig.sleeper_in("own");
    // The watches must be set up anew from the state.
    rig.restart();
    assert_eq!(view::cpus(shared.pid()), "0-1,4-15");
    drop(process);
    cpus_return();
    wait_until("the cgroup is gone", || !guest.has_cgroup(cgroup(&grant)));

    let adopted = guest.make_cgroup("runtime/a");
    rig.try_admit(ending("adopted", json!([{"cgroup": adopted, "resources": {"exclusiveCpus": 2}}])))
        .unwrap();
    assert_eq!(view::cpus(shared.pid()), "0-1,4-15");
    guest.remove_cgroup(&adopted);
    cpus_return();
    assert_eq!(rig.names(), ["shared"]);
    rig.check();
}

#[test]
fn on_v1_an_ending_is_noticed_while_the_poll_for_oom_kills_never_rests() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::with_config(guest, Way::Served, "cgroup.poll-interval-ms = 10");
    rig.admit("shared", json!({}));
    let shared = rig.sleeper_in("shared");
    for number in 0..40 {
        let members = [json!({"resources": {"memory": 16 * MIB}})];
        let workload = json!({"name": format!("limited-{number}"), "sharedOnly": true, "members": members});
        rig.try_admit(workload).unwrap();
    }
    for _ in 0..3 {
        rig.try_admit(ending("own", pinned())).unwrap();
        let process = rig.sleeper_in("own");
        assert_eq!(view::cpus(shared.pid()), "0-1,4-15");
        drop(process);
        wait_until("the pool has every CPU", || view::cpus(shared.pid()) == "0-15");
    }
}

#[test]
fn a_grant_lasts_until_every_member_has_run_and_ended_and_only_if_it_asked() {
    let Some(guest) = guest::enter() else { return };
    for way in [Way::Embedded, Way::Served] {
        let mut rig = Rig::with_config(guest, way, OFTEN);
        rig.admit("lasting", json!({"exclusiveCpus": 1}));
        rig.try_admit(ending("pair", json!([{"name": "a"}, {"name": "b"}]))).unwrap();
        rig.try_admit(ending("unstarted", pinned())).unwrap();
        drop([rig.sleeper_in("lasting"), rig.sleeper_in("pair/a")]);
        assert_eq!(rig.names(), ["lasting", "pair", "unstarted"]);

        let last = rig.sleeper_in("pair/b");
        rig.stop();
        drop(last);
        rig.start();
        assert_eq!(rig.names(), ["lasting", "unstarted"]);
        rig.check();
    }
}

#[test]
fn a_daemon_with_nothing_to_watch_does_not_wake() {
    let Some(guest) = guest::enter() else { return };
    let mut rig = Rig::with_config(guest, Way::Served, OFTEN);
    rig.admit("lasting", json!({"exclusiveCpus": 1}));
    let _process = rig.sleeper_in("lasting");
    rig.try_admit(ending("a", pinned())).unwrap();
    // v2 has events, so there even a workload that may end needs no timer.
    let running = Some(rig.sleeper_in("a")).filter(|_| guest.is_v2());
    assert_eq!(rig.names().len(), 1 + usize::from(running.is_some()));

    let threads = format!("/proc/{}/task", rig.daemon().pid());
    let wake_ups = || -> Vec<_> {
        let ids = std::fs::read_dir(&threads).unwrap().map(|entry| entry.unwrap().file_name());
        ids.map(|id| view::status(id.to_str().unwrap().parse().unwrap(), "voluntary_ctxt_switches")).collect()
    };
    wait_until("the daemon sleeps through 20 periods of the timer", || {
        let before = wake_ups();
        std::thread::sleep(std::time::Duration::from_millis(400));
        wake_ups() == before
    });
}

#[test]
fn a_killed_run_leaks_nothing() {
    let Some(guest) = guest::enter() else { return };
    both_ways(guest, |rig| {
        let mut command = rig.command(&["run", "--exclusive-cpus", "2", "--"]);
        let mut run = Process::spawn(command.arg(probe::path()).arg(probe::HOLD));
        let pid = Report::of(&mut run).pid;
        drop(run);
        // As long as the command outlives `run`, it has its CPUs.
        let grants = rig.list();
        if std::fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty()) {
            assert_eq!(grants.len(), 1);
            let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
        }
        wait_until("the grant has ended", || rig.names().is_empty());
        rig.admit("next", json!({"exclusiveCpus": 15}));
        rig.check();
    });
}

/// The hybrid guest has the v1 freezer, whose tasks take no signal until they are thawed.
#[test]
fn on_v1_tasks_that_cannot_die_keep_their_cpus_and_are_waited_for_only_once() {
    const WAIT: Duration = Duration::from_secs(5);
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Served);
    rig.admit("a", json!({"exclusiveCpus": 2}));
    let (mut task, freezer) = (rig.sleeper_in("a"), guest.directory("freezer", "ice"));
    let (before, state) = (rig.list(), freezer.join("freezer.state"));
    fs::create_dir(&freezer).unwrap();
    write(freezer.join("cgroup.procs"), &task.pid().to_string());
    write(&state, "FROZEN");
    wait_until("the task is frozen", || read(&state) == "FROZEN");

    // Nothing is judged until the thaw, because a frozen child cannot be reaped.
    let tries = [(); 2].map(|()| {
        let start = Instant::now();
        (rig.try_release(json!({"name": "a", "kill": true})), start.elapsed() >= WAIT)
    });
    let (after, findings) = (rig.list(), rig.findings());
    write(&state, "THAWED");
    task.wait();
    fs::remove_dir(&freezer).unwrap();

    let waited = tries.map(|(outcome, waited)| {
        assert_refused(outcome, ErrorKind::Busy, &["have not ended"]);
        waited
    });
    assert_eq!((waited, after, findings), ([true, false], before, Vec::new()));
    rig.release("a");
    rig.check();
}
