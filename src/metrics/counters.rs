//! A counter that costs its thread no atomic read-modify-write.

use std::sync::atomic::{AtomicU64, Ordering};

/// A number that one thread at a time adds to, and any may read. Relaxed: it guards nothing.
#[derive(Default)]
pub(crate) struct RelaxedCounter(AtomicU64);

impl RelaxedCounter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Ordering::Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
