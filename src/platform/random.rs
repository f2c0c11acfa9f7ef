//! Random numbers, for names that must differ between jobs.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

/// Returns a number that no other call, in any process, is likely to return.
pub(crate) fn nonce() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}
