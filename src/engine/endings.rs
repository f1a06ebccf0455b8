//! Notices that members have started, and that workloads have ended.

use std::sync::Arc;

use super::Session;
use super::revision::Revision;
use crate::cgroup::Hierarchies;
use crate::cgroup::tasks::{self, Occupancy};
use crate::model::{Enforcement, ErrorKind, EventKind, Member, Name, Result, Role, Workload};
use crate::placement::start_member;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Waiting,
    Running,
    Over,
}

fn life_of(hierarchies: &Hierarchies, workload: &Workload, member: &Member) -> Result<Life> {
    let Some(binding) = &member.binding else { return Ok(Life::Waiting) };
    let is_own = workload.enforcement == Enforcement::Own;
    Ok(match tasks::occupancy(hierarchies, &binding.cgroup)? {
        Occupancy::Populated => Life::Running,
        _ if member.started => Life::Over,
        Occupancy::Gone if !is_own => Life::Over,
        // It came and went between two looks, as with CLONE_INTO_CGROUP. An adopted cgroup has a past.
        Occupancy::Empty if is_own && !binding.has_past && tasks::has_run(hierarchies, &binding.cgroup)? => {
            Life::Over
        }
        _ => Life::Waiting,
    })
}

/// An init that has not run by the time that the apps are over never will.
fn is_over(workload: &Workload, lives: &[Life]) -> bool {
    let members = || workload.members.iter().zip(lives);
    members().any(|(member, _)| member.role == Role::App)
        && members().all(|(member, life)| {
            *life == Life::Over || (member.role == Role::Init && *life == Life::Waiting)
        })
}

fn lives_of(hierarchies: &Hierarchies, workload: &Workload) -> Result<Vec<Life>> {
    workload.members.iter().map(|member| life_of(hierarchies, workload, member)).collect()
}

/// Whether a workload that asked to end by itself has. One that cannot be read has not.
pub(super) fn has_ended(hierarchies: &Hierarchies, workload: &Workload) -> bool {
    workload.auto_release && lives_of(hierarchies, workload).is_ok_and(|lives| is_over(workload, &lives))
}

fn awaits_an_app(workload: &Workload) -> bool {
    workload.members.iter().any(|member| member.role == Role::Init && !member.retired)
}

impl Session<'_> {
    /// Releases every workload that has ended, and frees the inits of those whose apps have started.
    pub fn sweep(&mut self) {
        let world = self.engine.shared.world();
        let starting =
            world.ledger.holders().filter(|workload| !workload.auto_release && awaits_an_app(workload));
        let names: Vec<_> =
            world.ledger.auto_released().chain(starting).map(|workload| workload.name.clone()).collect();
        drop(world);
        names.iter().for_each(|name| self.review(name));
    }

    /// The part of a sweep that frees something, at a cost that the machine's size bounds.
    pub(super) fn release_ended_holders(&mut self) {
        let names: Vec<_> = self
            .engine
            .shared
            .world()
            .ledger
            .auto_released_holders()
            .map(|workload| workload.name.clone())
            .collect();
        names.iter().for_each(|name| self.review(name));
    }

    /// Looks at a workload's tasks, if its books depend on them.
    pub(super) fn review(&mut self, name: &Name) {
        let workload = self.engine.shared.world().ledger.get(name).cloned();
        if let Some(workload) = workload.filter(|workload| workload.auto_release || awaits_an_app(workload)) {
            self.follow_tasks(&workload);
        }
    }

    pub(super) fn follow_tasks(&mut self, workload: &Arc<Workload>) {
        match self.try_follow_tasks(workload) {
            // A task joined in the meantime.
            Err(error) if error.kind() == ErrorKind::Busy => self.retry_later(Some(&workload.name)),
            Err(error) => {
                self.warn(
                    Some(&workload.name),
                    format!("cannot follow the tasks of {}: {error}", workload.name),
                );
                self.retry_later(Some(&workload.name));
            }
            Ok(()) => {}
        }
    }

    fn try_follow_tasks(&mut self, workload: &Workload) -> Result<()> {
        let lives = lives_of(self.hierarchies(), workload)?;
        if workload.auto_release && is_over(workload, &lives) {
            return self.end(workload, EventKind::Ended);
        }
        let members = workload.members.iter().zip(&lives).enumerate();
        let mut started =
            members.filter(|(_, (member, life))| !member.started && **life != Life::Waiting).peekable();
        if started.peek().is_some() {
            let mut next = workload.clone();
            started.for_each(|(index, _)| start_member(&mut next, index));
            self.transact(&Revision::of(EventKind::Changed, next))?;
            self.top_up();
        }
        Ok(())
    }
}
