//! Every time at which the loop must wake, behind one timerfd. At rest there is none.

use std::time::{Duration, Instant};

use nix::sys::timerfd::{Expiration, TimerSetTimeFlags};

use super::jobs::Job;
use super::{Hub, LISTENER, Server, TIMER};
use crate::daemon::{log, notify};

#[derive(Debug, Default)]
pub struct Timers {
    pub tend: Option<Instant>,
    /// After a failure to tend, this stands in for the backend's time and descriptor.
    pub tend_again: Option<Instant>,
    /// The next try of the parked changes.
    pub retry: Option<Instant>,
    /// No resting connection runs out of time before this.
    pub idle: Option<Instant>,
    pub accept: Option<Instant>,
    pub watchdog: Option<Instant>,
    armed: Option<Instant>,
}

impl Server {
    pub(super) fn idle_time(&self) -> Duration {
        Duration::from_secs(self.view.config().limits.idle_seconds)
    }

    /// Makes the timerfd agree with the timers.
    pub(super) fn schedule(&self, hub: &mut Hub) {
        let timers = &mut hub.timers;
        timers.idle = timers.idle.filter(|_| !self.seats.are_all_free());
        timers.retry = timers.retry.filter(|_| !hub.parked.is_empty());
        let next = [timers.tend, timers.retry, timers.idle, timers.accept, timers.watchdog]
            .into_iter()
            .flatten()
            .min();
        if std::mem::replace(&mut timers.armed, next) != next {
            self.set_timer(next);
        }
    }

    fn set_timer(&self, next: Option<Instant>) {
        // A time of zero disarms.
        let delay = next.map_or(Duration::ZERO, |next| {
            next.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1))
        });
        if let Err(errno) = self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty()) {
            log::warn("timer", &errno);
        }
    }

    pub(super) fn on_timer(&self) {
        let now = Instant::now();
        let is_due = |timer: &mut Option<Instant>| timer.take_if(|time| *time <= now).is_some();
        let mut hub = self.hub();
        if is_due(&mut hub.timers.idle) {
            let idle_time = self.idle_time();
            hub.resting.retain(|_, link| link.provider.is_some() || now < link.idle_since + idle_time);
            let mortal = hub.resting.values().filter(|link| link.provider.is_none());
            hub.timers.idle = mortal.map(|link| link.idle_since + idle_time).min();
        }
        if is_due(&mut hub.timers.accept) {
            self.rearm(&self.listener, LISTENER);
        }
        // It shows that the loop lives. A slow kernel write does not stop it: a restart would not help.
        let feed_watchdog = is_due(&mut hub.timers.watchdog);
        if feed_watchdog {
            hub.timers.watchdog = self.watchdog.and_then(|time_out| now.checked_add(time_out / 3));
        }
        if is_due(&mut hub.timers.tend) {
            hub.enqueue(Job::Tend);
        }
        if is_due(&mut hub.timers.retry) {
            hub.unpark();
        }
        // Setting a timerfd also clears its readiness.
        hub.timers.armed = None;
        self.set_timer(None);
        self.schedule(&mut hub);
        self.rearm(&self.timer, TIMER);
        drop(hub);
        if feed_watchdog {
            notify::watchdog();
        }
        self.work(self.hub());
    }
}
