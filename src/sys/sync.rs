//! Futexes, `membarrier`, and locking a mutex that may be poisoned.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, futex, membarrier};

/// Locks a mutex whose data stays valid if a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sleeps for at most `limit` if `word` holds `expected`. It may return early. The word may be in
/// shared memory.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let limit = futex::Timespec::try_from(limit).ok();
    // Every error (the word changed, a signal, the time limit) means "look again".
    let _ = futex::wait(word, futex::Flags::empty(), expected, limit.as_ref());
}

/// Wakes one thread that sleeps on `word`.
pub(crate) fn futex_wake(word: &AtomicU32) {
    futex::wake(word, futex::Flags::empty(), 1).expect("a futex word is mapped and aligned");
}

/// Wakes all threads that sleep on `word`.
pub(crate) fn futex_wake_all(word: &AtomicU32) {
    futex::wake(word, futex::Flags::empty(), i32::MAX as u32)
        .expect("a futex word is mapped and aligned");
}

/// Returns true if [`heavy_fence`] works: a container may forbid `membarrier`.
pub(crate) fn has_heavy_fence() -> bool {
    static REGISTERED: LazyLock<bool> =
        LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());
    *REGISTERED
}

/// Pairs with [`heavy_fence`] as two sequentially consistent fences would, at no cost.
#[inline(always)]
pub(crate) fn light_fence() {
    std::sync::atomic::compiler_fence(Ordering::SeqCst);
}

/// Makes every running thread of this process execute a full fence.
pub(crate) fn heavy_fence() {
    membarrier(MembarrierCommand::PrivateExpedited).expect("membarrier was registered");
}
