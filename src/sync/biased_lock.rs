//! A lock that costs its owner no atomic read-modify-write and no fence, and a rare visitor a
//! system call.
//!
//! The owner raises `inside` and reads `signal`; the visitor raises `signal` and reads `inside`.
//! An asymmetric fence between the two steps makes at least one of them see the other. An owner
//! that sees a signal queues on the mutex, which a visitor holds for its whole visit.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::NonNull;

use super::primitives::{
    Arc, AtomicBool, AtomicU8, Mutex, Ordering, UnsafeCell, has_heavy_fence, heavy_fence,
    light_fence, lock,
};

/// No visitor has come since the owner last entered.
const OPEN: u8 = 0;
/// As `OPEN`, on a system without the heavy fence: the owner always takes the mutex.
const GUARDED: u8 = 1;
const KNOCKED: u8 = 2;
const DESERTED: u8 = 3;

/// In this order: a load of `signal` stalls behind the store to `inside` if they share a word.
#[repr(C)]
struct Gate<T> {
    inside: AtomicBool,
    visits: Mutex<()>,
    /// Written only under `visits`.
    signal: AtomicU8,
    /// What the owner resets `signal` to.
    resting: u8,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol above lets one thread at a time reach `value`.
unsafe impl<T: Send> Sync for Gate<T> {}

/// The side that enters often. It is not `Sync`, so one thread at a time has it.
pub(crate) struct Owner<T>(Arc<Gate<T>>, PhantomData<Cell<()>>);

/// The owner's entrance, as a plain pointer.
pub(crate) struct OwnerPtr<T>(NonNull<Gate<T>>);

impl<T> Clone for OwnerPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for OwnerPtr<T> {}

pub(crate) struct RemoteSide<T>(Arc<Gate<T>>);

/// What the visitor has done since the owner last heard from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    None,
    /// It came, and may have found the owner inside.
    Requested,
    /// It has stopped coming, until the owner asks it back.
    Parked,
}

/// The visitor starts out as having deserted.
pub(crate) fn new<T>(value: T) -> (Owner<T>, RemoteSide<T>) {
    let gate = Arc::new(Gate {
        inside: AtomicBool::new(false),
        signal: AtomicU8::new(DESERTED),
        resting: if has_heavy_fence() { OPEN } else { GUARDED },
        value: UnsafeCell::new(value),
        visits: Mutex::new(()),
    });
    (Owner(gate.clone(), PhantomData), RemoteSide(gate))
}

struct Leave<'a>(&'a AtomicBool);

impl Drop for Leave<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: a visitor that sees the owner outside sees what it did inside.
        self.0.store(false, Ordering::Release);
    }
}

impl<T> Owner<T> {
    #[inline(always)]
    pub fn is_inside(&self) -> bool {
        // Relaxed: only the owner writes it.
        self.0.inside.load(Ordering::Relaxed)
    }

    /// Runs `f` on the value, or returns `None` if called from within `f`. Signal is used up only
    /// if `listen` is set; otherwise the next entry hears it again.
    #[inline(always)]
    pub fn enter<R>(&self, listen: bool, f: impl FnOnce(&mut T, Signal) -> R) -> Option<R> {
        // SAFETY: this is the owner.
        unsafe { self.as_ptr().enter(listen, f) }
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> OwnerPtr<T> {
        OwnerPtr(NonNull::from(&*self.0))
    }
}

impl<T> OwnerPtr<T> {
    /// As [`Owner::enter`].
    ///
    /// # Safety
    /// The owner is alive, and the calling thread has it.
    #[inline(always)]
    pub unsafe fn enter<R>(self, listen: bool, f: impl FnOnce(&mut T, Signal) -> R) -> Option<R> {
        // SAFETY: the owner keeps the gate alive.
        let gate = unsafe { self.0.as_ref() };
        // Relaxed: only the owner writes it.
        if gate.inside.load(Ordering::Relaxed) {
            return None;
        }
        // Relaxed, both: the fence orders them, and after any visit the mutex orders the value.
        gate.inside.store(true, Ordering::Relaxed);
        let _leave = Leave(&gate.inside);
        light_fence();
        let open = gate.signal.load(Ordering::Relaxed) == OPEN;
        let news = if open { Signal::None } else { gate.wait_out_visit(listen) };
        // SAFETY: no visit is under way, and a new one would see `inside` and keep out.
        Some(gate.value.with_mut(|value| f(unsafe { &mut *value }, news)))
    }
}

impl<T> Gate<T> {
    #[cold]
    #[inline(never)]
    fn wait_out_visit(&self, listen: bool) -> Signal {
        let _visits = lock(&self.visits);
        // Relaxed, both: under the mutex.
        let signal = self.signal.load(Ordering::Relaxed);
        if listen {
            self.signal.store(self.resting, Ordering::Relaxed);
        }
        match signal {
            KNOCKED => Signal::Requested,
            DESERTED => Signal::Parked,
            _ => Signal::None,
        }
    }
}

impl<T> RemoteSide<T> {
    /// Runs `f` on the value, unless the owner is inside. If `f` runs and `desert` is set, the
    /// owner will hear [`Signal::Parked`]; otherwise it will hear [`Signal::Requested`].
    pub fn try_enter<R>(&self, desert: bool, f: impl FnOnce(&mut T) -> R) -> Option<R> {
        let gate = &*self.0;
        let _visits = lock(&gate.visits);
        // Relaxed: under the mutex, and ordered against `inside` by the fence. Any signal but
        // `OPEN` already sends the owner through the mutex.
        if gate.signal.swap(KNOCKED, Ordering::Relaxed) == OPEN {
            heavy_fence();
        }
        // Acquire: pairs with `Leave`.
        if gate.inside.load(Ordering::Acquire) {
            return None;
        }
        if desert {
            gate.signal.store(DESERTED, Ordering::Relaxed);
        }
        // SAFETY: the owner is outside, and on entering will see the signal and wait for the mutex.
        Some(gate.value.with_mut(|value| f(unsafe { &mut *value })))
    }

    pub fn is_parked(&self) -> bool {
        // Relaxed: a hint. The owner wakes the visitor after changing it.
        self.0.signal.load(Ordering::Relaxed) == DESERTED
    }
}
