//! `cgpind` as a process: its start and end, its log, its lock file and its service manager.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use cgpin::internals::client::{CallOptions, Client, Locations};
use cgpin::internals::model::ErrorKind;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::process::Process;
use crate::support::rig::{CGPIND, Rig, TREE, Way, assert_refused, both_ways, long_timeout, workload};
use crate::support::service::{ALICE, GROUP, failed_start};
use crate::support::{TIMEOUT, guest, read, view, wait_until, write};

#[test]
fn once_sigterm_ends_it_cleanly_and_a_client_carries_on_with_its_successor() {
    let Some(guest) = guest::enter() else { return };
    let mut rig = Rig::new(guest, Way::Served);
    let socket = fs::metadata(&rig.socket).unwrap();
    assert_eq!((socket.uid(), socket.mode() & 0o777), (0, 0o660));
    rig.admit("a", json!({"exclusiveCpus": 2}));
    let _task = rig.sleeper_in("a");
    let (client, grants, settings) = (rig.open_client().unwrap(), rig.list(), guest.settings_below(TREE));

    assert!(rig.end_daemon(Signal::SIGTERM).success());
    assert!(!rig.socket.exists());
    assert_eq!(guest.settings_below(TREE), settings);
    rig.logged(&["level=info event=change uid=0", "method=Admit name=a result=ok"]);
    rig.logged(&["event=stopping reason=SIGTERM"]);
    rig.start();
    assert_eq!(client.list(long_timeout()).unwrap(), grants);
}

#[test]
fn once_a_start_that_cannot_work_says_why_and_disturbs_nothing() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::new(guest, Way::Served);
    let other = rig.directory.path().join("other");
    let socket = rig.socket.to_str().unwrap();
    let start = |state, socket| {
        let mut command = Command::new(CGPIND);
        command.arg("--state").arg(state).arg("--socket").arg(socket);
        command
    };
    for (mut command, words) in
        [(start(&other, &rig.socket), "already listens"), (start(&rig.state, &other), socket)]
    {
        let (status, said) = failed_start(&mut command);
        assert!(status == Some(1) && said.contains(words), "{said}");
    }
    let copy = "/run/cgpind-for-a-user";
    fs::copy(CGPIND, copy).unwrap();
    let (status, said) =
        failed_start(Command::new(copy).args(start(&other, &other).get_args()).uid(ALICE).gid(GROUP));
    fs::remove_file(copy).unwrap();
    assert!(status == Some(1) && said.contains("root"), "{said}");
    assert!(!other.exists());
    rig.check();
}

#[test]
fn once_the_command_lines_rule_embeds_only_while_no_daemon_owns_the_state() {
    let Some(guest) = guest::enter() else { return };
    let mut rig = Rig::new(guest, Way::Served);
    let locations = Locations { state: Some(rig.state.clone()), ..Locations::default() };
    let choose = || Client::new(locations.clone()).opened(long_timeout()).unwrap();
    assert_eq!(choose().socket(), Some(rig.socket.clone()));
    rig.daemon().signal(Signal::SIGSTOP);
    wait_until("the daemon stands still", || view::status(rig.daemon().pid(), "State").starts_with('T'));
    assert_refused(
        choose().list(CallOptions::within(Duration::from_millis(50))),
        ErrorKind::TimedOut,
        &["cgpind"],
    );
    rig.stop();
    assert_eq!(choose().socket(), None);
}

#[test]
fn once_queries_and_health_answer_during_a_slow_write() {
    let Some(guest) = guest::enter() else { return };
    let mut rig = Rig::new(guest, Way::Served);
    let before = rig.admit("a", json!({"exclusiveCpus": 2}));
    let stall = rig.stall_file();
    rig.start_daemon(rig.cgpind().env("CGPIN_FAULT", "stall:3").env("CGPIN_FAULT_FILE", &stall));
    let client = rig.open_client().unwrap();
    let request = json!({"name": "a", "members": [{"resources": {"exclusiveCpus": 4, "cpuWeight": 50}}]});
    thread::scope(|scope| {
        let resize = scope.spawn(|| client.call_json("Resize", &request.to_string(), long_timeout()));
        wait_until("the write stalls", || stall.exists());
        let answers =
            (rig.list(), rig.machine().free_cpus.len(), rig.health().problems, resize.is_finished());
        fs::remove_file(&stall).unwrap();
        assert_eq!(answers, (vec![before], 13, Vec::new(), false));
        resize.join().unwrap().unwrap();
    });
    assert_eq!(rig.get("a").exclusive_cpus.len(), 4);
}

#[test]
fn once_a_deferred_change_waits_for_room_until_its_deadline() {
    let Some(guest) = guest::enter() else { return };
    both_ways(guest, |rig| {
        rig.admit("holder", json!({"exclusiveCpus": 10}));
        let request =
            |wait| json!({"workload": workload("next", json!({"exclusiveCpus": 10})), "waitMs": wait});
        assert_refused(rig.change("Admit", request(30)), ErrorKind::Deferred, &["no room came within 30ms"]);
        let never = json!({"workload": workload("next", json!({"exclusiveCpus": 99})), "waitMs": 600_000});
        assert_refused(rig.change("Admit", never), ErrorKind::Infeasible, &[]);

        let client = rig.open_client().unwrap();
        let long = request(600_000).to_string();
        let given_up = client.call_json("Admit", &long, CallOptions::within(Duration::from_millis(200)));
        assert_refused(given_up, ErrorKind::TimedOut, &[]);
        thread::scope(|scope| {
            let waiting = scope.spawn(|| client.call_json("Admit", &long, long_timeout()));
            // Either order must work. The pause only makes the one of interest likely.
            thread::sleep(Duration::from_millis(200));
            rig.release("holder");
            waiting.join().unwrap().unwrap();
        });
        assert_eq!(rig.names(), ["next"]);
        rig.check();
    });
}

#[test]
fn slow_a_waiting_admission_fails_when_its_process_has_ended() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::with_config(guest, Way::Served, "daemon.log-level = 'debug'");
    rig.admit("holder", json!({"exclusiveCpus": 10}));
    let (client, task) = (rig.open_client().unwrap(), Process::sleeper());
    let member = json!({"resources": {"exclusiveCpus": 10}, "pid": task.pid()});
    let request = json!({"workload": {"name": "next", "members": [member]}, "waitMs": 600_000}).to_string();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| client.call_json("Admit", &request, long_timeout()));
        rig.logged(&["event=waiting", "name=next"]);
        drop(task);
        assert_refused(waiting.join().unwrap(), ErrorKind::InvalidInput, &["has ended"]);
    });
}

#[test]
fn once_it_waits_for_the_lock_file_and_leaves_when_another_wants_it() {
    let Some(guest) = guest::enter() else { return };
    let rig = Rig::stopped(guest, Way::Served);
    let path = rig.directory.path().join("lock");
    let lock = File::create(&path).unwrap();
    lock.lock().unwrap();
    let mut command = Command::new(CGPIND);
    command.args(rig.cgpind().get_args()).arg("--log-file").arg(&rig.log);
    let mut daemon = Process::spawn(command.arg("--lock-file").arg(&path).arg("--exit-on-lock-contention"));
    rig.logged(&["event=waiting-for-lock"]);
    assert!(!rig.state.exists());
    lock.unlock().unwrap();
    rig.logged(&["event=started"]);
    assert!(lock.try_lock().is_err());

    File::open(&path).unwrap().lock().unwrap();
    assert!(!rig.socket.exists());
    assert!(daemon.wait().success());
    rig.logged(&["event=stopping reason=lock-contention"]);
    let (status, said) = failed_start(rig.cgpind().arg("--exit-on-lock-contention"));
    assert!(status == Some(2) && said.contains("--lock-file"), "{said}");
}

#[test]
fn once_the_service_manager_passes_the_socket_and_hears_of_each_phase() {
    let Some(guest) = guest::enter() else { return };
    let mut rig = Rig::stopped(guest, Way::Served);
    let path = rig.directory.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(TIMEOUT)).unwrap();
    // The shell puts the listener on descriptor 3 and names its own PID, as systemd does.
    fs::create_dir(rig.socket.parent().unwrap()).unwrap();
    let listener = std::os::unix::net::UnixListener::bind(&rig.socket).unwrap();
    let script =
        r#"LISTEN_PID=$$ LISTEN_FDS=1 WATCHDOG_PID=$$ WATCHDOG_USEC=900000 exec "$@" 3<&2 2>>"$LOG""#;
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script, "sh", CGPIND, "--state"]).arg(&rig.state).arg("--config").arg(&rig.config);
    command.env("NOTIFY_SOCKET", &path).env("LOG", &rig.log).stderr(std::os::fd::OwnedFd::from(listener));
    rig.start_daemon(&mut command);

    let hears = |expected: &str| loop {
        let mut message = [0; 256];
        let length = manager.recv(&mut message).unwrap();
        let message = String::from_utf8_lossy(&message[..length]).into_owned();
        if message.starts_with(expected) {
            break;
        }
        assert_eq!(message, "WATCHDOG=1\n");
    };
    ["READY=1", "WATCHDOG=1", "WATCHDOG=1"].into_iter().for_each(hears);
    write(&rig.config, "broken");
    rig.daemon().signal(Signal::SIGHUP);
    ["RELOADING=1\nMONOTONIC_USEC=", "READY=1"].into_iter().for_each(hears);
    rig.daemon().signal(Signal::SIGTERM);
    hears("STOPPING=1");
    assert!(rig.daemon().wait().success() && rig.socket.exists());
}

#[test]
fn on_v2_nothing_wakes_it_at_rest() {
    let Some(guest) = guest::enter() else { return };
    let mut rig = Rig::new(guest, Way::Served);
    let members = [json!({"resources": {"exclusiveCpus": 2}})];
    rig.try_admit(json!({"name": "a", "autoRelease": true, "members": members})).unwrap();
    let _task = rig.sleeper_in("a");
    let threads = fs::read_dir(format!("/proc/{}/task", rig.daemon().pid())).unwrap();
    let files: Vec<_> = threads.map(|thread| thread.unwrap().path().join("status")).collect();
    let switches = || {
        let text: String = files.iter().map(read).collect::<Vec<_>>().join("\n");
        text.lines().filter(|line| line.contains("ctxt_switches")).collect::<String>()
    };
    wait_until("the daemon sleeps through two seconds", || {
        let before = switches();
        thread::sleep(Duration::from_secs(2));
        switches() == before
    });
}
