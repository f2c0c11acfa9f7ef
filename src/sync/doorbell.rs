//! The doorbell, on which one thread sleeps without missing its wake-up, and the loop of every wait.
//!
//! The sleeper arms the doorbell, looks for work once more, and sleeps. A waker publishes work, then
//! looks at the doorbell. Each has a sequentially consistent fence between its write and its read,
//! so at least one of them sees the other.
//!
//! Several sleepers need an [`EventCount`](super::event_count::EventCount) instead.

use std::time::Duration;

use super::primitives::{AtomicU32, Ordering, fence, futex_wait, futex_wake};

const AWAKE: u32 = 0;
const ARMED: u32 = 1;

/// A futex word, zero at first, that one thread sleeps on and any thread of the host rings.
#[derive(Clone, Copy)]
pub(crate) struct Doorbell<'a>(pub &'a AtomicU32);

// All accesses are Relaxed: the two fences give the order.
impl Doorbell<'_> {
    /// Announces a sleep. The thread must then look for work once more.
    pub fn arm(self) {
        self.0.store(ARMED, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Sleeps for at most `limit`, or not at all if the doorbell was rung since it was armed.
    pub fn sleep(self, limit: Duration) {
        futex_wait(self.0, ARMED, limit);
    }

    /// Calls off a sleep, which saves the next waker a system call.
    pub fn disarm(self) {
        self.0.store(AWAKE, Ordering::Relaxed);
    }

    /// Wakes the thread if it is armed. Call it after publishing what the thread may be waiting for.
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
    /// The thread did some work, and the wait goes on.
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

/// Runs a wait: looks and pauses in turn, and at last arms the doorbell, looks once more, and sleeps.
#[inline(always)]
pub(crate) fn wait<W: Waiter>(waiter: &mut W) -> W::Output {
    let mut is_armed = false;
    loop {
        if is_armed {
            waiter.doorbell().arm();
        }
        match waiter.look(is_armed) {
            Found::Nothing if is_armed => waiter.sleep(),
            Found::Nothing => is_armed = waiter.pause(),
            found => {
                if std::mem::take(&mut is_armed) {
                    waiter.doorbell().disarm();
                }
                if let Found::Done(output) = found {
                    return output;
                }
            }
        }
    }
}
