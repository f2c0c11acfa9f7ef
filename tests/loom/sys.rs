//! Stands where the product's `sys` does.

pub mod copy {
    pub fn prefetch_for_write(_: *const u8) {}
}

pub mod sync {
    use std::cell::Cell;
    pub use std::sync::Arc;
    use std::time::Duration;

    pub use loom::cell::UnsafeCell;
    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering, fence};
    use loom::sync::{Condvar, MutexGuard};

    loom::lazy_static! {
        /// The kernel checks the word and queues the sleeper under one lock.
        static ref KERNEL: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
    }

    thread_local! {
        pub static HEAVY_FENCE_WORKS: Cell<bool> = const { Cell::new(true) };
    }

    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub fn futex_wait(word: &AtomicU32, expected: u32, _: Duration) {
        let mut queue = lock(&KERNEL.0);
        while word.load(Ordering::Relaxed) == expected {
            queue = KERNEL.1.wait(queue).unwrap();
        }
    }

    pub fn futex_wake(_: &AtomicU32) {
        let _queue = lock(&KERNEL.0);
        KERNEL.1.notify_all();
    }

    pub fn has_heavy_fence() -> bool {
        HEAVY_FENCE_WORKS.get()
    }

    /// `membarrier` turns it into a full fence; without that call it is nothing.
    pub fn light_fence() {
        if has_heavy_fence() {
            fence(Ordering::SeqCst);
        }
    }

    pub fn heavy_fence() {
        assert!(has_heavy_fence());
        fence(Ordering::SeqCst);
    }
}
