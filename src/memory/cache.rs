//! Size classes, and each worker's own stock of free blocks. Neither takes a lock or an atomic.

use std::cell::RefCell;
use std::sync::Arc;

use super::block::{ALIGNMENT, Allocator, Claim};
use super::heap::Purpose;

const LARGEST_CACHED: usize = 256 << 10;
const CLASSES: usize = class_of(LARGEST_CACHED).0 + 1;
const CACHE_BYTES: usize = 2 << 20;
const PAGE: usize = 4096;

struct Cache {
    allocator: Allocator,
    classes: [Vec<Claim>; CLASSES],
    bytes: usize,
}

thread_local! {
    static CACHE: RefCell<Option<Box<Cache>>> = const { RefCell::new(None) };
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
    if len <= LARGEST_CACHED {
        class_of(len).1
    } else {
        len.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX)
    }
}

#[inline]
pub(super) fn take(allocator: &Allocator, len: usize) -> Option<Claim> {
    let take = |cache: &RefCell<Option<Box<Cache>>>| {
        let mut cache = cache.borrow_mut();
        let is_ours = |cache: &&mut Cache| {
            Arc::ptr_eq(&cache.allocator.memory, &allocator.memory)
                && cache.allocator.zone == allocator.zone
        };
        let cache = cache.as_deref_mut().filter(is_ours)?;
        let claim = cache.classes.get_mut(class_of(len.min(2 * LARGEST_CACHED)).0)?.pop()?;
        cache.bytes -= claim.place.size;
        Some(claim)
    };
    CACHE.try_with(take).ok()?
}

#[inline]
pub(super) fn keep_or_free(claim: Claim) {
    let mut claim = Some(claim);
    // During the thread's exit there is no cache.
    let _ = CACHE.try_with(|cache| {
        if let Some(cache) = cache.borrow_mut().as_deref_mut()
            && let Some(claim) = claim.take_if(|claim| cache.wants(claim))
        {
            cache.bytes += claim.place.size;
            cache.classes[class_of(claim.place.size).0].push(claim);
        }
    });
    claim.into_iter().for_each(Claim::free);
}

/// Frees what the calling thread has cached.
pub(super) fn empty() {
    let _ = CACHE.try_with(|cache| cache.borrow_mut().iter_mut().for_each(|cache| cache.empty()));
}

impl Cache {
    #[inline]
    fn wants(&self, Claim { place, memory, .. }: &Claim) -> bool {
        Arc::ptr_eq(memory, &self.allocator.memory)
            && (place.owner, place.purpose, place.zone)
                == (memory.own, Purpose::Buffers as u16, self.allocator.zone)
            && place.size <= LARGEST_CACHED
            && self.bytes + place.size <= CACHE_BYTES
    }

    fn empty(&mut self) {
        self.classes.iter_mut().flat_map(|class| class.drain(..)).for_each(Claim::free);
        self.bytes = 0;
    }
}

/// The calling thread has a cache while this lives. It holds the cache of an outer runtime.
pub(super) struct Installed(Option<Box<Cache>>);

impl Installed {
    pub fn new(allocator: &Allocator) -> Self {
        let cache = Cache {
            allocator: allocator.clone(),
            classes: [const { Vec::new() }; CLASSES],
            bytes: 0,
        };
        Self(CACHE.replace(Some(Box::new(cache))))
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        empty();
        CACHE.set(self.0.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_dense_and_each_size_is_its_own_class() {
        let mut last = (0, ALIGNMENT);
        for len in 1..=LARGEST_CACHED {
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
        assert_eq!(class_of(LARGEST_CACHED + 1).0, CLASSES);
    }
}
