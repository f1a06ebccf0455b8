//! Resize, and admit with release, through the C ABI, beside the floor.

use std::collections::HashSet;
use std::fmt::Write;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::cgroups::write;
use crate::contestant::{Contestant, Times, run};
use crate::report::Target;
use crate::rig::{Mode, Rig, Whose};
use crate::trace::{Action, Step, count_locks_seeks_and_stats, count_writes, trace};
use crate::{Bench, Result};

pub const BATCH: usize = 128;

const CLIENTS: usize = 64;
/// Beyond this many steps in a cycle, the floor does not hold each cgroup open.
const MANY_STEPS: usize = 8192;

/// Of the p99's ratio, for one client of the daemon.
const TAIL_ALARM: f64 = 3.8;

pub fn resize(bench: &Bench, mode: Mode, whose: Whose, count: usize, alarm: f64) -> Result {
    let mut rig = Rig::new(bench)?;
    let ours = rig.admit_resizable(whose, count)?;
    rig.enter(mode)?;
    let theirs: Vec<_> = ours.iter().map(|cgroup| cgroup.replacen(&rig.ours(), &rig.theirs(), 1)).collect();
    let mut cgpin = rig.library("cgpin", "resize", count)?;
    cgpin.prove_resizes(&bench.hierarchies, &ours)?;

    let cycle = 2 * count;
    let (mut floor, writes) = floor_for(&rig, &mut cgpin, cycle, mode)?;
    // A workload of cgpin's own has a cgroup above its member's, which gets the quota and the weight too.
    let needed = if whose == Whose::Adopted { 3 } else { 5 };
    if writes != needed * cycle {
        return Err(format!("cgpin made {writes} writes in {cycle} resizes, and each needs {needed}").into());
    }
    floor.prove_resizes(&bench.hierarchies, &theirs)?;
    let is_counted = mode == Mode::Embedded && whose == Whose::Adopted && count == 1;
    let other_calls = is_counted.then(|| count_locks_seeks_and_stats(&mut cgpin, cycle)).transpose()?;

    let all = [cgpin, floor].map(|each| each.in_batches_of(BATCH)).into();
    let kind = if whose == Whose::Adopted { "adopted cgroup" } else { "workload" };
    let what = if count == 1 { format!("one {kind}") } else { format!("{count} {kind}s in turn") };
    let title = format!("{} resize of {what}, {needed} writes", mode.name());
    let times = bench.race(all)?;
    let goal = if mode == Mode::Embedded { 1.2 } else { 1.3 };
    bench.report.compare(&title, &times, &[Target::Goal(goal, alarm)]);
    if mode == Mode::Served {
        judge_tail(bench, &times, TAIL_ALARM);
    }
    if let Some(calls) = other_calls {
        bench.report.judged("fcntl, lseek and stat calls", calls, Target::Goal(5.0, 12.0));
    }
    Ok(())
}

fn judge_tail(bench: &Bench, times: &[Times], alarm: f64) {
    if let [cgpin, floor] = times {
        bench.report.judged("the p99", cgpin.percentile(99) / floor.percentile(99), Target::Goal(2.0, alarm));
    }
}

/// Each client has a connection and four cgroups, and calls again as soon as it has its reply.
pub fn busy(bench: &Bench, alarm: f64) -> Result {
    const COUNT: usize = 4 * CLIENTS;
    let mut rig = Rig::new(bench)?;
    let ours = rig.admit_resizable(Whose::Adopted, COUNT)?;
    let (_, writes) = floor_for(&rig, &mut rig.library("cgpin", "resize", COUNT)?, 2 * COUNT, Mode::Served)?;
    let (mut library, mut floor) = (rig.library_command("resize", COUNT), Command::new(bench.tool("floor")));
    floor.arg(rig.file("script")).args([&(writes / (2 * COUNT)).to_string(), "served"]);
    let start =
        |name, command: &mut Command| Contestant::start(name, command.env("CLIENTS", CLIENTS.to_string()));
    let mut all = [start("cgpin", &mut library)?, start("floor and a round trip", &mut floor)?];
    all[0].prove_resizes(&bench.hierarchies, &ours)?;
    all[0].pids.extend(rig.daemon_pid());

    let ((stop, stopped), mut metrics) = (mpsc::channel::<()>(), rig.command("cgpin"));
    metrics.arg("metrics");
    let scraper = thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
            run(&mut metrics).map_err(|error| error.to_string())?;
        }
        Ok::<(), String>(())
    });
    let times = bench.race(all.map(|each| each.in_batches_of(8 * COUNT)).into())?;
    drop(stop);
    scraper.join().map_err(|_| "the scraper panicked")??;
    let title = format!("served resize by {CLIENTS} clients at once, beside a metrics scrape each second");
    bench.report.compare(&title, &times, &[Target::Unjudged]);
    judge_tail(bench, &times, alarm);
    Ok(())
}

/// An exclusive admission and its release among workloads that follow the shared pool. Gives its writes.
pub fn among(bench: &Bench, whose: Whose, count: usize, alarm: f64) -> Result<usize> {
    let mut rig = Rig::new(bench)?;
    rig.admit_ordinary(whose, count)?;
    rig.enter(Mode::Embedded)?;
    let mut cgpin = rig.library("cgpin", "admit-exclusive", 1)?;
    cgpin.perform(1)?;
    let (floor, writes) = floor_for(&rig, &mut cgpin, 1, Mode::Embedded)?;
    let kind = if whose == Whose::Adopted { "adopted cgroups" } else { "ordinary workloads" };
    let title = format!("embedded exclusive admission and release among {count} {kind}, {writes} writes");
    bench.report.compare(&title, &bench.race(vec![cgpin, floor])?, &[Target::Goal(1.3, alarm)]);
    Ok(writes)
}

pub fn admit(bench: &Bench, operation: &str, what: &str, alarm: f64) -> Result {
    let mut rig = Rig::new(bench)?;
    rig.admit_crowd(0..10)?;
    rig.enter(Mode::Embedded)?;
    let mut cgpin = rig.library("cgpin", operation, 1)?;
    cgpin.perform(1)?;
    let (floor, writes) = floor_for(&rig, &mut cgpin, 1, Mode::Embedded)?;
    let times = bench.race([cgpin, floor].map(|each| each.in_batches_of(BATCH / 4)).into())?;
    let title = format!("embedded admission and release of a workload with {what}, {writes} writes");
    bench.report.compare(&title, &times, &[Target::Goal(1.2, alarm)]);
    Ok(())
}

/// A floor that does to a copy of cgpin's cgroups what cgpin does in a cycle of operations, and the
/// number of writes in that cycle.
pub fn floor_for(
    rig: &Rig,
    cgpin: &mut Contestant,
    cycle: usize,
    mode: Mode,
) -> Result<(Contestant<'static>, usize)> {
    rig.bench.hierarchies.copy(&rig.ours(), &rig.theirs())?;
    let mut steps = trace(cgpin, cycle)?;
    for step in &mut steps {
        if !step.cgroup.contains(&rig.ours()) {
            return Err(format!("cgpin changed {}, which is not the benchmark's", step.cgroup).into());
        }
        step.cgroup = step.cgroup.replacen(&rig.ours(), &rig.theirs(), 1);
    }
    write(rig.file("script"), &script(&steps)?)?;

    let (name, way) = match mode {
        Mode::Embedded => ("floor", "direct"),
        Mode::Served => ("floor and a round trip", "served"),
    };
    let mut command = Command::new(rig.bench.tool("floor"));
    command.arg(rig.file("script")).args([&(steps.len() / cycle).to_string(), way]);
    let mut floor = Contestant::start(name, &mut command)?;
    if trace(&mut floor, cycle)? != steps {
        return Err("the floor's calls are not those of cgpin".into());
    }
    Ok((floor, count_writes(&steps)))
}

/// The steps as `contestants/floor.c` reads them, each relative to the nearest cgroup that lasts.
fn script(steps: &[Step]) -> Result<String> {
    let passing: HashSet<_> =
        steps.iter().filter(|step| step.action == Action::Make).map(|step| step.cgroup.as_str()).collect();
    let mut text = String::new();
    for Step { cgroup, action } in steps {
        let mut held = cgroup.as_str();
        let is_of_crowd =
            |path: &str| path.rsplit('/').next().is_some_and(|name| name.starts_with(['w', 'm', 'c']));
        while passing.contains(held) || (steps.len() > MANY_STEPS && is_of_crowd(held)) {
            held = held.rsplit_once('/').unwrap_or_default().0;
        }
        let below = cgroup[held.len()..].trim_start_matches('/');
        let within = |file: &str| if below.is_empty() { file.to_owned() } else { format!("{below}/{file}") };
        match action {
            Action::Write { file, value, read_back } => {
                let read_back = read_back.as_ref().map(|file| format!("\t{}", within(file)));
                writeln!(text, "write\t{held}\t{}\t{value}{}", within(file), read_back.unwrap_or_default())
            }
            Action::Attribute { name, value } => {
                writeln!(text, "attribute\t{held}\t{}\t{value}\t{name}", within("."))
            }
            Action::Make => writeln!(text, "mkdir\t{held}\t{below}"),
            Action::Remove => writeln!(text, "rmdir\t{held}\t{below}"),
        }?;
    }
    Ok(text)
}
