//! Waiting for room or for a message: spin, then sleep, and evict dead processes that are in the way.

use std::time::{Duration, Instant};

use super::control::Blocker;
use super::handle::Handle;
use super::layout::FormatError;
use super::ring::Attempt;
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::platform::{clock, parking};

/// How long a wait spins before it sleeps.
const SPIN_TIME: Duration = Duration::from_micros(50);
/// The time between two attempts while spinning. Each takes cache lines from the other side: one
/// every 100 ns costs nearly half the rate of small messages.
const SPIN_GAP: Duration = Duration::from_micros(2);
/// How often a sleeper checks that its blocker is alive, since a death wakes nobody.
const LIVENESS_INTERVAL: Duration = Duration::from_millis(100);
/// How long even a call that must not wait gives a writer that lost its core while it had the lock.
const LOCK_GRACE: Duration = Duration::from_millis(100);
/// A wait that lasts this long is reported, once: a queue may rightly stay empty or full for ever.
const STALL_TIME: Duration = Duration::from_secs(60);

/// What a wait is for.
#[derive(Clone, Copy)]
pub(super) enum WaitFor {
    Message,
    Room(usize),
    Lock,
}

impl Handle {
    /// Repeats `attempt` until it is done. If `limit` passes first, it returns the last blocker.
    #[inline(always)]
    pub(super) fn wait<T>(
        &self,
        wait_for: WaitFor,
        limit: Duration,
        attempt: impl Fn() -> Result<Attempt<T>, FormatError>,
    ) -> Result<Result<T, Blocker>> {
        let mut wait = None;
        loop {
            match attempt() {
                Ok(Attempt::Done(value)) => return Ok(Ok(value)),
                Ok(Attempt::Blocked(blocker)) => {
                    let wait = wait.get_or_insert_with(|| Wait::new(self, wait_for, limit));
                    if !wait.pause(blocker) {
                        return Ok(Err(blocker));
                    }
                }
                Ok(Attempt::Closed) => return Err(self.closed()),
                Err(error) => return Err(self.damaged(error)),
            }
        }
    }

    #[cold]
    fn closed(&self) -> Error {
        Error::new(ErrorKind::Closed, format!("the queue {} is closed", self.token))
    }

    #[cold]
    fn damaged(&self, error: FormatError) -> Error {
        self.ring().control.mark_damaged();
        Error::new(ErrorKind::Queue, format!("cannot use the queue {}: {error}", self.token))
    }

    #[cold]
    pub(super) fn timed_out(&self, wait_for: WaitFor, limit: Duration, blocker: Blocker) -> Error {
        Error::new(ErrorKind::Timeout, self.describe(wait_for, limit, blocker))
    }

    fn describe(&self, wait_for: WaitFor, waited: Duration, blocker: Blocker) -> String {
        let what = match wait_for {
            WaitFor::Message => "a message".to_owned(),
            WaitFor::Room(len) => format!("room for {len} bytes"),
            WaitFor::Lock => "a turn".to_owned(),
        };
        let limits = self.geometry.limits;
        let why = match (blocker, wait_for) {
            (Blocker::Lock(_), _) => "a writer was stopped while it made a reservation".to_owned(),
            (Blocker::Slot(_), WaitFor::Message) => {
                "the next one is reserved, but its writer has not committed it".to_owned()
            }
            (Blocker::Slot(_), _) => {
                "its oldest message is still being written or read, and room returns in order"
                    .to_owned()
            }
            (Blocker::None, WaitFor::Message) => "it is empty".to_owned(),
            (Blocker::None, _) => {
                format!("it is full, at {} bytes or {} messages", limits.bytes, limits.messages)
            }
        };
        format!("waited {waited:?} for {what} in the queue {}: {why}", self.token)
    }
}

/// The state of a wait whose first attempt was blocked.
struct Wait<'a> {
    handle: &'a Handle,
    wait_for: WaitFor,
    limit: Duration,
    start: Instant,
    /// The event count's key, if it was armed before the latest attempt.
    armed: Option<u32>,
    /// The time into the wait since which every attempt has found the writers' lock taken.
    locked_since: Option<Duration>,
    reported: bool,
}

impl<'a> Wait<'a> {
    fn new(handle: &'a Handle, wait_for: WaitFor, limit: Duration) -> Self {
        let start = clock::now();
        Self { handle, wait_for, limit, start, armed: None, locked_since: None, reported: false }
    }

    /// Passes the time until the next attempt. Returns false if the wait has timed out.
    #[inline(never)]
    fn pause(&mut self, blocker: Blocker) -> bool {
        let waited = clock::since(self.start);
        let is_lock = matches!(blocker, Blocker::Lock(_));
        self.locked_since = is_lock.then(|| self.locked_since.unwrap_or(waited));
        let limit =
            self.locked_since.map_or(self.limit, |since| self.limit.max(since + LOCK_GRACE));

        // The lock is held briefly, so it gets a spin of its own even late in a wait.
        let spun = waited - self.locked_since.unwrap_or_default();
        if spun < SPIN_TIME && waited < limit {
            while clock::since(self.start) < waited + SPIN_GAP {
                std::hint::spin_loop();
            }
            return true;
        }
        if self.evict_if_dead(blocker) {
            return true;
        }
        if waited >= limit {
            return false;
        }
        if waited >= STALL_TIME && !std::mem::replace(&mut self.reported, true) {
            report!(warn, "{}", self.handle.describe(self.wait_for, STALL_TIME, blocker));
        }
        let control = self.handle.ring().control;
        let event = if matches!(self.wait_for, WaitFor::Message) {
            &control.readable
        } else {
            &control.writable
        };
        let sleep_limit = LIVENESS_INTERVAL.min(limit - waited);
        let key = self.armed.take();
        if is_lock {
            parking::sleep(sleep_limit.min(spun / 4));
        } else {
            self.armed = event.arm_or_sleep(key, sleep_limit);
        }
        true
    }

    /// Evicts the blocker and returns true, if its owner is dead.
    fn evict_if_dead(&self, blocker: Blocker) -> bool {
        let dead = blocker.owner().is_some_and(|owner| !self.handle.is_alive(owner));
        if dead && self.handle.ring().evict(blocker) {
            let token = &self.handle.token;
            report!(warn, "a process ended while it held a message of {token}, which is skipped");
        }
        dead
    }
}
