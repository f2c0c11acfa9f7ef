//! How any number of threads, in any processes, sleep without missing a wake-up.
//!
//! A sleeper arms the bell, looks for work once more, and sleeps. A waker publishes work, then
//! looks at the bell. Each has a sequentially consistent fence between its write and its read, so
//! at least one of them sees the other. Sleepers are not counted, so one that dies costs only a
//! needless wake-up.

use std::time::Duration;

use crate::sync::primitives::futex_wake_all;
use crate::sync::primitives::{AtomicU32, Ordering, fence, futex_wait};

const ARMED: u32 = 1;

/// The low bit is [`ARMED`]. The others count the rings that found it set.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Bell(AtomicU32);

// All accesses are Relaxed: the two fences give the order.
impl Bell {
    /// Returns what [`Self::sleep`] takes.
    pub fn arm(&self) -> u32 {
        let armed = self.0.fetch_or(ARMED, Ordering::Relaxed) | ARMED;
        fence(Ordering::SeqCst);
        armed
    }

    /// Returns at once if the bell was rung since it was armed. It may return early.
    pub fn sleep(&self, armed: u32, limit: Duration) {
        futex_wait(&self.0, armed, limit);
    }

    /// Call it after publishing what a thread may be waiting for.
    #[inline]
    pub fn ring(&self) {
        fence(Ordering::SeqCst);
        let word = self.0.load(Ordering::Relaxed);
        if word & ARMED != 0 {
            self.wake(word);
        }
    }

    #[cold]
    fn wake(&self, armed: u32) {
        let rung = armed.wrapping_add(1);
        // If it fails, another waker has done the same.
        if self.0.compare_exchange(armed, rung, Ordering::Relaxed, Ordering::Relaxed).is_ok() {
            futex_wake_all(&self.0);
        }
    }
}
