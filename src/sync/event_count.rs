//! An event count, on which any number of threads, in any processes, sleep without missing a wake-up.
//!
//! Its fences pair as a [`Doorbell`](super::doorbell::Doorbell)'s do, but its word differs. A doorbell
//! has one sleeper, which arms and disarms it with plain stores. With several sleepers, one that
//! disarmed it would hide the others, and one that armed it again would hide a wake-up from them.
//! So here only wakers disarm, and each wake-up changes a count. Sleepers are not counted, so one
//! that dies costs only a needless wake-up.

use std::time::Duration;

use super::primitives::{AtomicU32, Ordering, fence, futex_wait, futex_wake_all};

const ARMED: u32 = 1;

/// A futex word, zero at first. Its low bit is [`ARMED`], and the others count the wake-ups.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct EventCount(AtomicU32);

// All accesses are Relaxed: the two fences give the order.
impl EventCount {
    /// Takes the next step of a wait whose latest look for work found none. Without a `key`, it arms
    /// the word, and returns the key to pass after one more look. With one, it sleeps for at most
    /// `limit`, or not at all if there was a wake-up since it was armed.
    pub fn arm_or_sleep(&self, key: Option<u32>, limit: Duration) -> Option<u32> {
        if let Some(key) = key {
            futex_wait(&self.0, key, limit);
            return None;
        }
        let key = self.0.fetch_or(ARMED, Ordering::Relaxed) | ARMED;
        fence(Ordering::SeqCst);
        Some(key)
    }

    /// Wakes all sleepers. Call it after publishing what a thread may be waiting for.
    #[inline]
    pub fn notify_all(&self) {
        fence(Ordering::SeqCst);
        let word = self.0.load(Ordering::Relaxed);
        if word & ARMED != 0 {
            self.wake(word);
        }
    }

    #[cold]
    fn wake(&self, armed: u32) {
        let next = armed.wrapping_add(1);
        // If the exchange fails, another waker has done the same.
        if self.0.compare_exchange(armed, next, Ordering::Relaxed, Ordering::Relaxed).is_ok() {
            futex_wake_all(&self.0);
        }
    }
}
