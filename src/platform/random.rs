//! Random numbers, for names that must differ between jobs and for the seeds of hash tables. In a
//! simulation they follow from its seed.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use foldhash::SharedSeed;
use foldhash::fast::{FoldHasher, SeedableRandomState};

use super::simulation;

/// Returns a number that no other call, in any process, is likely to return.
pub(crate) fn nonce() -> u64 {
    let real = || RandomState::new().hash_one((std::process::id(), SystemTime::now()));
    simulation::current().map_or_else(real, |me| me.random())
}

/// A builder of hashers that has a random seed of its own. Tables with one seed would have one order,
/// and copying one into another would then take quadratic time.
pub(crate) struct SeededHasher(SeedableRandomState);

impl Default for SeededHasher {
    fn default() -> Self {
        Self(simulation::current().map_or_else(SeedableRandomState::random, |me| {
            SeedableRandomState::with_seed(me.random(), SharedSeed::global_fixed())
        }))
    }
}

impl BuildHasher for SeededHasher {
    type Hasher = FoldHasher<'static>;

    #[inline(always)]
    fn build_hasher(&self) -> Self::Hasher {
        self.0.build_hasher()
    }
}

/// A hash map whose order a simulation can replay.
pub(crate) type HashMap<K, V> = std::collections::HashMap<K, V, SeededHasher>;
