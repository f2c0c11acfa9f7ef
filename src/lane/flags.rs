//! The few words about a thread that its outbox, the flusher and the barrier act on.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::protocol::quiescence::Tally;

/// One thread's counts of work, its epoch, and the state of its outbox. They have a cache line to
/// themselves, and one more against the prefetcher.
#[repr(align(128))]
pub(crate) struct ThreadFlags {
    /// The two counts of work, which the thread alone writes. Release and Acquire: whoever sees a
    /// piece of work as finished sees the work that it started.
    started: AtomicU64,
    finished: AtomicU64,
    /// The same for sealed batches, under the outbox's lock: each finishes, and starts its calls.
    batched_calls: AtomicU64,
    batches: AtomicU64,
    /// Relaxed: the thread writes it before the calls that must carry it, and the outbox's lock orders
    /// those.
    epoch: AtomicU64,
    /// This and the next are Relaxed: the outbox's lock orders what depends on them.
    has_unsent: AtomicBool,
    is_blocked: AtomicBool,
}

impl ThreadFlags {
    pub fn new() -> Self {
        let (batched_calls, batches, epoch, has_unsent, is_blocked) = Default::default();
        let (started, finished) = (Tally::ORIGIN.into(), Tally::ORIGIN.into());
        Self { started, finished, batched_calls, batches, epoch, has_unsent, is_blocked }
    }

    /// Counts the start of a frame, a task, a callback or a promise, which a barrier then waits for.
    #[inline]
    pub fn start_work(&self) {
        add(&self.started, 1);
    }

    #[inline]
    pub fn finish_work(&self) {
        add(&self.finished, 1);
    }

    /// Counts routed calls as finished.
    #[inline]
    pub fn finish_calls(&self, calls: u64) {
        add(&self.finished, calls);
    }

    /// Counts a batch, which was one piece of work, as its calls. They finish on many threads.
    pub(super) fn count_batch(&self, calls: u64) {
        add(&self.batched_calls, calls);
        add(&self.batches, 1);
    }

    pub fn tally(&self) -> Tally {
        let sum = |a: &AtomicU64, b: &AtomicU64| {
            a.load(Ordering::Acquire).wrapping_add(b.load(Ordering::Acquire))
        };
        let finished = sum(&self.finished, &self.batches);
        Tally { started: sum(&self.started, &self.batched_calls), finished }
    }

    /// The number of collectives of the whole job that a worker has left. A service thread has the
    /// highest epoch that has reached it. A shared worker also follows its rank's workers.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn set_epoch(&self, epoch: u64) {
        self.epoch.store(epoch, Ordering::Relaxed);
    }

    /// As `set_epoch`, unless the epoch is higher already. Several threads may call it.
    pub fn raise_epoch(&self, epoch: u64) {
        self.epoch.fetch_max(epoch, Ordering::Relaxed);
    }

    /// Whether the outbox may hold anything.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.has_unsent.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn set_unsent(&self, has_unsent: bool) {
        self.has_unsent.store(has_unsent, Ordering::Relaxed);
    }

    /// Whether any lane is full: a frame waits for it, or its target has throttled it.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.is_blocked.load(Ordering::Relaxed)
    }

    pub(super) fn set_blocked(&self, is_blocked: bool) {
        self.is_blocked.store(is_blocked, Ordering::Relaxed);
    }
}

#[inline]
fn add(count: &AtomicU64, amount: u64) {
    count.store(count.load(Ordering::Relaxed).wrapping_add(amount), Ordering::Release);
}
