//! Files of sysfs, procfs and cgroupfs, in a scratch directory. The first byte chooses a reader. Each part
//! between `|` signs changes a file: its number, an offset, how many bytes go, and the bytes that come.
#![no_main]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use cgpin::internals::cgroup::{self, Hierarchies, Knob, Mounts, Version, tasks, tree, usage};
use cgpin::internals::cli::draw;
use cgpin::internals::daemon::{Sources, group_id, numbers};
use cgpin::internals::host::Host;
use cgpin::internals::model::*;
use cgpin_fuzz::engine::PureEngine;
use cgpin_fuzz::{accepted, check_json_round_trip, check_message, scratch};

/// Sections of `PATH CONTENT` lines, one for each reader.
const FILES: &str = include_str!("kernel_files.txt");

type Reader = fn(&Path) -> Option<()>;

const READERS: [Reader; 5] = [topology, devices, masks, cgroups, tables];

static SECTIONS: LazyLock<Vec<Vec<(&str, String)>>> = LazyLock::new(|| {
    let file = |line: &'static str| {
        let (path, content) = line.split_once(' ').unwrap_or((line, ""));
        let content = content.replace("\\n", "\n") + "\n";
        fs::create_dir_all(scratch().join(path).parent().unwrap()).unwrap();
        fs::write(scratch().join(path), &content).unwrap();
        (path, content)
    };
    FILES.split("\n\n").map(|section| section.lines().map(file).collect()).collect()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((kind, edits)) = input.split_first() else { return };
    let kind = usize::from(*kind) % READERS.len();
    // The first use writes the files, which an input without edits needs too.
    let section = &SECTIONS[kind];
    let mut changed = Vec::new();
    for edit in edits.split(|byte| *byte == b'|').take(8) {
        let [file, offset, gone, come @ ..] = edit else { continue };
        let (path, content) = &section[usize::from(*file) % section.len()];
        let (start, rest) = content.as_bytes().split_at(usize::from(*offset) % content.len());
        let path = scratch().join(path);
        match (gone, come) {
            (255, []) => drop(fs::remove_file(&path)),
            _ => fs::write(&path, [start, come, rest.get(usize::from(*gone)..).unwrap_or_default()].concat())
                .unwrap(),
        }
        changed.push((path, content));
    }
    let outcome = READERS[kind](scratch());
    assert!(outcome.is_some() || !changed.is_empty(), "the unchanged files are refused");
    changed.into_iter().for_each(|(path, content)| fs::write(path, content).unwrap());
});

fn topology(root: &Path) -> Option<()> {
    let host = Host::new(root);
    accepted(host.boot_id());
    let presence = accepted(host.presence().and_then(|presence| presence.read()));
    let machine = accepted(host.discover())?;
    assert!(presence.is_none_or(|(online, _)| online == machine.online_cpus()));
    check_json_round_trip(&machine);
    let sample = accepted(host.sample_memory(&machine));
    assert!(sample.iter().flat_map(|sample| sample.pools.values()).all(|pool| pool.free <= pool.total));
    check_message(&draw(&machine, None, false));
    accepted(PureEngine::new(machine, &Config::default(), Version::V2)).map(PureEngine::exercise)
}

fn devices(root: &Path) -> Option<()> {
    const TABLES: &str = r#"devices = [
        { resource = "example.com/vf", parent = "eth0", driver = "vfio-pci" },
        { resource = "example.com/nic", vendor = "8086", class = "02" },
    ]"#;
    static CONFIG: LazyLock<Config> = LazyLock::new(|| Config::parse(TABLES).unwrap());
    let host = Host::new(root);
    let inventory = host.device_pools(&CONFIG.devices);
    inventory.values().flat_map(|pool| &pool.fault).for_each(|fault| check_message(fault));
    assert!(
        inventory.values().map(|pool| pool.devices.len()).sum::<usize>() <= 2,
        "a function is in two pools"
    );
    for name in ["bond0", "0000:81:00.1"] {
        check_json_round_trip(&accepted(host.nodes_near(name))?);
    }
    Some(())
}

fn masks(root: &Path) -> Option<()> {
    let host = Host::new(root);
    if let Some(Some((handlers, _))) = accepted(host.interrupt(9)) {
        check_message(&handlers);
    }
    for (_, cpus) in accepted(host.masks())? {
        check_json_round_trip(&cpus);
    }
    Some(())
}

fn cgroups(root: &Path) -> Option<()> {
    let (cgroup, size) = ("/a".parse().unwrap(), "2Mi".parse().unwrap());
    for version in [Version::V1, Version::V2] {
        let hierarchies = &Hierarchies::imitated(&root.join("cgroup"), version).unwrap();
        for knob in [Knob::Subtree, Knob::Cpus, Knob::Bandwidth, Knob::Memory] {
            check_json_round_trip(&accepted(hierarchies.read_knob(Mounts::UNIFIED, &cgroup, knob))?);
        }
        accepted(cgroup::effective_cpus(hierarchies, &cgroup))?;
        accepted(tree::confinement(hierarchies, &cgroup.child("tree")))?;
        accepted(tasks::occupancy(hierarchies, &cgroup))?;
        accepted(tasks::has_run(hierarchies, &cgroup))?;
        accepted(tasks::processes(hierarchies, Mounts::UNIFIED, &cgroup))?;
        accepted(usage::memory(hierarchies, &cgroup))?;
        accepted(usage::memory_over(hierarchies, &cgroup, 0, 0))?;
        accepted(cgpin::internals::cgroup::stats::read(hierarchies, &cgroup, &[size]))?;
    }
    Some(())
}

fn tables(root: &Path) -> Option<()> {
    static SOURCES: LazyLock<Sources> = LazyLock::new(|| {
        let rights = UserRights { source_cgroups: vec!["/user".parse().unwrap()], ..UserRights::default() };
        Sources::new(1000, &rights, &Ledger::default(), &PureEngine::example(Version::V2).report())
    });
    let bytes = |file: &str| fs::read(root.join(file)).unwrap_or_default();
    let text = |file: &str| String::from_utf8_lossy(&bytes(file)).into_owned();
    let escaped = bytes("mount-point");
    assert!(cgroup::unescape(Path::new(OsStr::from_bytes(&escaped))).as_os_str().len() <= escaped.len());
    group_id(&text("etc/group"), "cgpin")?;
    numbers(&text("proc/7/status"), "Uid:").first()?;

    let table = text("proc/7/cgroup");
    accepted(SOURCES.check(7, &table))?;
    // A process that may be moved is in the listed cgroup, and in none of cgpin's.
    let tops = || {
        table.lines().filter_map(|line| line.splitn(3, ':').nth(2)?.split('/').find(|top| !top.is_empty()))
    };
    assert!(tops().any(|top| top == "user") && tops().all(|top| top != "cgpin"), "{table:?}");
    Some(())
}
