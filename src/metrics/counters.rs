//! A counter that costs its thread no atomic read-modify-write.

use std::ops::Index;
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

/// A counter for each thread of a small job, by its id, or one for all in a routed job.
#[derive(Default)]
pub(crate) struct PeerCounters {
    pub by_thread: Box<[RelaxedCounter]>,
    pub others: RelaxedCounter,
}

impl PeerCounters {
    pub fn new(threads: usize) -> Self {
        let by_thread = (0..threads).map(|_| RelaxedCounter::default()).collect();
        Self { by_thread, others: RelaxedCounter::default() }
    }

    pub fn total(&self) -> u64 {
        self.by_thread.iter().map(RelaxedCounter::get).fold(self.others.get(), u64::wrapping_add)
    }
}

impl Index<usize> for PeerCounters {
    type Output = RelaxedCounter;

    #[inline]
    fn index(&self, id: usize) -> &RelaxedCounter {
        self.by_thread.get(id).unwrap_or(&self.others)
    }
}
