//! Counts the accesses to an exposed region, and shuts out new ones when it is released.

use super::primitives::{AtomicU64, Ordering};

const USERS: u64 = u32::MAX as u64;

/// A word, zero at first: the generation of the region (zero while there is none), then the number
/// of accesses under way.
#[derive(Clone, Copy)]
pub(crate) struct AccessCount<'a>(pub &'a AtomicU64);

impl AccessCount<'_> {
    /// It must be closed and empty, and `generation` not zero.
    pub fn open(self, generation: u32) {
        // Release: who enters sees the region's description and its contents.
        self.0.store(u64::from(generation) << 32, Ordering::Release);
    }

    #[inline]
    pub fn enter(self, generation: u32) -> bool {
        let admit = |word: u64| {
            (generation != 0 && word >> 32 == u64::from(generation)).then_some(word + 1)
        };
        // Acquire: pairs with `open`. Relaxed on failure: nothing is touched.
        self.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, admit).is_ok()
    }

    #[inline]
    pub fn leave(self) {
        // Release: the access comes before whatever follows `is_empty`.
        self.0.fetch_sub(1, Ordering::Release);
    }

    pub fn close(self) {
        // Relaxed: all changes of one word have one order, and `is_empty` does the acquiring.
        self.0.fetch_and(USERS, Ordering::Relaxed);
    }

    /// Closed, with no access left.
    pub fn is_empty(self) -> bool {
        // Acquire: pairs with `leave`.
        self.0.load(Ordering::Acquire) == 0
    }
}
