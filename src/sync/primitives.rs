//! The atomics, locks, fences and futexes that the lock-free code is built on.
//!
//! In unit tests built with `--cfg loom`, they are loom's, which try every interleaving and every
//! stale read that the memory model allows. Only the tests in modules named `models` can run in that
//! build, since loom's atomics cannot lie in a mapping. `cargo test --test loom` builds and runs them.

#[cfg(all(test, loom))]
pub(crate) use modelled::*;
#[cfg(not(all(test, loom)))]
pub(crate) use native::*;

#[cfg(not(all(test, loom)))]
mod native {
    pub(crate) use std::sync::atomic::{
        AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering, fence,
    };
    pub(crate) use std::sync::{Arc, Mutex};

    pub(crate) use crate::platform::parking::{futex_wait, futex_wake, futex_wake_all};
    pub(crate) use crate::sys::sync::{has_heavy_fence, heavy_fence, light_fence, lock};

    /// `std`'s cell, with the interface of loom's.
    pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub fn new(value: T) -> Self {
            Self(value.into())
        }

        #[inline(always)]
        pub fn with_mut<R>(&self, f: impl FnOnce(*mut T) -> R) -> R {
            f(self.0.get())
        }
    }
}

#[cfg(all(test, loom))]
mod modelled {
    use std::cell::Cell;
    pub(crate) use std::sync::Arc;
    use std::time::Duration;

    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::Mutex;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering, fence};
    use loom::sync::{Condvar, MutexGuard};

    /// Loom's atomic, with each store made a swap. Loom lets a swap overwrite a concurrent store that
    /// it did not read, which the memory model forbids, and which would lose a doorbell's arming.
    #[derive(Default)]
    pub(crate) struct AtomicU32(loom::sync::atomic::AtomicU32);

    impl AtomicU32 {
        pub fn new(value: u32) -> Self {
            Self(value.into())
        }

        pub fn store(&self, value: u32, order: Ordering) {
            self.0.swap(value, order);
        }
    }

    impl std::ops::Deref for AtomicU32 {
        type Target = loom::sync::atomic::AtomicU32;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    loom::lazy_static! {
        /// The kernel's queue of sleepers. It checks the word and queues the sleeper under one lock.
        static ref KERNEL: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
    }

    thread_local! {
        /// Whether the model's system has `membarrier`.
        pub(crate) static HAS_HEAVY_FENCE: Cell<bool> = const { Cell::new(true) };
    }

    pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    /// Sleeps with no time limit, so that a lost wake-up is a deadlock, which loom reports.
    pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, _: Duration) {
        let mut queue = lock(&KERNEL.0);
        while word.load(Ordering::Relaxed) == expected {
            queue = KERNEL.1.wait(queue).unwrap();
        }
    }

    pub(crate) fn futex_wake_all(_: &AtomicU32) {
        let _queue = lock(&KERNEL.0);
        KERNEL.1.notify_all();
    }

    pub(crate) use futex_wake_all as futex_wake;

    pub(crate) fn has_heavy_fence() -> bool {
        HAS_HEAVY_FENCE.get()
    }

    /// Acts as the full fence that `membarrier` turns it into. Without that call it is nothing.
    pub(crate) fn light_fence() {
        if has_heavy_fence() {
            fence(Ordering::SeqCst);
        }
    }

    pub(crate) fn heavy_fence() {
        assert!(has_heavy_fence());
        fence(Ordering::SeqCst);
    }
}
