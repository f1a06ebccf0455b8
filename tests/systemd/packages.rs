//! The life of the packages that `make packages-for-tests` builds, from installation to removal.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::host::{self, LIMITS, SOCKET, STATE_DIR, assert_pinned, attempt, main_pid, run, show};
use crate::support::guest::{Guest, PCI_DEVICE};
use crate::support::process::Process;
use crate::support::rig::CGPIN;
use crate::support::{read, skip, view, wait_until, write};

const CONFIG: &str = "/etc/cgpin/cgpin.toml";
const LATENCY: &str = "/sys/devices/system/cpu/cpu8/power/pm_qos_resume_latency_us";
const EDITED: &str = "cpu.reserved = \"0-1\"";
/// The triggers only index manual pages and libraries, which takes minutes under emulation.
const DPKG: &str = "dpkg --no-triggers";
const PODMAN: &str =
    "podman --root /run/test-podman --storage-driver vfs --events-backend none --cgroup-manager systemd";

/// The packages in a directory, with spaces between them.
fn packages(directory: &str, extension: &str) -> Option<String> {
    let directory = Path::new(CGPIN).ancestors().nth(2)?.join("packaging/test").join(directory);
    let files = fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path());
    let files: Vec<_> =
        files.map(|path| path.display().to_string()).filter(|path| path.ends_with(extension)).collect();
    if files.is_empty() {
        skip("needs the packages: run make packages-for-tests");
    }
    Some(files.join(" ")).filter(|files| !files.is_empty())
}

#[track_caller]
fn installed(arguments: &str) -> Value {
    serde_json::from_str(&run(&format!("/usr/bin/cgpin --json {arguments}"))).unwrap()
}

/// Starts a container, and gives its process.
fn start_container(runtime: &str, cpus: &str) -> u32 {
    let root = Path::new("/run/test-rootfs");
    if fs::create_dir(root).is_ok() {
        fs::copy("/bin/busybox", root.join("busybox")).unwrap();
        symlink("busybox", root.join("sleep")).unwrap();
    }
    let settings = [&format!("exclusive-cpuset={cpus}"), "cpus=0.13", "memory=64Mi", "hugepages=2Mi=4Mi"];
    let annotations = settings.map(|setting| format!("--annotation io.cgpin.{setting}")).join(" ");
    // The guest's limits are lower than those that Podman asks for by default.
    run(&format!(
        "{PODMAN} --runtime {runtime} run --detach --network none --ulimit host --security-opt seccomp=unconfined \
         --pidfile /run/test-container.pid {annotations} --rootfs {} /sleep 3600",
        root.display()
    ));
    read("/run/test-container.pid").parse().unwrap()
}

/// What the removal's script says when it cannot give the host its settings back. It stops no unit.
fn retire_while_resizes_fail() -> String {
    let programs = Path::new("/run/test-programs");
    fs::create_dir(programs).unwrap();
    symlink("/bin/true", programs.join("systemctl")).unwrap();
    let cgpin = programs.join("cgpin");
    write(&cgpin, "#!/bin/sh\nshift 2\n[ $1 != resize ] && exec /usr/bin/cgpin \"$@\"\n");
    fs::set_permissions(cgpin, fs::Permissions::from_mode(0o755)).unwrap();
    let notice = run(&format!("env PATH={}:/usr/bin:/bin /usr/libexec/cgpin/retire", programs.display()));
    fs::remove_dir_all(programs).unwrap();
    notice
}

#[track_caller]
fn assert_nothing_is_left(files: &str) {
    let is_ours = |path: &&str| path.contains("cgpin");
    let left: Vec<_> = files
        .lines()
        .filter(is_ours)
        .map(PathBuf::from)
        .filter(|path| path.symlink_metadata().is_ok())
        .collect();
    assert_eq!(left, [] as [PathBuf; 0]);
    let places = "/etc/systemd /run /sys/fs/cgroup /var/lib/systemd";
    assert_eq!(run(&format!("find {places} -ignore_readdir_race -name *cgpin*")), "");
    assert!(!Path::new("/var/lib/cgpin").exists());
    assert_eq!(run("systemctl list-units --no-legend cgpin*"), "");
}

/// The unit's capabilities, mounts and filters must allow all that the daemon writes.
fn use_each_feature_under_the_unit(guest: Guest) {
    let findings = installed("doctor")["findings"].as_array().unwrap().clone();
    let lacks: Vec<_> = findings.iter().filter(|finding| finding["check"] == "capabilities").collect();
    assert!(lacks.len() == 1 && lacks[0]["message"].as_str().unwrap().contains("CAP_SYS_ADMIN"), "{lacks:?}");

    host::define_service("test-db-packaged.service", "User=nobody");
    let pid = host::start("test-db-packaged.service");
    installed("set --unit test-db-packaged.service --pids-limit 50 --io-weight 200");
    installed("set /made/here --create --cpus 0.5");
    assert_eq!(read(guest.file("/system.slice/test-db-packaged.service", "pids.max")), "50");
    assert_eq!(read(guest.file("/made/here", "cpu.max")), "50000 100000");
    guest.remove_cgroup("/made");
    write(
        "/run/test-db-packaged.yaml",
        "{name: db, members: [{unit: test-db-packaged.service, resources: {exclusiveCpuset: '4'}}]}",
    );
    installed("apply -f /run/test-db-packaged.yaml");
    assert_eq!(view::cpus(pid), "4");
    installed("release db");
    run("systemctl stop test-db-packaged.service");
    installed("hugepages --node 0 --size 2Mi --pages 1");
    assert_eq!(read("/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages"), "1");
    installed("hugepages --node 0 --size 2Mi --pages 0");

    run("modprobe virtio_net");
    let cpus_of = |flags: &str| {
        let status = run(&format!("/usr/bin/cgpin run --user nobody {flags} -- cat /proc/self/status"));
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:\t")).unwrap().to_owned()
    };
    assert_eq!(cpus_of(&format!("--exclusive-cpus 2 --idle-siblings --isolate --near {PCI_DEVICE}")), "8,10");
    let task = Process::spawn(Command::new("sleep").arg("600").uid(65534));
    let tuned = "--also-shared --thread-per-cpu sleep --steer-irqs --memory-high 64Mi";
    let grant = installed(&format!(
        "admit job --exclusive-cpuset 9 {tuned} --near {PCI_DEVICE} --pid {}",
        task.pid()
    ));
    wait_until("the thread is pinned", || view::cpus(task.pid()) == "9");
    let mut interrupts = fs::read_dir(format!("/sys/bus/pci/devices/{PCI_DEVICE}/msi_irqs")).unwrap();
    let interrupt = interrupts.next().unwrap().unwrap().file_name().into_string().unwrap();
    assert_eq!(read(format!("/proc/irq/{interrupt}/smp_affinity_list")), "9", "{grant}");
    assert_eq!(installed("stats job")["limits"]["memoryHigh"], 64 << 20);
    assert_eq!(installed("release job --kill")["released"], true);
}

#[test]
fn the_deb_from_installation_to_purge() {
    let Some(host) = host::enter() else { return };
    let Some((first, next)) = packages("", ".deb").zip(packages("next", ".deb")) else { return };
    let guest = host.guest;
    run(&format!("{DPKG} --install {first}"));
    let files = run("dpkg --listfiles cgpin cgpin-kube libcgpin1 libcgpin-dev");
    for file in [
        "man1/cgpin-admit.1.gz",
        "man8/cgpind.8.gz",
        "sbin/cgpin-kube",
        "completions/cgpin",
        "_cgpin",
        "cgpin.fish",
        "gnu/libcgpin.so.1",
    ] {
        assert!(files.lines().any(|line| line.ends_with(file)), "{file}");
    }
    assert_eq!(
        show("cgpind.service", "ActiveState,UnitFileState"),
        "ActiveState=active UnitFileState=enabled"
    );
    assert_eq!(
        show("cgpin-kube.service", "ActiveState,UnitFileState"),
        "ActiveState=inactive UnitFileState=disabled"
    );
    assert!(show("multi-user.target", "Wants").contains("cgpin-apply.service"));
    assert_eq!(run(&format!("stat --format %U:%G:%a {SOCKET}")), "root:cgpin:660");
    assert_eq!(fs::metadata(STATE_DIR).unwrap().mode() & 0o777, 0o711);
    let confinement = &installed("health")["confinement"];
    assert!(confinement["seccomp"] == true && confinement["landlock"] != "off", "{confinement}");
    let rating = run("systemd-analyze security --no-pager --threshold 25 cgpind.service");
    eprintln!("{}", rating.lines().last().unwrap());
    assert_eq!(installed("doctor")["ready"], true);

    write(CONFIG, "cpu.reserved = 7.5");
    assert!(!attempt("systemctl reload cgpind.service").status.success());
    write(CONFIG, EDITED);
    run("systemctl reload cgpind.service");
    assert_eq!(attempt("/usr/bin/cgpin admit x --exclusive-cpuset 1").status.code(), Some(4));

    if guest.is_v2() {
        use_each_feature_under_the_unit(guest);
    }

    let mut sleeper = Process::sleeper();
    installed(&format!("admit own --exclusive-cpuset 8-9 {LIMITS} --pid {}", sleeper.pid()));
    // runc's container is a scope's own cgroup, and crun's lies below the scope on v2.
    let runtimes =
        if guest.is_v2() { &[("runc", "10-11"), ("crun", "12-13")][..] } else { &[("runc", "10-11")] };
    let mut pinned = vec![(sleeper.pid(), "8-9", 12_345)];
    pinned.extend(runtimes.iter().map(|(runtime, cpus)| (start_container(runtime, cpus), *cpus, 13_000)));
    let check = |when: &str| {
        pinned.iter().for_each(|(pid, cpus, quota)| assert_pinned(guest, *pid, cpus, *quota, when))
    };
    let grants = installed("list");
    let check_served = |when: &str| {
        check(when);
        let health = installed("health");
        assert!(health["healthy"] == true && health["served"] == true, "{when}: {health}");
        assert_eq!(installed("list"), grants, "{when}");
    };
    check_served("at first");

    // Without the daemon, no repair can hide a loss.
    run("systemctl stop cgpind.service");
    check("after a stop");
    for verb in ["daemon-reload", "daemon-reexec"] {
        host::reload(verb);
        check(verb);
    }
    check_served("after a start through the socket");
    let program = next.split(' ').find(|file| file.contains("/cgpin_")).unwrap();
    let upgrade = format!("{DPKG} --install {program}");
    for line in ["systemctl restart cgpind.service", "systemctl kill --signal KILL cgpind.service", &upgrade]
    {
        let before = main_pid("cgpind.service");
        run(line);
        wait_until("another daemon runs", || ![0, before].contains(&main_pid("cgpind.service")));
        check_served(line);
    }
    assert_eq!(read(CONFIG), EDITED);

    for (pid, ..) in pinned.split_off(1) {
        run(&format!("busybox kill -KILL {pid}"));
    }
    wait_until("the containers' grants end", || installed("list").as_array().unwrap().len() == 1);
    // Their clean-up runs the hook, which must not meet the removal.
    wait_until("Podman has cleaned up", || run("systemctl list-units --no-legend libpod*").is_empty());

    let host_masks = || (view::cpus(1), read("/proc/irq/default_smp_affinity"), read(LATENCY));
    let unconfined = host_masks();
    installed("resize own --max-wake-latency 0");
    assert_eq!(read(LATENCY), "n/a");
    if guest.is_v2() {
        installed("resize own --isolate");
        assert_eq!(view::cpus(1), "0-7,10-15");
    }
    let notice = retire_while_resizes_fail();
    assert!(notice.contains("Some may still be isolated") && notice.contains("\n  own\n"), "{notice}");
    let notice = run(&format!("{DPKG} --remove cgpin"));
    assert_eq!(host_masks(), unconfined);
    assert!(notice.contains("None is isolated"), "{notice}");
    assert!(notice.contains("keep running") && notice.contains("\n  own\n"), "{notice}");
    assert!(sleeper.is_running());
    assert_pinned(guest, sleeper.pid(), "8-9", 12_345, "after the removal");

    run(&upgrade);
    assert_eq!(installed("release own --kill")["released"], true);
    run(&format!("{DPKG} --purge cgpin cgpin-kube libcgpin1 libcgpin-dev"));
    assert_nothing_is_left(&files);
    assert!(!read("/etc/group").contains("cgpin"));
}

#[test]
fn on_v2_the_rpm_follows_presets_and_keeps_workloads_and_configuration() {
    let Some(_host) = host::enter() else { return };
    let Some(packages) = packages("", ".rpm") else { return };
    // The guest's libraries are not in rpm's database.
    let rpm = |arguments: &str| run(&format!("rpm --dbpath /run/test-rpm {arguments}"));
    fs::create_dir_all("/run/systemd/system-preset").unwrap();
    write("/run/systemd/system-preset/10-test.preset", "disable cgpind.service\nenable cgpind.socket");
    rpm(&format!("--install --nodeps {packages}"));
    let (all, state) = ("cgpin cgpin-kube cgpin-libs cgpin-devel", "ActiveState,UnitFileState");
    rpm(&format!("--verify --nodeps {all}"));
    let files = rpm(&format!("--query --list {all}"));
    assert!(
        files.contains("/usr/lib64/libcgpin.so.1\n") && files.contains("/hooks.d/cgpin.json\n"),
        "{files}"
    );
    assert_eq!(show("cgpind.service", state), "ActiveState=inactive UnitFileState=disabled");
    assert_eq!(show("cgpind.socket", state), "ActiveState=inactive UnitFileState=enabled");

    write(CONFIG, EDITED);
    run("systemctl start cgpind.socket");
    let sleeper = Process::sleeper();
    installed(&format!("admit own --exclusive-cpuset 8-9 --pid {}", sleeper.pid()));
    let before = main_pid("cgpind.service");
    let main = concat!("/cgpin-", env!("CARGO_PKG_VERSION"), "-");
    rpm(&format!("--reinstall --nodeps {}", packages.split(' ').find(|file| file.contains(main)).unwrap()));
    assert!(![0, before].contains(&main_pid("cgpind.service")));
    assert_eq!((view::cpus(sleeper.pid()), read(CONFIG)), ("8-9".into(), EDITED.into()));

    installed("release own --kill");
    rpm(&format!("--erase --nodeps {all}"));
    assert_eq!(read(format!("{CONFIG}.rpmsave")), EDITED);
    fs::remove_dir_all("/etc/cgpin").unwrap();
    assert_nothing_is_left(&files);
    fs::remove_dir_all("/run/systemd/system-preset").unwrap();
}
