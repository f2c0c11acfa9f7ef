//! The ways in which a thread gives up its CPU, or in a simulation its turn.

use std::pin::pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use super::simulation::{self, Event};
use crate::sys::sync::{self, lock};

fn futex(word: &AtomicU32) -> Event {
    Event::Futex(word.as_ptr().addr())
}

/// Sleeps for at most `limit` if `word` holds `expected`. It may return early. The word may be in
/// shared memory.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, limit: Duration) {
    match simulation::current() {
        None => sync::futex_wait(word, expected, limit),
        // Relaxed: passing the turn orders all of a simulation's threads.
        Some(me) if word.load(Ordering::Relaxed) == expected => me.block(futex(word), Some(limit)),
        Some(_) => {}
    }
}

/// Wakes one thread that sleeps on `word`.
pub(crate) fn futex_wake(word: &AtomicU32) {
    simulation::current().map_or_else(|| sync::futex_wake(word), |me| me.wake(futex(word), 1));
}

/// Wakes all threads that sleep on `word`.
pub(crate) fn futex_wake_all(word: &AtomicU32) {
    simulation::current()
        .map_or_else(|| sync::futex_wake_all(word), |me| me.wake(futex(word), usize::MAX));
}

pub(crate) fn park() {
    simulation::current().map_or_else(thread::park, |me| me.park(None));
}

pub(crate) fn park_timeout(limit: Duration) {
    simulation::current().map_or_else(|| thread::park_timeout(limit), |me| me.park(Some(limit)));
}

pub(crate) fn unpark(thread: &Thread) {
    simulation::current().map_or_else(|| thread.unpark(), |me| me.unpark(thread));
}

/// Parks the calling thread until `future` is ready.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    struct Unparker(Thread);
    impl Wake for Unparker {
        fn wake(self: Arc<Self>) {
            unpark(&self.0);
        }
    }

    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unparker(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => park(),
        }
    }
}

pub(crate) fn sleep(time: Duration) {
    simulation::current()
        .map_or_else(|| thread::sleep(time), |me| me.block(Event::Timeout, Some(time)));
}

pub(crate) fn yield_now() {
    simulation::current().map_or_else(thread::yield_now, |me| me.yield_now());
}

/// A condition variable that works in a simulation too.
#[derive(Default)]
pub(crate) struct Condvar(std::sync::Condvar);

impl Condvar {
    /// Unlocks `guard`, which is of `mutex`, until it is notified or for at most `limit`. It may
    /// return early.
    pub fn wait<'a, T>(
        &self,
        mutex: &'a Mutex<T>,
        guard: MutexGuard<'a, T>,
        limit: Duration,
    ) -> MutexGuard<'a, T> {
        let Some(me) = simulation::current() else {
            return self.0.wait_timeout(guard, limit).unwrap_or_else(|error| error.into_inner()).0;
        };
        drop(guard);
        me.block(self.event(), Some(limit));
        lock(mutex)
    }

    /// Waits until `take` finds something in the value of `mutex`, and returns that.
    pub fn wait_for<T, R>(&self, mutex: &Mutex<T>, mut take: impl FnMut(&mut T) -> Option<R>) -> R {
        let mut guard = lock(mutex);
        loop {
            match take(&mut guard) {
                Some(found) => return found,
                None => guard = self.wait(mutex, guard, Duration::MAX),
            }
        }
    }

    pub fn notify_one(&self) {
        simulation::current().map_or_else(|| self.0.notify_one(), |me| me.wake(self.event(), 1));
    }

    pub fn notify_all(&self) {
        simulation::current()
            .map_or_else(|| self.0.notify_all(), |me| me.wake(self.event(), usize::MAX));
    }

    fn event(&self) -> Event {
        Event::Futex((&raw const self.0).addr())
    }
}
