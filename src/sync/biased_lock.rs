//! A biased lock: it costs its owner no atomic read-modify-write and no fence, and costs the remote
//! side, which enters rarely, a system call.
//!
//! The owner raises `inside` and reads `signal`; the remote side raises `signal` and reads `inside`.
//! An asymmetric fence between the two steps makes at least one of them see the other. An owner
//! that sees a signal queues on the mutex, which the remote side holds while it is inside.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::NonNull;

use super::primitives::{
    Arc, AtomicBool, AtomicU8, Mutex, Ordering, UnsafeCell, has_heavy_fence, heavy_fence,
    light_fence, lock,
};

/// The remote side has not tried to enter since the owner last cleared the signal.
const BIASED: u8 = 0;
/// Replaces `BIASED` on a system without the heavy fence, so that the owner always takes the mutex.
const UNBIASED: u8 = 1;
const REQUESTED: u8 = 2;
const PARKED: u8 = 3;

/// The lock and its value. The fields' order keeps `inside` and `signal` apart, because a load of
/// `signal` stalls behind the store to `inside` if they share a word.
#[repr(C)]
struct Shared<T> {
    inside: AtomicBool,
    mutex: Mutex<()>,
    /// One of the four constants above. It is written only under `mutex`.
    signal: AtomicU8,
    /// The value that the owner clears `signal` to.
    default_signal: u8,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol above lets one thread at a time reach `value`.
unsafe impl<T: Send> Sync for Shared<T> {}

/// The side that enters often. It is not `Sync`, so one thread at a time has it.
pub(crate) struct Owner<T>(Arc<Shared<T>>, PhantomData<Cell<()>>);

/// A plain pointer through which the owner can enter.
pub(crate) struct OwnerPtr<T>(NonNull<Shared<T>>);

impl<T> Clone for OwnerPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for OwnerPtr<T> {}

/// The side that enters rarely.
pub(crate) struct RemoteSide<T>(Arc<Shared<T>>);

/// What the remote side has done since the owner last cleared the signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    None,
    /// The remote side tried to enter, and may have found the owner inside.
    Requested,
    /// The remote side has stopped trying to enter, until the owner wakes it.
    Parked,
}

/// Makes a lock around `value`. The remote side starts out parked.
pub(crate) fn new<T>(value: T) -> (Owner<T>, RemoteSide<T>) {
    let shared = Arc::new(Shared {
        inside: AtomicBool::new(false),
        signal: AtomicU8::new(PARKED),
        default_signal: if has_heavy_fence() { BIASED } else { UNBIASED },
        value: UnsafeCell::new(value),
        mutex: Mutex::new(()),
    });
    (Owner(shared.clone(), PhantomData), RemoteSide(shared))
}

/// Lowers `inside` when the owner leaves, even by a panic.
struct ExitGuard<'a>(&'a AtomicBool);

impl Drop for ExitGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: a remote side that sees the owner outside sees what it did inside.
        self.0.store(false, Ordering::Release);
    }
}

impl<T> Owner<T> {
    #[inline(always)]
    pub fn is_inside(&self) -> bool {
        // Relaxed: only the owner writes it.
        self.0.inside.load(Ordering::Relaxed)
    }

    /// Runs `f` on the value, or returns `None` if called from within `f`. Without
    /// `clear_signal`, the next entry gets the same signal again.
    #[inline(always)]
    pub fn enter<R>(&self, clear_signal: bool, f: impl FnOnce(&mut T, Signal) -> R) -> Option<R> {
        // SAFETY: this is the owner.
        unsafe { self.as_ptr().enter(clear_signal, f) }
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> OwnerPtr<T> {
        OwnerPtr(NonNull::from(&*self.0))
    }
}

impl<T> OwnerPtr<T> {
    /// Enters the lock, as [`Owner::enter`] does.
    ///
    /// # Safety
    /// The owner is alive, and the calling thread has it.
    #[inline(always)]
    pub unsafe fn enter<R>(
        self,
        clear_signal: bool,
        f: impl FnOnce(&mut T, Signal) -> R,
    ) -> Option<R> {
        // SAFETY: the owner keeps the lock alive.
        let shared = unsafe { self.0.as_ref() };
        // Relaxed: only the owner writes it.
        if shared.inside.load(Ordering::Relaxed) {
            return None;
        }
        // Relaxed, both: the fence orders them, and after a remote entry the mutex orders the value.
        shared.inside.store(true, Ordering::Relaxed);
        let _exit = ExitGuard(&shared.inside);
        light_fence();
        let is_biased = shared.signal.load(Ordering::Relaxed) == BIASED;
        let signal = if is_biased { Signal::None } else { shared.enter_slow(clear_signal) };
        // SAFETY: the remote side is outside, and on trying to enter would see `inside` and keep out.
        Some(shared.value.with_mut(|value| f(unsafe { &mut *value }, signal)))
    }
}

impl<T> Shared<T> {
    /// Waits until the remote side is outside, and returns its signal.
    #[cold]
    #[inline(never)]
    fn enter_slow(&self, clear_signal: bool) -> Signal {
        let _guard = lock(&self.mutex);
        // Relaxed, both: under the mutex.
        let signal = self.signal.load(Ordering::Relaxed);
        if clear_signal {
            self.signal.store(self.default_signal, Ordering::Relaxed);
        }
        match signal {
            REQUESTED => Signal::Requested,
            PARKED => Signal::Parked,
            _ => Signal::None,
        }
    }
}

impl<T> RemoteSide<T> {
    /// Runs `f` on the value, unless the owner is inside. If `f` runs and `park` is set, the
    /// owner will get [`Signal::Parked`]; otherwise it will get [`Signal::Requested`].
    pub fn try_enter<R>(&self, park: bool, f: impl FnOnce(&mut T) -> R) -> Option<R> {
        let shared = &*self.0;
        let _guard = lock(&shared.mutex);
        // Relaxed: under the mutex, and ordered against `inside` by the fence. Any signal but
        // `BIASED` already sends the owner through the mutex.
        if shared.signal.swap(REQUESTED, Ordering::Relaxed) == BIASED {
            heavy_fence();
        }
        // Acquire: pairs with `ExitGuard`.
        if shared.inside.load(Ordering::Acquire) {
            return None;
        }
        if park {
            shared.signal.store(PARKED, Ordering::Relaxed);
        }
        // SAFETY: the owner is outside, and on entering will see the signal and wait for the mutex.
        Some(shared.value.with_mut(|value| f(unsafe { &mut *value })))
    }

    /// Returns true if the remote side has parked, and the owner has not cleared that signal since.
    pub fn is_parked(&self) -> bool {
        // Relaxed: a hint. The owner wakes the remote side after changing it.
        self.0.signal.load(Ordering::Relaxed) == PARKED
    }
}
