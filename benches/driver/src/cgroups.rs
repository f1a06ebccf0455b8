//! The hierarchies that the benchmark uses, and scratch cgroups in them. Nothing here goes through cgpin.

use std::fs;
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

use crate::{Context, Result, interrupt};

pub const MOUNTS: &str = "/sys/fs/cgroup";
/// On v1, youki writes its default device rules with every change.
const DEVICES: &str = "/sys/fs/cgroup/devices";

/// What a copy of a cgroup needs, where the file exists.
const COPIED: [&str; 8] = [
    "cgroup.subtree_control",
    "cpuset.sched_load_balance",
    "cpuset.cpus",
    "cpuset.mems",
    "cpu.cfs_quota_us",
    "cpu.shares",
    "cpu.max",
    "cpu.weight",
];

pub struct Hierarchies {
    pub is_v2: bool,
    /// One on v2. On v1, that of cpuset and then that of cpu.
    points: Vec<PathBuf>,
}

pub fn read(file: impl AsRef<Path>) -> Result<String> {
    Ok(fs::read_to_string(&file).context(file.as_ref().display())?.trim_end().to_owned())
}

pub fn write(file: impl AsRef<Path>, text: &str) -> Result {
    fs::write(&file, text).context(format_args!("cannot write '{text}' to {}", file.as_ref().display()))
}

fn children(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).context(directory.display())? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            found.push(entry.path());
        }
    }
    Ok(found)
}

impl Hierarchies {
    /// Hides the unused v1 hierarchies from this process and its children, in a mount namespace of their own.
    /// So no contestant makes a memory cgroup, and each does the same work on every v1 host.
    pub fn without_the_unused() -> Result<Hierarchies> {
        if statfs(MOUNTS).context(MOUNTS)?.filesystem_type() == CGROUP2_SUPER_MAGIC {
            return Ok(Hierarchies { is_v2: true, points: vec![MOUNTS.into()] });
        }
        let point =
            |name| fs::canonicalize(Path::new(MOUNTS).join(name)).context(format_args!("{MOUNTS}/{name}"));
        let points = vec![point("cpuset")?, point("cpu")?];
        unshare(CloneFlags::CLONE_NEWNS).context("the benchmark needs root")?;
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
        for line in read("/proc/self/mounts")?.lines() {
            if let [_, point, "cgroup" | "cgroup2", ..] = line.split(' ').collect::<Vec<_>>()[..]
                && !points.contains(&point.into())
                && point != DEVICES
            {
                umount2(point, MntFlags::MNT_DETACH).context(point)?;
            }
        }
        Ok(Hierarchies { is_v2: false, points })
    }

    pub fn version(&self) -> &'static str {
        if self.is_v2 { "v2" } else { "v1" }
    }

    fn directories(&self, cgroup: &str) -> impl Iterator<Item = PathBuf> {
        self.points.iter().map(move |point| point.join(cgroup.trim_start_matches('/')))
    }

    pub fn file(&self, cgroup: &str, name: &str) -> PathBuf {
        let point = if name.starts_with("cpuset.") { 0 } else { self.points.len() - 1 };
        self.points[point].join(cgroup.trim_start_matches('/')).join(name)
    }

    /// Makes a cgroup on CPUs 0 and 1 and node 0, so that every machine gets the same writes.
    pub fn make(&self, cgroup: &str) -> Result {
        self.make_with_balancing(cgroup, true)
    }

    pub fn make_with_balancing(&self, cgroup: &str, is_balanced: bool) -> Result {
        if let Some((parent, _)) = cgroup.rsplit_once('/').filter(|_| self.is_v2) {
            let file = self.file(parent, "cgroup.subtree_control");
            // The kernel walks the whole subtree for each write to this file.
            if !read(&file)?.starts_with("cpuset cpu") {
                write(file, "+cpu +cpuset")?;
            }
        }
        self.directories(cgroup).try_for_each(|path| fs::create_dir(&path).context(path.display()))?;
        if !is_balanced && !self.is_v2 {
            write(self.file(cgroup, "cpuset.sched_load_balance"), "0")?;
        }
        write(self.file(cgroup, "cpuset.cpus"), "0-1")?;
        write(self.file(cgroup, "cpuset.mems"), "0")
    }

    pub fn make_for_device_rules(&self, cgroup: &str) -> Result {
        if !self.is_v2 {
            fs::create_dir_all(format!("{DEVICES}{cgroup}")).context(DEVICES)?;
        }
        Ok(())
    }

    /// Makes `to` and what lies below it like `from`.
    pub fn copy(&self, from: &str, to: &str) -> Result {
        self.directories(from).zip(self.directories(to)).try_for_each(|(from, to)| copy(&from, &to))
    }
}

fn copy(from: &Path, to: &Path) -> Result {
    interrupt::check()?;
    fs::create_dir(to).context(to.display())?;
    for name in COPIED.iter().filter(|name| from.join(name).exists()) {
        let mut text = read(from.join(name))?;
        // The kernel walks every cpu cgroup for a quota, even for one that changes nothing.
        if text == read(to.join(name))? {
            continue;
        }
        if *name == "cgroup.subtree_control" {
            text = text.split_whitespace().map(|controller| format!("+{controller} ")).collect();
        }
        write(to.join(name), &text)?;
    }
    children(from)?.iter().try_for_each(|child| copy(child, &to.join(child.file_name().unwrap_or_default())))
}

fn remove(directory: &Path) -> Result {
    children(directory)?.iter().try_for_each(|child| remove(child))?;
    fs::remove_dir(directory).context(directory.display())
}

/// A cgroup at the top of the hierarchies. Dropping it removes it and its descendants.
pub struct Scratch<'a> {
    hierarchies: &'a Hierarchies,
    pub path: String,
}

impl<'a> Scratch<'a> {
    pub fn new(hierarchies: &'a Hierarchies, name: &str) -> Result<Scratch<'a>> {
        let scratch = Scratch { hierarchies, path: format!("/{name}") };
        hierarchies.make(&scratch.path)?;
        Ok(scratch)
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        let devices = PathBuf::from(format!("{DEVICES}{}", self.path));
        for directory in
            self.hierarchies.directories(&self.path).chain([devices]).filter(|directory| directory.exists())
        {
            if let Err(error) = remove(&directory) {
                eprintln!("cgpin-bench: cannot remove {error}");
            }
        }
    }
}
