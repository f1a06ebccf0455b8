//! `Set` through the C ABI: beside the floor, and beside other libraries.

use std::process::Command;

use super::floor::{BATCH, floor_for};
use crate::contestant::Contestant;
use crate::report::Target;
use crate::rig::{Mode, Rig};
use crate::setting::INITIAL;
use crate::trace::count_system_calls;
use crate::{Bench, Result};

/// A virtual machine's speed changes about as often as a batch of 256 cgroups ends. In a few rounds, one
/// contestant may get all the quick spells.
const ROUNDS: usize = 60;

/// Makes c0, c1 and so on with the initial setting.
pub fn make_cgroups(rig: &Rig, count: usize) -> Result<Vec<String>> {
    let hierarchies = &rig.bench.hierarchies;
    let make = |index| {
        let cgroup = format!("{}/c{index}", rig.ours());
        hierarchies.make(&cgroup)?;
        for (file, text) in INITIAL.files(hierarchies.is_v2) {
            crate::cgroups::write(hierarchies.file(&cgroup, file), &text)?;
        }
        Ok(cgroup)
    };
    (0..count).map(make).collect()
}

pub fn beside_libraries(bench: &Bench, count: usize) -> Result {
    let mut rig = Rig::new(bench)?;
    let ours = make_cgroups(&rig, count)?;
    rig.enter(Mode::Embedded)?;
    let theirs: Vec<_> = ours.iter().map(|cgroup| cgroup.replacen(&rig.ours(), &rig.theirs(), 1)).collect();
    let (mut handle, mut by_path) = (
        rig.library("cgpin on a handle", "set-handle", count)?,
        rig.library("cgpin by path", "set-path", count)?,
    );
    for cgpin in [&mut handle, &mut by_path] {
        cgpin.prove_resizes(&bench.hierarchies, &ours)?;
    }
    let cycle = 2 * count;
    let (floor, writes) = floor_for(&rig, &mut handle, cycle, Mode::Embedded)?;
    if writes != 3 * cycle {
        return Err(format!("cgpin made {writes} writes in {cycle} calls, and each needs 3").into());
    }
    theirs.iter().try_for_each(|cgroup| bench.hierarchies.make_for_device_rules(cgroup))?;
    let mut others: Vec<_> = [floor].into_iter().chain(libraries(&rig, count)?).collect();
    others.iter_mut().try_for_each(|other| other.prove_resizes(&bench.hierarchies, &theirs))?;

    // Whole cycles leave every cgroup as it was, so that contestants can share theirs.
    let batch = BATCH.next_multiple_of(cycle);
    let mut all: Vec<_> =
        [handle, by_path].into_iter().chain(others).map(|each| each.in_batches_of(batch)).collect();
    let calls = all.iter_mut().map(|each| Ok((each.name.clone(), count_system_calls(each, batch)?)));
    let calls = calls.collect::<Result<Vec<_>>>()?;
    let what = if count == 1 { "one cgroup".to_owned() } else { format!("{count} cgroups in turn") };
    let mut targets = [Target::Faster; 6];
    targets[..2].fill(Target::Unjudged);
    bench.report.compare(&format!("Set of {what}, 3 writes"), &bench.race_at_least(ROUNDS, all)?, &targets);

    bench.report.title("system calls of one operation");
    for (index, (name, each)) in calls.iter().enumerate() {
        let target = (index > 2).then_some(("more than the handle", *each > calls[0].1));
        bench.report.figure(name, &format!("{each:.1}"), target);
    }
    Ok(())
}

pub fn batch(bench: &Bench, count: usize) -> Result {
    let rig = Rig::new(bench)?;
    make_cgroups(&rig, count)?;
    let all =
        [rig.library("one SetMany", "set-many", count)?, rig.library("a Set for each", "set-each", count)?];
    let times = bench.race(all.map(|each| each.in_batches_of(2)).into())?;
    bench.report.compare(&format!("served Set of {count} cgroups, 3 writes each"), &times, &[Target::Faster]);
    Ok(())
}

fn libraries(rig: &Rig, count: usize) -> Result<Vec<Contestant<'static>>> {
    let peers: [(_, _, &[&str]); 4] = [
        ("libcgroup", "libcgroup", &[]),
        ("cgroups-rs", "release/cgpin-bench-peers", &["cgroups-rs"]),
        ("youki's libcgroups", "release/cgpin-bench-peers", &["youki"]),
        ("opencontainers/cgroups", "opencontainers", &[]),
    ];
    let start = |(name, program, library): (_, _, &[&str])| {
        let mut command = Command::new(rig.bench.tool(program));
        command.args(library).args([rig.bench.hierarchies.version(), &rig.theirs(), &count.to_string()]);
        Contestant::start(name, &mut command)
    };
    peers.into_iter().map(start).collect()
}
