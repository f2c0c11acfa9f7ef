//! Size classes, and each worker's own stock of free blocks.
//!
//! A cache lies behind a gate. Its worker enters with no lock and no atomic read-modify-write, and
//! another thread can still empty it while the worker computes or sleeps.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use slab::Slab;

use super::block::{ALIGNMENT, Allocator, Claim};
use super::heap::Purpose;
use crate::sync::biased_lock::{self, Owner, OwnerPtr, RemoteSide};
use crate::sys::sync::lock;

const MAX_CACHED: usize = 256 << 10;
const CLASSES: usize = class_of(MAX_CACHED).0 + 1;
const CACHE_BYTES: usize = 2 << 20;
const PAGE: usize = 4096;

struct Cache {
    allocator: Allocator,
    classes: [Vec<Claim>; CLASSES],
    bytes: usize,
}

thread_local! {
    /// The cache of the innermost `with` on this thread.
    static CACHE: Cell<Option<OwnerPtr<Cache>>> = const { Cell::new(None) };
}

/// The class of a length from 1 up, and its size. Each doubling has four, so under a fifth is waste.
#[inline]
const fn class_of(len: usize) -> (usize, usize) {
    let lines = (len - 1) / ALIGNMENT;
    let shift = (lines | 4).ilog2() - 2;
    (4 * shift as usize + (lines >> shift), (((lines >> shift) + 1) << shift) * ALIGNMENT)
}

/// The size of the block that serves `len` bytes. An absurd length stays absurd.
pub(super) fn size_for(len: usize) -> usize {
    if len <= MAX_CACHED {
        class_of(len).1
    } else {
        len.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX)
    }
}

/// Runs `f` on the calling thread's cache, if it has one.
#[inline(always)]
fn enter<R>(f: impl FnOnce(&mut Cache) -> R) -> Option<R> {
    // Unlike `LocalKey::get`, this is always inlined.
    let door = CACHE.try_with(Cell::get).ok()??;
    // SAFETY: `CACHE` is set only while an `Installed` on this thread's stack holds the owner.
    unsafe { door.enter(true, |cache, _| f(cache)) }
}

#[inline]
pub(super) fn take(allocator: &Allocator, len: usize) -> Option<Claim> {
    enter(|cache| {
        let is_ours = Arc::ptr_eq(&cache.allocator.memory, &allocator.memory)
            && cache.allocator.zone == allocator.zone;
        let class = cache.classes.get_mut(class_of(len.min(2 * MAX_CACHED)).0);
        let claim = class.filter(|_| is_ours)?.pop()?;
        cache.bytes -= claim.place.size;
        Some(claim)
    })?
}

#[inline]
pub(super) fn keep_or_free(claim: Claim) {
    let mut claim = Some(claim);
    enter(|cache| {
        if let Some(claim) = claim.take_if(|claim| cache.wants(claim)) {
            cache.bytes += claim.place.size;
            cache.classes[class_of(claim.place.size).0].push(claim);
        }
    });
    claim.into_iter().for_each(Claim::free);
}

/// Runs `f` with a cache of the allocator's blocks on the calling thread.
pub(super) fn with<R>(allocator: &Allocator, f: impl FnOnce() -> R) -> R {
    let classes = [const { Vec::new() }; CLASSES];
    let (owner, visitor) =
        biased_lock::new(Cache { allocator: allocator.clone(), classes, bytes: 0 });
    let caches = &allocator.memory.caches;
    let key = lock(&caches.0).insert(visitor);
    let _installed = Installed { outer: CACHE.replace(Some(owner.as_ptr())), owner, caches, key };
    f()
}

impl Cache {
    #[inline]
    fn wants(&self, Claim { place, memory, .. }: &Claim) -> bool {
        Arc::ptr_eq(memory, &self.allocator.memory)
            && (place.owner, place.purpose, place.zone)
                == (memory.own, Purpose::Buffers as u8, self.allocator.zone)
            && place.size <= MAX_CACHED
            && self.bytes + place.size <= CACHE_BYTES
    }

    fn take_all(&mut self) -> Vec<Claim> {
        self.bytes = 0;
        self.classes.iter_mut().flat_map(|class| class.drain(..)).collect()
    }
}

/// The caches of one rank's threads. Its lock is held while their blocks are on the way to a heap,
/// so that `empty_all` misses none.
#[derive(Default)]
pub(super) struct Caches(Mutex<Slab<RemoteSide<Cache>>>);

impl Caches {
    /// Frees all cached blocks, whatever their threads are doing.
    pub fn empty_all(&self) {
        for (_, visitor) in lock(&self.0).iter() {
            // An owner is inside only for one push or pop.
            loop {
                match visitor.try_enter(false, Cache::take_all) {
                    Some(claims) => break claims.into_iter().for_each(Claim::free),
                    None => std::thread::yield_now(),
                }
            }
        }
    }
}

/// The calling thread has a cache while this lives.
struct Installed<'a> {
    owner: Owner<Cache>,
    /// The cache of an outer runtime.
    outer: Option<OwnerPtr<Cache>>,
    caches: &'a Caches,
    key: usize,
}

impl Drop for Installed<'_> {
    fn drop(&mut self) {
        CACHE.set(self.outer);
        let mut caches = lock(&self.caches.0);
        caches.remove(self.key);
        let claims = self.owner.enter(true, |cache, _| cache.take_all());
        claims.into_iter().flatten().for_each(Claim::free);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_dense_and_each_size_is_its_own_class() {
        let mut last = (0, ALIGNMENT);
        for len in 1..=MAX_CACHED {
            let (class, size) = class_of(len);
            assert!(
                size >= len
                    && size.is_multiple_of(ALIGNMENT)
                    && size - len < ALIGNMENT.max(size / 5)
            );
            assert_eq!(class_of(size), (class, size));
            assert_eq!(class, last.0 + usize::from(size > last.1));
            last = (class, size);
        }
        assert_eq!(class_of(MAX_CACHED + 1).0, CLASSES);
    }
}
