//! Atomic operations on the integers of a region.

use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use super::region::Region;
use super::table::region_table;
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

/// An atomic operation, with its operands.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum AtomicOp<T> {
    FetchAdd(T),
    CompareSwap { expected: T, new: T },
}

impl<T: Atomic> AtomicOp<T> {
    /// Applies the operation to the item at the byte `at`, and returns the item's previous value.
    /// It is SeqCst, so that programs can build locks and flags on it.
    #[inline]
    fn apply(self, access: &Access<'_>, at: usize) -> Option<T> {
        use bytemuck::cast;
        macro_rules! on {
            ($word:expr) => {
                cast(match self {
                    Self::FetchAdd(value) => $word.fetch_add(cast(value), SeqCst),
                    Self::CompareSwap { expected, new } => $word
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
/// A region's atomic operations are atomic with each other over any mix of transports, since the
/// processors of the owner's host do them all: the owner's service thread acts for other hosts.
/// They are not atomic with a `put`.
impl<T: Atomic> Region<T> {
    /// Adds to the item at `index`, wrapping, and gives its previous value.
    pub fn fetch_add(self, w: &Worker, index: usize, value: T) -> Reply<T> {
        self.atomic(w, index, AtomicOp::FetchAdd(value))
    }

    /// Sets the item at `index` to `new` if it is `expected`, and gives its previous value either way.
    pub fn compare_swap(self, w: &Worker, index: usize, expected: T, new: T) -> Reply<T> {
        self.atomic(w, index, AtomicOp::CompareSwap { expected, new })
    }

    /// Applies `op` on shared memory, or else has the owner's service thread apply it.
    #[inline]
    fn atomic(self, w: &Worker, index: usize, op: AtomicOp<T>) -> Reply<T> {
        bound_finished_accesses(w, size_of::<T>());
        match self.byte_offset(index, 1).and_then(|at| Ok((at, self.shared_access(w)?))) {
            Ok((at, Some(access))) => Reply::ready_plain(w, self.or_closed(op.apply(&access, at))),
            Ok((at, None)) => {
                let apply = |w: &Worker, (region, at, op): (Self, usize, AtomicOp<T>)| {
                    region.or_closed(
                        region_table(w).access(region.id).and_then(|access| op.apply(&access, at)),
                    )
                };
                self.call_service(w, apply, (self, at, op))
            }
            Err(error) => Reply::ready(w, Err(error)),
        }
    }
}
