//! How a thread sleeps without missing its wake-up.
//!
//! The sleeper arms the bell, looks for work once more, and sleeps. A waker publishes work, then
//! looks at the bell. Each has a sequentially consistent fence between its write and its read, so
//! at least one of them sees the other.

use std::time::Duration;

use super::primitives::{AtomicU32, Ordering, fence, futex_wait, futex_wake};

const AWAKE: u32 = 0;
const ARMED: u32 = 1;

/// A futex word, zero at first, that one thread sleeps on and any thread of the host rings.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell<'a>(pub &'a AtomicU32);

// All accesses are Relaxed: the two fences give the order.
impl Doorbell<'_> {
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

/// What one look for work has found.
pub(crate) enum Found<T> {
    /// The wait is over.
    Done(T),
    Work,
    Nothing,
}

/// A thread's side of [`wait`].
pub(crate) trait Waiter {
    type Output;

    fn doorbell(&self) -> Doorbell<'_>;

    /// Looks for work, and does it. With `is_last`, the thread sleeps if it finds nothing, so
    /// whatever comes afterwards must ring the doorbell.
    fn look(&mut self, is_last: bool) -> Found<Self::Output>;

    /// Passes the time between two looks that found nothing. Returns true when it is time to sleep.
    fn pause(&mut self) -> bool;

    /// Calls [`Doorbell::sleep`].
    fn sleep(&mut self);
}

/// The loop of every wait: look, pause, and at last arm the doorbell, look once more, and sleep.
#[inline(always)]
pub(crate) fn wait<W: Waiter>(waiter: &mut W) -> W::Output {
    let mut is_sleepy = false;
    loop {
        if is_sleepy {
            waiter.doorbell().arm();
        }
        match waiter.look(is_sleepy) {
            Found::Nothing if is_sleepy => waiter.sleep(),
            Found::Nothing => is_sleepy = waiter.pause(),
            found => {
                if std::mem::take(&mut is_sleepy) {
                    waiter.doorbell().disarm();
                }
                if let Found::Done(output) = found {
                    return output;
                }
            }
        }
    }
}
