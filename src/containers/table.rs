//! One worker's entries of a map: a hash table that grows evenly, and whose visit can be paused.

use std::hash::{BuildHasher, Hash};
use std::hint::black_box;

use hashbrown::HashTable;

use crate::platform::random::SeededHasher;

const SHARDS: usize = 16;
/// The number of entries that can be prefetched at once, and still be in the cache when their turn
/// comes.
pub(super) const PREFETCH_KEYS: usize = 128;

/// Returns the shard of a hash. The shards get unequal shares of the keys, the first twice as many
/// as the last, so they double at different times. Memory then follows the number of keys, and a
/// growth moves few of them.
#[inline(always)]
fn shard_of(hash: u64) -> usize {
    // A `HashTable` uses the top seven bits and the lowest ones.
    let x = usize::from((hash >> 48) as u8);
    (x * (2 * 256 + x) * SHARDS / (3 * 256 * 256)) % SHARDS
}

pub(crate) struct Table<K, V> {
    shards: [HashTable<(K, V)>; SHARDS],
    /// The entries that were added during a visit. They wait here, so that no entry moves under the
    /// cursor. A removal only marks its bucket.
    deferred: Option<HashTable<(K, V)>>,
    /// The hasher is seeded at random, so it has nothing in common with the hash that chose this
    /// owner.
    hasher: SeededHasher,
}

/// The position of a visit in the table.
#[derive(Default)]
pub(crate) struct Cursor {
    shard: usize,
    bucket: usize,
}

impl<K: Hash + Eq, V> Table<K, V> {
    pub fn new() -> Self {
        Self { shards: Default::default(), deferred: None, hasher: SeededHasher::default() }
    }

    pub fn len(&self) -> usize {
        self.shards.iter().chain(&self.deferred).map(HashTable::len).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.shards.iter().chain(&self.deferred).flatten().map(|(key, value)| (key, value))
    }

    pub fn into_entries(self) -> impl Iterator<Item = (K, V)> {
        self.shards.into_iter().chain(self.deferred).flatten()
    }

    /// Reads what lookups of up to `PREFETCH_KEYS` keys will read: first the tags, then the
    /// entries. The loops that wait for memory do little else, so that many cache misses overlap.
    #[inline]
    pub fn prefetch(&self, keys: &[K]) {
        let Some(first) = keys.first() else { return };
        let (mut places, mut seen) = ([(&self.shards[0], 0); PREFETCH_KEYS], 0);
        for (place, key) in places.iter_mut().zip(keys) {
            let hash = self.hasher.hash_one(key);
            *place = (&self.shards[shard_of(hash)], hash);
        }
        let places = &places[..keys.len().min(PREFETCH_KEYS)];
        for &(shard, hash) in places {
            // These are the two ends of the first group of tags that a lookup reads.
            for bucket in [hash, hash.wrapping_add(15)] {
                let bucket = bucket as usize & (shard.num_buckets() - 1);
                seen += usize::from(shard.get_bucket(bucket).is_some());
            }
        }
        let mut candidates = [first; PREFETCH_KEYS];
        for (candidate, &(shard, hash)) in candidates.iter_mut().zip(places) {
            *candidate = shard.iter_hash(hash).next().map_or(first, |(key, _)| key);
        }
        seen += candidates.into_iter().zip(keys).filter(|(found, key)| found == key).count();
        black_box(seen);
    }

    #[inline]
    pub fn get(&self, key: &K) -> Option<&V> {
        let (hash, has_key) = (self.hasher.hash_one(key), |entry: &(K, V)| entry.0 == *key);
        let found = self.shards[shard_of(hash)].find(hash, has_key);
        found.or_else(|| self.deferred.as_ref()?.find(hash, has_key)).map(|(_, value)| value)
    }

    #[inline]
    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let (hash, has_key) = (self.hasher.hash_one(key), |entry: &(K, V)| entry.0 == *key);
        let found = self.shards[shard_of(hash)].find_mut(hash, has_key);
        found.or_else(|| self.deferred.as_mut()?.find_mut(hash, has_key)).map(|(_, value)| value)
    }

    #[inline(always)]
    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> (&K, &mut V) {
        let hash = self.hasher.hash_one(&key);
        let mut table = &mut self.shards[shard_of(hash)];
        // This avoids `entry`, which may grow the table even for a key that is there.
        let mut bucket = table.find_bucket_index(hash, |entry| entry.0 == key);
        if let (None, Some(deferred)) = (bucket, &mut self.deferred) {
            bucket = deferred.find_bucket_index(hash, |entry| entry.0 == key);
            table = deferred;
        }
        let rehash = |entry: &(K, V)| self.hasher.hash_one(&entry.0);
        let (key, value) = match bucket {
            Some(bucket) => table.get_bucket_mut(bucket).expect("it was just found"),
            None => table.insert_unique(hash, (key, make()), rehash).into_mut(),
        };
        (key, value)
    }

    #[inline]
    pub fn insert(&mut self, key: K, value: V) {
        let mut value = Some(value);
        let (_, place) = self.get_or_insert_with(key, || value.take().expect("it runs once"));
        if let Some(value) = value {
            *place = value;
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (hash, has_key) = (self.hasher.hash_one(key), |entry: &(K, V)| entry.0 == *key);
        let found = self.shards[shard_of(hash)].find_entry(hash, has_key).ok();
        let found = found.or_else(|| self.deferred.as_mut()?.find_entry(hash, has_key).ok())?;
        let ((_, value), _) = found.remove();
        Some(value)
    }

    pub fn start_visit(&mut self) -> Cursor {
        // A visit that panicked has not ended yet.
        self.end_visit();
        self.deferred = Some(HashTable::new());
        Cursor::default()
    }

    /// Returns the next entry that was there when the visit started, and still is.
    #[inline]
    pub fn advance(&mut self, cursor: &mut Cursor) -> Option<(&K, &mut V)> {
        loop {
            let (shard, bucket) = (self.shards.get(cursor.shard)?, cursor.bucket);
            cursor.bucket += 1;
            if bucket >= shard.num_buckets() {
                *cursor = Cursor { shard: cursor.shard + 1, bucket: 0 };
            } else if shard.get_bucket(bucket).is_some() {
                let (key, value) = self.shards[cursor.shard].get_bucket_mut(bucket)?;
                return Some((key, value));
            }
        }
    }

    pub fn end_visit(&mut self) {
        for (key, value) in self.deferred.take().into_iter().flatten() {
            self.insert(key, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_follows_the_number_of_keys() {
        let mut table = Table::new();
        for len in 1..200_000usize {
            table.insert(len, ());
            if len > 20_000 {
                let buckets: usize = table.shards.iter().map(HashTable::num_buckets).sum();
                // One table would swing between 1.14 and 2.29.
                let for_each_key = buckets as f64 / len as f64;
                assert!((1.45..1.9).contains(&for_each_key), "{buckets} buckets for {len} keys");
            }
        }
    }
}
