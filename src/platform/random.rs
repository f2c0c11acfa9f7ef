//! Random numbers, for names that must differ between jobs and for the seeds of hash tables.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

/// Returns a number that no other call, in any process, is likely to return.
pub(crate) fn nonce() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

/// A builder of hashers that has a random seed of its own. Tables with one seed would have one order,
/// and copying one into another would then take quadratic time.
pub(crate) type SeededHasher = foldhash::fast::RandomState;
