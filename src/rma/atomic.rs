//! Atomic operations on the integers of a region.

use bytemuck::Pod;

use super::direct::Direct;
use super::region::Region;
use super::table::region_table;
use crate::call::{Reply, Wire, bound_finished_accesses, decode_value};
use crate::memory::AtomicOp;
use crate::transport::Operation;
use crate::worker::Worker;

/// An integer that a [`Region`] can change atomically: `u32`, `i32`, `u64` or `i64`. It is sealed.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
/// let own = w.expose(w.buffer_from(&[0i32])?)?;
/// let counter = w.broadcast(0, Some(own.region()))?;
/// assert!(counter.fetch_add(w, 0, -1).wait()? > -3);
/// w.barrier()?;
/// # Ok(()) }).unwrap();
/// ```
pub trait Atomic: Pod + Wire + sealed::Atomic {}

mod sealed {
    pub trait Atomic {
        /// The integer as the low bits of a word.
        fn to_word(self) -> u64;

        fn from_word(word: u64) -> Self;
    }
}

macro_rules! atomics {
    ($($integer:ty)*) => {$(
        impl sealed::Atomic for $integer {
            #[inline]
            fn to_word(self) -> u64 {
                self as u64
            }

            #[inline]
            fn from_word(word: u64) -> Self {
                word as Self
            }
        }
        impl Atomic for $integer {}
    )*};
}
atomics!(u32 i32 u64 i64);

/// # Atomics
///
/// A region's atomic operations are atomic with each other over any mix of transports, since the
/// processors of the owner's host do them all. They are not atomic with a `put`.
impl<T: Atomic> Region<T> {
    /// Adds to the item at `index`, wrapping, and gives its previous value.
    pub fn fetch_add(self, w: &Worker, index: usize, value: T) -> Reply<T> {
        self.atomic(w, index, AtomicOp::FetchAdd(value.to_word()))
    }

    /// Sets the item at `index` to `new` if it is `expected`, and gives its previous value either way.
    pub fn compare_swap(self, w: &Worker, index: usize, expected: T, new: T) -> Reply<T> {
        self.atomic(
            w,
            index,
            AtomicOp::CompareSwap { expected: expected.to_word(), new: new.to_word() },
        )
    }

    #[inline]
    fn atomic(self, w: &Worker, index: usize, op: AtomicOp) -> Reply<T> {
        bound_finished_accesses(w, size_of::<T>());
        match self.byte_offset(index, 1).and_then(|at| Ok((at, self.shared_access(w)?))) {
            Ok((at, Some(access))) => {
                let previous = access.apply(at, size_of::<T>(), op).map(T::from_word);
                drop(access);
                Reply::ready_plain(w, self.or_closed(previous))
            }
            Ok((at, None)) => self.atomic_remotely(w, at, op),
            Err(error) => Reply::ready(w, Err(error)),
        }
    }

    /// Sends `op` as a direct access, or if several are open in a batch to the owner's service thread.
    #[inline(never)]
    fn atomic_remotely(self, w: &Worker, at: usize, op: AtomicOp) -> Reply<T> {
        if let Some(direct) = Direct::new(w, self.owner(), self.id, at, size_of::<T>()) {
            return direct.request(Operation::Atomic(op), &[], |word, context| {
                decode_value(word, context).map(T::from_word)
            });
        }
        let apply = |w: &Worker, (region, at, op): (Self, usize, AtomicOp)| {
            let access = region_table(w).access(region.id);
            let previous = access.and_then(|access| access.apply(at, size_of::<T>(), op));
            region.or_closed(previous.map(T::from_word))
        };
        self.call_service(w, apply, (self, at, op))
    }
}
