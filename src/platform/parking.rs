//! The ways in which a thread gives up its CPU.
//!
//! These wrap `std`'s functions, since the lint that bans those in the upper layers sees through a
//! re-export.

use std::thread;
use std::time::Duration;

pub(crate) use crate::sys::sync::{futex_wait, futex_wake, futex_wake_all};

#[inline]
pub(crate) fn park() {
    thread::park();
}

#[inline]
pub(crate) fn park_timeout(timeout: Duration) {
    thread::park_timeout(timeout);
}

#[inline]
pub(crate) fn sleep(duration: Duration) {
    thread::sleep(duration);
}

#[inline]
pub(crate) fn yield_now() {
    thread::yield_now();
}
