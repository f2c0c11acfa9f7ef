//! What a waiting thread does between polls that find no work: spin, yield, and at last sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, thread};

const POLLS_PER_CLOCK_READING: u64 = 64;
/// The processor's pause takes longer than a poll, so it is left out while a reply may be near.
const POLLS_WITHOUT_PAUSE: u64 = 64;
/// After this long, taking a lock to show the wait to the watcher delays nothing that matters.
const LONG_LULL: Duration = Duration::from_micros(50);
const LONG_YIELD: Duration = Duration::from_micros(600);
const MAX_BAN: Duration = Duration::from_millis(200);

/// How a thread passes the time before it sleeps.
pub(crate) struct Patience {
    spin_time: Duration,
    /// Other threads need this CPU, so it is yielded from the start.
    crowded: bool,
    no_yields_until: Cell<Option<Instant>>,
}

impl Patience {
    pub fn new(spin_time: Duration, crowded: bool) -> Self {
        Self { spin_time, crowded, no_yields_until: Cell::default() }
    }
}

/// A stretch of time without work.
#[derive(Default)]
pub(super) struct Lull {
    /// Consecutive polls that found no work. The other fields are unset while this is 0.
    pub polls: u64,
    /// Read late, so that short waits never read the clock.
    pub since: Option<Instant>,
    yielding: bool,
    pub sleepy: bool,
    /// The wait has been shown to the watcher since the lull began.
    pub published: bool,
}

impl Lull {
    /// Passes the time between two polls. Returns true if the lull is now long.
    #[inline]
    pub fn pause(&mut self, patience: &Patience) -> bool {
        self.polls += 1;
        if self.yielding || patience.crowded || self.polls.is_multiple_of(POLLS_PER_CLOCK_READING) {
            return self.take_stock(patience) >= LONG_LULL;
        }
        if self.polls > POLLS_WITHOUT_PAUSE {
            hint::spin_loop();
        }
        false
    }

    /// Reads the clock, and yields if it is time to. Returns how long the lull has lasted.
    fn take_stock(&mut self, patience: &Patience) -> Duration {
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        // Even if the job is not crowded, another may share this CPU without our knowing.
        self.yielding = patience.crowded || waited >= patience.spin_time / 4;
        let must_not_yield = patience.no_yields_until.get().is_some_and(|until| now < until);
        self.sleepy = waited >= patience.spin_time || self.yielding && must_not_yield;
        if self.yielding && !self.sleepy {
            thread::yield_now();
            // A thread that computes keeps the CPU for a whole slice, where a sleeper would have
            // been woken ahead of it.
            let took = now.elapsed();
            if took >= LONG_YIELD {
                patience.no_yields_until.set(Some(now + (took * 30).min(MAX_BAN)));
            }
        }
        waited
    }
}
