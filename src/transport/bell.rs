//! How a thread sleeps without missing its wake-up.
//!
//! The sleeper arms the bell, looks for work once more, and sleeps. A waker publishes work, then
//! looks at the bell. Each has a sequentially consistent fence between its write and its read, so
//! at least one of them sees the other.

use std::time::Duration;

use crate::sys::sync::{AtomicU32, Ordering, fence, futex_wait, futex_wake};

const AWAKE: u32 = 0;
const ARMED: u32 = 1;

/// A futex word, zero at first, that one thread sleeps on and any thread of the host rings.
#[derive(Clone, Copy)]
pub(crate) struct Bell<'a>(pub &'a AtomicU32);

// All accesses are Relaxed: the two fences give the order.
impl Bell<'_> {
    pub fn arm(self) {
        self.0.store(ARMED, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Returns at once if the bell was rung since it was armed.
    pub fn sleep(self, limit: Duration) {
        futex_wait(self.0, ARMED, limit);
    }

    pub fn disarm(self) {
        self.0.store(AWAKE, Ordering::Relaxed);
    }

    /// Call it after publishing what the thread may be waiting for.
    pub fn ring(self) {
        fence(Ordering::SeqCst);
        if self.0.load(Ordering::Relaxed) == ARMED && self.0.swap(AWAKE, Ordering::Relaxed) == ARMED
        {
            futex_wake(self.0);
        }
    }
}
