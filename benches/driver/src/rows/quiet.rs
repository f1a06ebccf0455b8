//! A fixed loop beside busy threads of the host: plainly, under `taskset` and under `cgpin run`.

use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread;
use std::time::Duration;

use nix::sched::sched_getcpu;
use nix::sys::resource::{UsageWho, getrusage};
use nix::time::{ClockId, clock_gettime};

use crate::cgroups::read;
use crate::{Bench, Context, Result};

/// In place of all arguments: the driver is the loop.
pub const LOOP: &str = "--fixed-loop";
/// The guest has two cores of two threads, numbered side by side.
pub const SHAPE: &str = "1x2x2";
const THREADS_A_CORE: usize = 2;
const NOISY_THREADS: usize = 8;
const ROUNDS: u64 = 60_000_000;
const NO_CORE: usize = usize::MAX;

fn spin(rounds: u64) {
    (0..rounds).for_each(|round| _ = black_box(round));
}

/// Prints its process id, and at the end its involuntary switches during the loop. It then waits for the end of its
/// input, because its exit gives the core back to the noisy threads, which must no longer be counted by then.
pub fn fixed_loop() -> Result {
    let switches = || getrusage(UsageWho::RUSAGE_SELF).map(|usage| usage.involuntary_context_switches());
    println!("{}", std::process::id());
    let before = switches()?;
    spin(ROUNDS);
    println!("{}", switches()? - before);
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}

#[derive(Default)]
struct Noise {
    /// The core that the loop was last seen on.
    core: AtomicUsize,
    /// The CPU time of the noisy threads on that core.
    nanoseconds: AtomicU64,
    is_over: AtomicBool,
}

impl Noise {
    fn make(&self) {
        let time = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default();
        let is_on_core = || sched_getcpu().is_ok_and(|cpu| cpu / THREADS_A_CORE == self.core.load(Relaxed));
        while !self.is_over.load(Relaxed) {
            let start = time();
            spin(10_000);
            if is_on_core() {
                self.nanoseconds.fetch_add((time() - start).as_nanos() as u64, Relaxed);
            }
        }
    }

    /// The noisy threads' time on the loop's core, and the loop's involuntary switches.
    fn measure(&self, prefix: &[&str]) -> Result<(Duration, u64)> {
        let mut command = Command::new(prefix[0]);
        command.args(&prefix[1..]).arg(std::env::current_exe()?).arg(LOOP);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().context(prefix[0])?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
        let mut number =
            || -> Result<u64> { Ok(lines.next().ok_or("the loop printed too little")??.parse()?) };
        let stat = format!("/proc/{}/stat", number()?);
        // The state, and the CPU that it ran on last.
        let cpu_while_looping = || {
            let text = read(&stat).ok()?;
            let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
            fields.get(36)?.parse::<usize>().ok().filter(|_| fields[0] != "Z")
        };
        let is_done = AtomicBool::new(false);
        let switches = thread::scope(|scope| {
            scope.spawn(|| {
                while let Some(cpu) = cpu_while_looping().filter(|_| !is_done.load(Relaxed)) {
                    self.core.store(cpu / THREADS_A_CORE, Relaxed);
                    thread::sleep(Duration::from_millis(20));
                }
                self.core.store(NO_CORE, Relaxed);
            });
            let switches = number();
            is_done.store(true, Relaxed);
            switches
        });
        drop(child.stdin.take());
        if !child.wait()?.success() {
            return Err(format!("{} failed", prefix[0]).into());
        }
        Ok((Duration::from_nanos(self.nanoseconds.swap(0, Relaxed)), switches?))
    }
}

pub fn beside_noise(bench: &Bench) -> Result {
    let cgpin = bench.built.join("cgpin").display().to_string();
    let contestants: [(_, &[&str]); 3] = [
        ("plainly", &["env"]),
        ("taskset", &["taskset", "-c", "2"]),
        ("cgpin run", &[&cgpin, "run", "--exclusive-cpus", "1", "--isolate", "--idle-siblings", "--"]),
    ];
    let noise = Noise { core: NO_CORE.into(), ..Noise::default() };
    let results = thread::scope(|scope| {
        (0..NOISY_THREADS).for_each(|_| drop(scope.spawn(|| noise.make())));
        let results: Result<Vec<_>> = contestants.iter().map(|(_, prefix)| noise.measure(prefix)).collect();
        noise.is_over.store(true, Relaxed);
        results
    })?;
    bench.report.title("time of movable tasks on the core of a fixed loop");
    for (index, ((name, _), (time, _))) in contestants.iter().zip(&results).enumerate() {
        bench.report.figure(
            name,
            &format!("{} ms", time.as_millis()),
            (index == 2).then_some(("none", time.is_zero())),
        );
    }
    bench.report.title("involuntary switches of that loop");
    for (index, ((name, _), (_, switches))) in contestants.iter().zip(&results).enumerate() {
        let target = (index == 2).then_some(("1/100 of taskset's", switches * 100 <= results[1].1));
        bench.report.figure(name, &switches.to_string(), target);
    }
    Ok(())
}
