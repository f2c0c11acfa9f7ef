//! The ways in which a thread gives up its CPU.

pub(crate) use std::thread::{park, park_timeout, sleep, yield_now};

pub(crate) use crate::sys::sync::{futex_wait, futex_wake, futex_wake_all};
