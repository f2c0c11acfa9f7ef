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
/// A test that takes this long has moved data.
const LONG_TEST: Duration = Duration::from_micros(5);
/// How many times as long as such a test the rank then polls.
const AFTER_LONG_TEST: u32 = 8;

pub(super) struct Activity {
    origin: Instant,
    /// The nanoseconds from `origin` until which polling is needed, or 0. Relaxed: a lost update only
    /// moves the end of polling, and the poller never stops for long.
    until: AtomicU64,
}

impl Activity {
    pub fn new() -> Self {
        Self { origin: clock::now(), until: AtomicU64::new(0) }
    }

    /// Notes that a large message has started or completed.
    pub fn note_event(&self) {
        self.extend(clock::now() + AFTER_EVENT);
    }

    /// Notes the end of a test of large messages that began at `start`. Returns true if it has moved
    /// data.
    pub fn note_test(&self, start: Instant, has_completed: bool) -> bool {
        let now = clock::now();
        let is_long = now - start >= LONG_TEST;
        if has_completed {
            self.extend(now + AFTER_EVENT);
        } else if is_long {
            self.extend(now + AFTER_EVENT.min((now - start) * AFTER_LONG_TEST));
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
