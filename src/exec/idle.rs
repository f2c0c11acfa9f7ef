//! What a waiting thread does between polls that find no work: spin, yield, and at last sleep.

use std::cell::Cell;
use std::hint;
use std::time::{Duration, Instant};

use crate::platform::{clock, parking};

const POLLS_PER_CLOCK_READING: u64 = 64;
/// The most polls with no pause between them. It is a power of two.
const POLLS_IN_A_ROW: u64 = 16;
/// The polls before the processor's pause is used. It takes longer than a poll, and a reply may be
/// near.
const POLLS_WITHOUT_PAUSE: u64 = 64;
/// The idle time after which a wait is published. The lock that this takes then delays nothing.
const LONG_IDLE_TIME: Duration = Duration::from_micros(50);
/// A yield that takes this long has given the CPU to a thread that computes.
const LONG_YIELD: Duration = Duration::from_micros(600);
/// The longest time for which a long yield stops further ones.
const MAX_YIELD_BAN: Duration = Duration::from_millis(200);

/// How a thread passes the time before it sleeps.
pub(crate) struct IdlePolicy {
    spin_time: Duration,
    /// True if other threads need this CPU. It is then yielded from the start.
    is_oversubscribed: bool,
    no_yields_until: Cell<Option<Instant>>,
}

impl IdlePolicy {
    pub fn new(spin_time: Duration, is_oversubscribed: bool) -> Self {
        Self { spin_time, is_oversubscribed, no_yields_until: Cell::default() }
    }
}

/// The state of one idle period: a series of polls that find no work.
#[derive(Default)]
pub(crate) struct IdleBackoff {
    /// Consecutive polls that found no work. The other fields are unset while this is 0.
    pub polls: u64,
    /// When the period began. It is set late, so that short waits never read the clock.
    pub since: Option<Instant>,
    /// When the thread last had a reason to stay awake. It is set as late.
    awake_since: Option<Instant>,
    is_yielding: bool,
    /// True when it is time to sleep.
    pub is_sleepy: bool,
    /// True if the wait has been published during this period.
    pub is_published: bool,
}

impl IdleBackoff {
    /// Passes the time between two polls. Returns true if the period is now long.
    #[inline]
    pub fn pause(&mut self, policy: &IdlePolicy) -> bool {
        self.polls += 1;
        if self.is_yielding
            || policy.is_oversubscribed
            || self.polls.is_multiple_of(POLLS_PER_CLOCK_READING)
        {
            return self.escalate(policy) >= LONG_IDLE_TIME;
        }
        if self.polls > POLLS_WITHOUT_PAUSE {
            hint::spin_loop();
        }
        false
    }

    /// Returns how many polls the thread may make before its next pause, and counts all but one.
    #[inline]
    pub fn add_polls(&mut self, policy: &IdlePolicy) -> u32 {
        if self.is_yielding || policy.is_oversubscribed {
            return 1;
        }
        // The pause then brings the count to a multiple, and so misses no reading of the clock.
        self.polls |= POLLS_IN_A_ROW - 1;
        POLLS_IN_A_ROW as u32
    }

    /// Starts the time until sleep again, because the thread's polling is of use to a network.
    pub fn stay_awake(&mut self, policy: &IdlePolicy) {
        if !policy.spin_time.is_zero() {
            self.awake_since = None;
        }
    }

    /// Reads the clock, and yields if it is time to. Returns how long the period has lasted.
    fn escalate(&mut self, policy: &IdlePolicy) -> Duration {
        let now = clock::now();
        let waited = now - *self.since.get_or_insert(now);
        // Even if the job is not oversubscribed, another may share this CPU without our knowing.
        self.is_yielding = policy.is_oversubscribed || waited >= policy.spin_time / 4;
        let must_not_yield = policy.no_yields_until.get().is_some_and(|until| now < until);
        let spun = now - *self.awake_since.get_or_insert(now);
        self.is_sleepy = spun >= policy.spin_time || self.is_yielding && must_not_yield;
        if self.is_yielding && !self.is_sleepy {
            parking::yield_now();
            // A thread that computes keeps the CPU for a whole slice, where a sleeper would have
            // been woken ahead of it.
            let took = clock::since(now);
            if took >= LONG_YIELD {
                policy.no_yields_until.set(Some(now + (took * 30).min(MAX_YIELD_BAN)));
            }
        }
        waited
    }
}
