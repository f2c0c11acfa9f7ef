//! Each worker's cache of free blocks, by size class.
//!
//! A cache is behind a biased lock. Its worker enters with no atomic read-modify-write, and another
//! thread can still empty the cache while the worker computes or sleeps.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;

use super::extent::Extent;
use super::heap::Purpose;
use super::host::HostMemory;
use super::reclaim::Reclaimers;
use super::size_class::{CLASSES, MAX_CLASS_BYTES, class_of};
use crate::platform::parking;
use crate::sync::biased_lock::{self, Owner, OwnerPtr, RemoteSide};

const MAX_CACHE_BYTES: usize = 2 << 20;

/// The free blocks that one thread keeps of one zone of the heap for buffers.
struct Cache {
    memory: Arc<HostMemory>,
    zone: u8,
    classes: [Vec<Extent>; CLASSES],
    bytes: usize,
}

thread_local! {
    /// The cache of the innermost `with` on this thread.
    static CACHE: Cell<Option<OwnerPtr<Cache>>> = const { Cell::new(None) };
}

/// Runs `f` on the calling thread's cache, if it has one.
#[inline(always)]
fn enter<R>(f: impl FnOnce(&mut Cache) -> R) -> Option<R> {
    // Unlike `LocalKey::get`, this is always inlined.
    let owner = CACHE.try_with(Cell::get).ok()??;
    // SAFETY: `CACHE` is set only while an `Installed` on this thread's stack holds the owner.
    unsafe { owner.enter(true, |cache, _| f(cache)) }
}

/// Takes an extent for `len` bytes from the calling thread's cache, if that caches this zone of
/// `memory`.
///
/// `zone` is a reference so that it is loaded inside the lock, and needs no register until then.
#[inline]
pub(super) fn take(memory: &Arc<HostMemory>, zone: &u8, len: usize) -> Option<Extent> {
    enter(|cache| {
        let class = cache.classes.get_mut(class_of(len.min(2 * MAX_CLASS_BYTES)).0)?;
        if !Arc::ptr_eq(&cache.memory, memory) || cache.zone != *zone {
            return None;
        }
        let extent = class.pop()?;
        cache.bytes -= extent.location.size;
        Some(extent)
    })?
}

/// Puts an extent in the calling thread's cache, or returns it to its heap if the cache does not
/// accept it.
#[inline]
pub(super) fn keep_or_free(extent: Extent) {
    let mut extent = Some(extent);
    enter(|cache| {
        if let Some(extent) = extent.take_if(|extent| cache.accepts(extent)) {
            cache.bytes += extent.location.size;
            cache.classes[class_of(extent.location.size).0].push(extent);
        }
    });
    extent.into_iter().for_each(Extent::free);
}

/// Runs `f` with a cache for one zone of `memory` on the calling thread.
pub(super) fn with<R>(memory: &Arc<HostMemory>, zone: u8, f: impl FnOnce() -> R) -> R {
    let classes = [const { Vec::new() }; CLASSES];
    let (owner, remote) =
        biased_lock::new(Cache { memory: memory.clone(), zone, classes, bytes: 0 });
    let reclaimers = &memory.reclaimers;
    let key = reclaimers.add(move || reclaim(&remote));
    let _installed =
        Installed { outer: CACHE.replace(Some(owner.as_ptr())), owner, reclaimers, key };
    f()
}

/// Frees all the blocks of a cache, from any thread.
fn reclaim(cache: &RemoteSide<Cache>) {
    // The owner holds the lock only for one push or pop, so this wait is short.
    loop {
        match cache.try_enter(false, Cache::take_all) {
            Some(extents) => break extents.into_iter().for_each(Extent::free),
            None => parking::yield_now(),
        }
    }
}

impl Cache {
    #[inline]
    fn accepts(&self, Extent { location, memory, .. }: &Extent) -> bool {
        Arc::ptr_eq(memory, &self.memory)
            && (location.owner, location.purpose, location.zone)
                == (memory.own, Purpose::Buffers as u8, self.zone)
            && location.size <= MAX_CLASS_BYTES
            && self.bytes + location.size <= MAX_CACHE_BYTES
    }

    fn take_all(&mut self) -> Vec<Extent> {
        self.bytes = 0;
        self.classes.iter_mut().flat_map(|class| class.drain(..)).collect()
    }
}

/// A guard that keeps a cache installed on the calling thread.
struct Installed<'a> {
    owner: Owner<Cache>,
    /// The cache of an outer runtime, which is restored on drop.
    outer: Option<OwnerPtr<Cache>>,
    reclaimers: &'a Reclaimers,
    key: usize,
}

impl Drop for Installed<'_> {
    fn drop(&mut self) {
        CACHE.set(self.outer);
        self.reclaimers.remove(self.key, || {
            let extents = self.owner.enter(true, |cache, _| cache.take_all());
            extents.into_iter().flatten().for_each(Extent::free);
        });
    }
}
