//! How a heap that is short of memory gets back the free blocks that threads have cached.

use std::sync::Mutex;

use slab::Slab;

use crate::sys::sync::lock;

/// A function that returns all the blocks of one cache to their heap.
type Reclaimer = Box<dyn Fn() + Send>;

/// The reclaimers of one rank's caches. The lock is held while cached blocks are on their way to a
/// heap, so that `run_all` misses none.
#[derive(Default)]
pub(super) struct Reclaimers(Mutex<Slab<Reclaimer>>);

impl Reclaimers {
    /// Adds a cache's reclaimer, and returns its key.
    pub fn add(&self, reclaimer: impl Fn() + Send + 'static) -> usize {
        lock(&self.0).insert(Box::new(reclaimer))
    }

    /// Removes a reclaimer, and runs `drain`, which empties its cache, before it unlocks.
    pub fn remove(&self, key: usize, drain: impl FnOnce()) {
        let mut reclaimers = lock(&self.0);
        drop(reclaimers.remove(key));
        drain();
    }

    /// Frees all cached blocks, whatever their threads are doing.
    pub fn run_all(&self) {
        lock(&self.0).iter().for_each(|(_, reclaimer)| reclaimer());
    }
}
