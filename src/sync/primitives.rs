//! The atomics, locks, fences and futexes that the lock-free code is built on.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering, fence};
pub(crate) use std::sync::{Arc, Mutex};

pub(crate) use crate::platform::parking::{futex_wait, futex_wake, futex_wake_all};
pub(crate) use crate::sys::sync::{has_heavy_fence, heavy_fence, light_fence, lock};

/// `std`'s cell, with the interface of loom's.
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline(always)]
    pub fn with_mut<R>(&self, f: impl FnOnce(*mut T) -> R) -> R {
        f(self.0.get())
    }
}
