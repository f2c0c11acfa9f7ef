//! Run-down protection: counts the accesses to an exposed region, and refuses new ones once the
//! region is released.

use super::primitives::{AtomicU64, Ordering};

const COUNT_MASK: u64 = u32::MAX as u64;

/// A region's count of accesses, zero at first. High 32 bits: the region's generation, or zero while
/// it is closed. Low 32 bits: the number of accesses under way.
#[derive(Clone, Copy)]
pub(crate) struct AccessCount<'a>(pub &'a AtomicU64);

impl AccessCount<'_> {
    /// Admits accesses to `generation`, which is not zero. The count must be closed and empty.
    pub fn open(self, generation: u32) {
        // Release: a thread that enters sees the region's description and its contents.
        self.0.store(u64::from(generation) << 32, Ordering::Release);
    }

    /// Begins an access. Returns false unless the count is open for `generation`.
    #[inline]
    pub fn enter(self, generation: u32) -> bool {
        let admit = |word: u64| {
            (generation != 0 && word >> 32 == u64::from(generation)).then_some(word + 1)
        };
        // Acquire: pairs with `open`. Relaxed on failure: nothing is touched.
        self.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, admit).is_ok()
    }

    /// Ends an access.
    #[inline]
    pub fn leave(self) {
        // Release: the access comes before whatever follows `is_empty`.
        self.0.fetch_sub(1, Ordering::Release);
    }

    /// Refuses new accesses. Those under way go on.
    pub fn close(self) {
        // Relaxed: all changes of one word have one order, and `is_empty` does the acquiring.
        self.0.fetch_and(COUNT_MASK, Ordering::Relaxed);
    }

    /// Returns true if the count is closed and no access is left.
    pub fn is_empty(self) -> bool {
        // Acquire: pairs with `leave`.
        self.0.load(Ordering::Acquire) == 0
    }
}
