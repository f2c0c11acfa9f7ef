//! The map that counts its keys.

use super::map::{Key, Map};
use super::table::{PREFETCH_KEYS, Table};
use crate::{Ref, Result, Worker};

const KEYS_PER_CALL: usize = 4 * PREFETCH_KEYS;

/// A [`Map`] that counts its keys.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// let votes = rankwire::containers::Counter::new(w)?;
/// votes.increment(w, true);
/// votes.add(w, false, 3);
/// assert_eq!(votes.most_common(w, 1)?, [(false, 6)]);
/// # Ok(()) }).unwrap();
/// ```
pub type Counter<K> = Map<K, u64>;

/// # As a [`Counter`]
///
/// Counts stop at `u64::MAX`.
impl<K: Key> Map<K, u64> {
    /// Counts a key once, with no reply. Only the key travels.
    #[inline(always)]
    pub fn increment(self, w: &Worker, key: K) {
        self.update(w, key, |_, _, count, ()| *count = count.saturating_add(1), ());
    }

    /// Counts each key once, as [`increment`](Self::increment) does. With thousands of keys at
    /// once, and a map that is larger than the cache, this is faster: the owners overlap their
    /// lookups.
    pub fn increment_many(self, w: &Worker, keys: impl IntoIterator<Item = K>) {
        let count = |_: &Worker, table: &mut Table<K, u64>, keys: Vec<K>| {
            let mut keys = keys.into_iter();
            while keys.len() > 0 {
                table.prefetch(&keys.as_slice()[..keys.len().min(PREFETCH_KEYS)]);
                for key in keys.by_ref().take(PREFETCH_KEYS) {
                    let (_, count) = table.get_or_insert_with(key, || 0);
                    *count = count.saturating_add(1);
                }
            }
        };
        let send = |owner, group: &mut Vec<K>| {
            self.state.send(w, owner, count, Ref(group));
            group.clear();
        };
        let mut groups: Vec<Vec<K>> = (0..w.size()).map(|_| Vec::new()).collect();
        for key in keys {
            let owner = self.owner(w, &key);
            groups[owner].push(key);
            if groups[owner].len() == KEYS_PER_CALL {
                send(owner, &mut groups[owner]);
            }
        }
        let rest = groups.iter_mut().enumerate().filter(|(_, group)| !group.is_empty());
        rest.for_each(|(owner, group)| send(owner, group));
    }

    /// Counts a key `n` times, with no reply.
    #[inline(always)]
    pub fn add(self, w: &Worker, key: K, n: u64) {
        self.update(w, key, |_, _, count, n| *count = count.saturating_add(n), n);
    }

    /// Collective. After a barrier, returns the sum of all counts.
    #[track_caller]
    pub fn total(self, w: &Worker) -> Result<u64> {
        Ok(self.reduce(w, |_, &count| count, u64::saturating_add)?.unwrap_or(0))
    }

    /// Collective. Returns the [`top_k`](Self::top_k) by count.
    #[track_caller]
    pub fn most_common(self, w: &Worker, k: usize) -> Result<Vec<(K, u64)>>
    where
        K: Ord + Clone,
    {
        self.top_k(w, k, u64::cmp)
    }
}
