//! What a contestant does to cgroups, as strace sees it.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::Result;
use crate::cgroups::MOUNTS;
use crate::contestant::{Contestant, Process, pid_list};
use crate::rig::Temporary;

const CALLS: &str = "trace=write,pwrite64,read,pread64,fsetxattr,mkdirat,unlinkat";

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// `read_back` is the file of the same cgroup that was read next, if that can show the write's effect.
    Write {
        file: String,
        value: String,
        read_back: Option<String>,
    },
    Attribute {
        name: String,
        value: String,
    },
    Make,
    Remove,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Step {
    /// The cgroup's directory.
    pub cgroup: String,
    pub action: Action,
}

/// Performs `count` operations, and gives the changes that they made, in order.
pub fn trace(contestant: &mut Contestant, count: usize) -> Result<Vec<Step>> {
    Ok(parse(&strace(contestant, count, &["-y", "-z", "-s", "4096", "-e", CALLS])?))
}

pub fn count_system_calls(contestant: &mut Contestant, count: usize) -> Result<f64> {
    count_calls(contestant, count, "trace=all")
}

/// The fewest of three tries, because a call now and then rewrites the state's log.
pub fn count_locks_seeks_and_stats(contestant: &mut Contestant, count: usize) -> Result<f64> {
    (0..3).try_fold(f64::INFINITY, |fewest, _| {
        Ok(fewest.min(count_calls(contestant, count, "trace=fcntl,flock,lseek,%%stat")?))
    })
}

/// The chosen calls of an operation, in all threads, on average. Those of an empty turn are left out.
fn count_calls(contestant: &mut Contestant, count: usize, chosen: &str) -> Result<f64> {
    let mut calls = |count| -> Result<usize> {
        let is_call = |line: &&str| line.contains('(') && !line.contains("resumed>");
        Ok(strace(contestant, count, &["-e", "signal=none", "-e", chosen])?.lines().filter(is_call).count())
    };
    Ok(calls(count)?.saturating_sub(calls(0)?) as f64 / count as f64)
}

fn strace(contestant: &mut Contestant, count: usize, options: &[&str]) -> Result<String> {
    let directory = Temporary::in_memory()?;
    let log = directory.0.join("trace");
    let mut command = Command::new("strace");
    command.args(options).args(["-f", "-p", &pid_list(contestant)?, "-o"]).arg(&log);
    let mut strace = Process::spawn(command.stderr(Stdio::piped()))?;
    let mut messages = BufReader::new(strace.0.stderr.take().ok_or("no pipe")?).lines();
    for _ in &contestant.pids {
        let message = messages.next().ok_or("strace has ended")??;
        if !message.contains("attached") {
            return Err(message.into());
        }
    }
    contestant.perform(count)?;
    strace.stop(Signal::SIGINT)?;
    Ok(fs::read_to_string(log)?)
}

fn parse(log: &str) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    // By a file's path, the step of its last write, until that is read back. Other reads are cgpin's own cost.
    let mut unread = HashMap::new();
    for (call, path, strings) in log.lines().filter_map(split_call) {
        let (parent, file) = path.rsplit_once('/').unwrap_or_default();
        let (cgroup, action) = match (call, &strings[..]) {
            ("write" | "pwrite64", [value]) => {
                unread.insert(path.to_owned(), steps.len());
                (
                    parent.to_owned(),
                    Action::Write { file: file.to_owned(), value: value.clone(), read_back: None },
                )
            }
            ("fsetxattr", [name, value]) => {
                (path.to_owned(), Action::Attribute { name: name.clone(), value: value.clone() })
            }
            ("mkdirat", [name]) => (format!("{path}/{name}"), Action::Make),
            ("unlinkat", [name]) => (format!("{path}/{name}"), Action::Remove),
            _ => {
                let written = file.replace("effective_", "").replace(".effective", "");
                if let Some(index) = unread.remove(&format!("{parent}/{written}"))
                    && let Action::Write { read_back, .. } = &mut steps[index].action
                {
                    *read_back = Some(file.to_owned());
                }
                continue;
            }
        };
        steps.push(Step { cgroup, action });
    }
    steps
}

/// The name, the descriptor's path and the strings of `12 write(3</sys/fs/cgroup/a/b>, "1", 1) = 1`.
fn split_call(line: &str) -> Option<(&str, &str, Vec<String>)> {
    let (head, arguments) = line.split_once('(')?;
    let (path, rest) = arguments.split_once('<')?.1.split_once('>')?;
    path.strip_prefix(MOUNTS)?;
    let (mut strings, mut characters) = (Vec::new(), rest.chars());
    while characters.any(|character| character == '"') {
        let mut string = String::new();
        loop {
            match characters.next()? {
                '"' => break,
                // A line of the floor's script cannot hold a newline, and the kernel trims either.
                '\\' => {
                    string.push(characters.next().map(|escaped| if escaped == 'n' { ' ' } else { escaped })?)
                }
                plain => string.push(plain),
            }
        }
        strings.push(string);
    }
    Some((head.rsplit(' ').next()?, path, strings))
}

pub fn count_writes(steps: &[Step]) -> usize {
    steps.iter().filter(|step| matches!(step.action, Action::Write { .. })).count()
}
