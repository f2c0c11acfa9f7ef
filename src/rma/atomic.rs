//! Atomic operations on the integers of a region.

use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use super::region::Region;
use super::table::regions;
use crate::call::{Reply, Wire, bound_finished_accesses};
use crate::memory::Access;
use crate::worker::Worker;

/// An integer that a [`Region`] can change atomically: `u32`, `i32`, `u64` or `i64`. It is sealed.
pub trait Atomic: Pod + Wire + sealed::Atomic {}

mod sealed {
    pub trait Atomic {}
}

macro_rules! atomics {
    ($($integer:ty)*) => {$(
        impl sealed::Atomic for $integer {}
        impl Atomic for $integer {}
    )*};
}
atomics!(u32 i32 u64 i64);

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Change<T> {
    Add(T),
    Swap { expected: T, new: T },
}

impl<T: Atomic> Change<T> {
    /// Returns the value before. SeqCst, so that programs can build locks and flags on it.
    #[inline]
    fn apply(self, access: &Access<'_>, at: usize) -> Option<T> {
        use bytemuck::cast;
        macro_rules! on {
            ($word:expr) => {
                cast(match self {
                    Self::Add(value) => $word.fetch_add(cast(value), SeqCst),
                    Self::Swap { expected, new } => $word
                        .compare_exchange(cast(expected), cast(new), SeqCst, SeqCst)
                        .unwrap_or_else(|found| found),
                })
            };
        }
        Some(if size_of::<T>() == 8 { on!(access.word64(at)?) } else { on!(access.word32(at)?) })
    }
}

/// # Atomics
///
/// The processors of the owner's host do all of them, for other hosts on its service thread, so they
/// are atomic with each other over any mix of transports. They are not atomic with a `put`.
impl<T: Atomic> Region<T> {
    /// Adds to the item at `index`, wrapping, and gives its value before.
    pub fn fetch_add(self, w: &Worker, index: usize, value: T) -> Reply<T> {
        self.change(w, index, Change::Add(value))
    }

    /// Makes the item at `index` `new` if it is `expected`, and gives its value before either way.
    pub fn compare_swap(self, w: &Worker, index: usize, expected: T, new: T) -> Reply<T> {
        self.change(w, index, Change::Swap { expected, new })
    }

    #[inline]
    fn change(self, w: &Worker, index: usize, change: Change<T>) -> Reply<T> {
        bound_finished_accesses(w, size_of::<T>());
        match self.locate(index, 1).and_then(|at| Ok((at, self.shared_access(w)?))) {
            Ok((at, Some(access))) => Reply::ready_plain(w, self.check(change.apply(&access, at))),
            Ok((at, None)) => {
                let apply = |w: &Worker, (region, at, change): (Self, usize, Change<T>)| {
                    region.check(
                        regions(w).access(region.id).and_then(|access| change.apply(&access, at)),
                    )
                };
                self.ask(w, apply, (self, at, change))
            }
            Err(error) => Reply::ready(w, Err(error)),
        }
    }
}
