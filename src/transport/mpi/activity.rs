//! Whether large messages need polling now.
//!
//! Many MPIs move a large message only inside their calls, at both ends, and none says how far one has
//! come. Polling for as long as any is open would burn a core while its target computes. So a rank
//! polls for a while after one has started or completed, and while its calls take long enough to have
//! moved data.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::platform::clock;

/// How long a rank polls after a large message has started or completed.
const AFTER_EVENT: Duration = Duration::from_millis(2);
/// A test has moved data if it takes this long, and so many times as long as the shortest. With many
/// peers, even an empty test is slow.
const LONG_TEST: Duration = Duration::from_micros(5);
const TIMES_SHORTEST: u32 = 3;
/// How many times as long as such a test the rank then polls.
const AFTER_LONG_TEST: u32 = 8;

pub(super) struct Activity {
    origin: Instant,
    /// The nanoseconds from `origin` until which polling is needed, or 0. Relaxed: a lost update only
    /// moves the end of polling, and the poller never stops for long.
    until: AtomicU64,
    /// The nanoseconds of the shortest test since a large message last started. Relaxed, likewise.
    shortest: AtomicU64,
}

impl Activity {
    pub fn new() -> Self {
        Self { origin: clock::now(), until: AtomicU64::new(0), shortest: AtomicU64::new(u64::MAX) }
    }

    /// Notes that a large message has started.
    pub fn note_start(&self) {
        self.shortest.store(u64::MAX, Ordering::Relaxed);
        self.extend(clock::now() + AFTER_EVENT);
    }

    /// Notes the end of a test of large messages that began at `start`. Returns true if it has moved
    /// data.
    pub fn note_test(&self, start: Instant, has_completed: bool) -> bool {
        let now = clock::now();
        let took = now - start;
        let shortest = self.shortest.fetch_min(took.as_nanos() as u64, Ordering::Relaxed);
        let is_long = took >= LONG_TEST && took / TIMES_SHORTEST >= Duration::from_nanos(shortest);
        if has_completed {
            self.extend(now + AFTER_EVENT);
        } else if is_long {
            self.extend(now + AFTER_EVENT.min(took * AFTER_LONG_TEST));
        }
        has_completed || is_long
    }

    #[inline]
    pub fn needs_polling(&self) -> bool {
        let until = self.until.load(Ordering::Relaxed);
        until != 0
            && (self.nanoseconds(clock::now()) < until
                || self
                    .until
                    .compare_exchange(until, 0, Ordering::Relaxed, Ordering::Relaxed)
                    .is_err())
    }

    fn extend(&self, until: Instant) {
        self.until.fetch_max(self.nanoseconds(until), Ordering::Relaxed);
    }

    fn nanoseconds(&self, time: Instant) -> u64 {
        (time - self.origin).as_nanos() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tests_that_are_all_slow_do_not_pass_for_moving_data() {
        let activity = Activity::new();
        let test_of = |seconds| {
            let start = clock::now() - Duration::from_secs(seconds);
            activity.note_test(start, false)
        };
        assert_eq!([1, 1, 1, 10, 1].map(test_of), [false, false, false, true, false]);
    }
}
