//! Waiting for room or for a message: spin, then sleep, and look out for the dead.

use std::time::{Duration, Instant};

use super::attachment::Attachment;
use super::control::Obstacle;
use super::layout::Flaw;
use super::ring::Attempt;
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;

const SPIN: Duration = Duration::from_micros(50);
/// Between two looks while spinning. Each takes cache lines from the other side: looking every
/// 100 ns costs nearly half the rate of small messages.
const SPIN_GAP: Duration = Duration::from_micros(2);
/// A death rings no bell, so a sleeper looks this often.
const PATROL: Duration = Duration::from_millis(100);
/// How long even a call that must not wait gives a writer that lost its core while it had the lock.
const LOCK_GRACE: Duration = Duration::from_millis(100);
const STALL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(super) enum Need {
    Message,
    Room(usize),
    Lock,
}

impl Attachment {
    /// Tries `attempt` until it is done, or else `limit` has passed and it tells what was in the way.
    #[inline(always)]
    pub(super) fn wait<T>(
        &self,
        need: Need,
        limit: Duration,
        attempt: impl Fn() -> Result<Attempt<T>, Flaw>,
    ) -> Result<Result<T, Obstacle>> {
        let mut wait = None;
        loop {
            match attempt() {
                Ok(Attempt::Done(value)) => return Ok(Ok(value)),
                Ok(Attempt::Blocked(obstacle)) => {
                    let wait = wait.get_or_insert_with(|| Wait::new(self, need, limit));
                    if !wait.pause(obstacle) {
                        return Ok(Err(obstacle));
                    }
                }
                Ok(Attempt::Closed) => return Err(self.closed()),
                Err(flaw) => return Err(self.damaged(flaw)),
            }
        }
    }

    #[cold]
    fn closed(&self) -> Error {
        Error::new(ErrorKind::Closed, format!("the queue {} is closed", self.token))
    }

    #[cold]
    fn damaged(&self, flaw: Flaw) -> Error {
        self.ring().control.mark_damaged();
        Error::new(ErrorKind::Queue, format!("cannot use the queue {}: {flaw}", self.token))
    }

    #[cold]
    pub(super) fn timed_out(&self, need: Need, limit: Duration, obstacle: Obstacle) -> Error {
        Error::new(ErrorKind::Timeout, self.describe(need, limit, obstacle))
    }

    fn describe(&self, need: Need, waited: Duration, obstacle: Obstacle) -> String {
        let what = match need {
            Need::Message => "a message".to_owned(),
            Need::Room(len) => format!("room for {len} bytes"),
            Need::Lock => "a turn".to_owned(),
        };
        let limits = self.geometry.limits;
        let why = match (obstacle, need) {
            (Obstacle::Lock(_), _) => "a writer was stopped while it made a reservation".to_owned(),
            (Obstacle::Slot(_), Need::Message) => {
                "the next one is reserved, but its writer has not committed it".to_owned()
            }
            (Obstacle::Slot(_), _) => {
                "its oldest message is still being written or read, and room returns in order"
                    .to_owned()
            }
            (Obstacle::Nobody, Need::Message) => "it is empty".to_owned(),
            (Obstacle::Nobody, _) => {
                format!("it is full, at {} bytes or {} messages", limits.bytes, limits.messages)
            }
        };
        format!("waited {waited:?} for {what} in the queue {}: {why}", self.token)
    }
}

struct Wait<'a> {
    attachment: &'a Attachment,
    need: Need,
    limit: Duration,
    start: Instant,
    /// Set if the bell was armed before the latest attempt.
    armed: Option<u32>,
    /// Since when every attempt has found the writers' lock taken.
    locked_out: Option<Duration>,
    reported: bool,
}

impl<'a> Wait<'a> {
    fn new(attachment: &'a Attachment, need: Need, limit: Duration) -> Self {
        let start = Instant::now();
        Self { attachment, need, limit, start, armed: None, locked_out: None, reported: false }
    }

    /// Returns whether to try again.
    #[inline(never)]
    fn pause(&mut self, obstacle: Obstacle) -> bool {
        let waited = self.start.elapsed();
        let is_lock = matches!(obstacle, Obstacle::Lock(_));
        self.locked_out = is_lock.then(|| self.locked_out.unwrap_or(waited));
        let limit = self.locked_out.map_or(self.limit, |since| self.limit.max(since + LOCK_GRACE));

        // The lock is held briefly, so it gets a spin of its own even late in a wait.
        let spun = waited - self.locked_out.unwrap_or_default();
        if spun < SPIN && waited < limit {
            while self.start.elapsed() < waited + SPIN_GAP {
                std::hint::spin_loop();
            }
            return true;
        }
        if self.evict_if_dead(obstacle) {
            return true;
        }
        if waited >= limit {
            return false;
        }
        if waited >= STALL && !std::mem::replace(&mut self.reported, true) {
            report!(warn, "{}", self.attachment.describe(self.need, STALL, obstacle));
        }
        let control = self.attachment.ring().control;
        let bell =
            if matches!(self.need, Need::Message) { &control.readable } else { &control.writable };
        let nap = PATROL.min(limit - waited);
        match self.armed.take() {
            _ if is_lock => std::thread::sleep(nap.min(spun / 4)),
            Some(armed) => bell.sleep(armed, nap),
            None => self.armed = Some(bell.arm()),
        }
        true
    }

    fn evict_if_dead(&self, obstacle: Obstacle) -> bool {
        let dead = obstacle.owner().is_some_and(|owner| !self.attachment.is_alive(owner));
        if dead && self.attachment.ring().evict(obstacle) {
            let token = &self.attachment.token;
            report!(warn, "a process ended while it held a message of {token}, which is skipped");
        }
        dead
    }
}
