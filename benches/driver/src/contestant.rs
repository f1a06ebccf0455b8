//! Contestants, and races in which they take turns so that noise falls on all alike.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::cgroups::{Hierarchies, read};
use crate::setting::{INITIAL, SETTINGS, Setting};
use crate::{Bench, Context, Result, interrupt};

const FEWEST_ROUNDS: usize = 3;

/// A child that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Process> {
        command.spawn().map(Process).context(command.get_program().display())
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(None))
    }

    pub fn stop(&mut self, signal: Signal) -> Result {
        if self.is_running() {
            kill(Pid::from_raw(self.pid().try_into()?), signal)?;
        }
        self.0.wait()?;
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.stop(Signal::SIGKILL);
    }
}

/// Runs a command to its end, and fails if it does.
pub fn run(command: &mut Command) -> Result {
    let status = command.stdout(Stdio::null()).status().context(command.get_program().display())?;
    if status.success() { Ok(()) } else { Err(format!("{command:?} failed: {status}").into()) }
}

type Operations<'a> = Box<dyn FnMut(usize) -> Result<Vec<u64>> + 'a>;

pub struct Contestant<'a> {
    pub name: String,
    /// The long-lived processes that do its work.
    pub pids: Vec<u32>,
    /// Operations a turn.
    batch: usize,
    operations: Operations<'a>,
}

/// A contestant's nanoseconds for each operation, in rising order.
#[derive(Clone)]
pub struct Times {
    pub name: String,
    pub samples: Vec<u64>,
}

impl Times {
    pub fn percentile(&self, percent: usize) -> f64 {
        self.samples[self.samples.len() * percent / 100] as f64
    }
}

impl<'a> Contestant<'a> {
    /// A process that speaks the protocol of `contestants/contestant.h`.
    pub fn start(name: &str, command: &mut Command) -> Result<Contestant<'a>> {
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let (mut input, output) = process.0.stdin.take().zip(process.0.stdout.take()).ok_or("no pipes")?;
        let mut lines = BufReader::new(output).lines();
        if lines.next().transpose()?.as_deref() != Some("ready") {
            return Err(format!("{name} did not start").into());
        }
        let pids = vec![process.pid()];
        let operations = move |count| {
            let _owned = &process;
            input.write_all(format!("{count}\n").as_bytes())?;
            let line = lines.next().ok_or("it has stopped")??;
            line.split_whitespace().map(|sample| Ok(sample.parse()?)).collect()
        };
        Ok(Contestant { name: name.to_owned(), pids, batch: 1, operations: Box::new(operations) })
    }

    /// A function that performs one operation and gives its time.
    pub fn timed(name: &str, mut operate: impl FnMut() -> Result<Duration> + 'a) -> Contestant<'a> {
        let operations = move |count| (0..count).map(|_| Ok(operate()?.as_nanos().try_into()?)).collect();
        Contestant { name: name.to_owned(), pids: Vec::new(), batch: 1, operations: Box::new(operations) }
    }

    /// A whole process for each resize, from its start to its exit.
    pub fn command(name: &str, resize: impl Fn(&Setting) -> Command) -> Contestant<'a> {
        let (mut commands, mut number) = (SETTINGS.each_ref().map(resize), 0);
        Contestant::timed(name, move || {
            let began = Instant::now();
            run(&mut commands[number % 2])?;
            number += 1;
            Ok(began.elapsed())
        })
    }

    pub fn in_batches_of(self, batch: usize) -> Contestant<'a> {
        Contestant { batch, ..self }
    }

    pub fn perform(&mut self, count: usize) -> Result<Vec<u64>> {
        interrupt::check()?;
        let samples = (self.operations)(count).context(&self.name)?;
        if samples.len() != count {
            return Err(format!("{} gave {} of {count} times", self.name, samples.len()).into());
        }
        Ok(samples)
    }

    /// Makes two passes of resizes, and reads from the kernel that each changed all three files of each cgroup.
    pub fn prove_resizes(&mut self, hierarchies: &Hierarchies, cgroups: &[String]) -> Result {
        let files = |cgroup: &String| -> Result<Vec<_>> {
            INITIAL
                .files(hierarchies.is_v2)
                .iter()
                .map(|(name, _)| read(hierarchies.file(cgroup, name)))
                .collect()
        };
        for setting in &SETTINGS {
            let before: Vec<_> = cgroups.iter().map(files).collect::<Result<_>>()?;
            self.perform(cgroups.len())?;
            for (cgroup, before) in cgroups.iter().zip(before) {
                let held = files(cgroup)?;
                for (index, (name, wanted)) in setting.files(hierarchies.is_v2).iter().enumerate() {
                    // Runtimes convert shares to a weight, each in its own way.
                    if held[index] == before[index] || (held[index] != *wanted && *name != "cpu.weight") {
                        let (who, held) = (&self.name, &held[index]);
                        return Err(format!("{who} left {held} in {cgroup}/{name}, for {wanted}").into());
                    }
                }
            }
        }
        Ok(())
    }
}

impl Bench {
    /// Gives the times in the contestants' order. With `--alone`, only that contestant runs.
    pub fn race(&self, contestants: Vec<Contestant>) -> Result<Vec<Times>> {
        self.race_at_least(FEWEST_ROUNDS, contestants)
    }

    pub fn race_at_least(&self, rounds: usize, mut contestants: Vec<Contestant>) -> Result<Vec<Times>> {
        if let Some(alone) = &self.alone {
            contestants.retain(|contestant| contestant.name.starts_with(alone));
            contestants.truncate(1);
        }
        let first = contestants.first().ok_or("no contestant has the name that is to run alone")?;
        let mut observer = self.under.as_deref().map(|tool| observe(tool, first)).transpose()?;
        let mut times: Vec<_> =
            contestants.iter().map(|each| Times { name: each.name.clone(), samples: Vec::new() }).collect();
        let (began, count) = (Instant::now(), contestants.len());
        for round in (0..).take_while(|&round| round < rounds || began.elapsed() < self.duration) {
            for turn in (0..count).map(|turn| (turn + round) % count) {
                let contestant = &mut contestants[turn];
                times[turn].samples.extend(contestant.perform(contestant.batch)?);
            }
        }
        observer.iter_mut().try_for_each(|tool| tool.stop(Signal::SIGINT))?;
        times.iter_mut().for_each(|each| each.samples.sort_unstable());
        Ok(times)
    }
}

pub fn pid_list(contestant: &Contestant) -> Result<String> {
    if contestant.pids.is_empty() {
        return Err(format!("{} has no lasting process to attach to", contestant.name).into());
    }
    Ok(contestant.pids.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
}

fn observe(tool: &str, contestant: &Contestant) -> Result<Process> {
    let script = format!("exec {tool} {}", pid_list(contestant)?);
    let process = Process::spawn(Command::new("sh").args(["-c", &script]))?;
    // Not every tool says when it has attached.
    sleep(Duration::from_secs(1));
    Ok(process)
}
