//! The distributed hash set.

use std::any::type_name;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::map::{Key, Map};
use super::table::Table;
use crate::call::refuse_captures;
use crate::{CapturesNothing, Reply, Result, Wire, Worker};

/// A hash set whose keys are spread over all workers, as those of a [`Map`] are. It panics where a map
/// does.
///
/// ```
/// use rankwire::containers::Set;
///
/// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
/// let seen = Set::new(w)?;
/// "mississippi".chars().for_each(|letter| seen.insert(w, letter));
/// assert_eq!(seen.len(w)?, 4);
/// assert!(seen.contains(w, &'p').wait()?);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Set<K> {
    pub(crate) map: Map<K, ()>,
}

impl<K: Key> Set<K> {
    /// Collective. Makes an empty set.
    #[track_caller]
    pub fn new(w: &Worker) -> Result<Self> {
        Ok(Self { map: Map::new(w)? })
    }

    /// Returns the worker that owns a key. A map with this type of key has the same.
    #[inline]
    pub fn owner(self, w: &Worker, key: &K) -> usize {
        self.map.owner(w, key)
    }

    /// Adds a key, with no reply.
    #[inline]
    pub fn insert(self, w: &Worker, key: K) {
        self.map.insert(w, key, ());
    }

    /// Adds a key, with no reply. If it is new, its owner then runs the handler `f(owner, key, a)`. So
    /// however many workers add a key, `f` runs once.
    ///
    /// ```
    /// # use rankwire::{Worker, containers::Set};
    /// fn visit(w: &Worker, &n: &u32, seen: Set<u32>) {
    ///     seen.insert_then(w, n * 2 % 11, visit, seen);
    /// }
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// let seen = Set::new(w)?;
    /// seen.insert_then(w, 1, visit, seen);
    /// assert_eq!(seen.len(w)?, 10);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn insert_then<A, F>(self, w: &Worker, key: K, f: F, a: A)
    where
        A: Wire,
        F: Fn(&Worker, &K, A) + CapturesNothing,
    {
        refuse_captures!(F);
        let handler = move |w: &Worker, table: &mut Table<K, ()>, (key, a): (K, A)| {
            let mut is_new = false;
            let (key, ()) = table.get_or_insert_with(key, || is_new = true);
            if is_new {
                f(w, key, a);
            }
        };
        self.map.state.send(w, self.owner(w, &key), handler, (key, a));
    }

    /// Removes a key if it is there, with no reply.
    #[inline]
    pub fn remove(self, w: &Worker, key: &K) {
        self.map.remove(w, key);
    }

    /// Asks whether a key is there.
    #[inline]
    pub fn contains(self, w: &Worker, key: &K) -> Reply<bool> {
        self.map.contains(w, key)
    }

    /// Returns for each key whether it is there, as [`Map::get_many`] does.
    pub fn contains_many(self, w: &Worker, keys: impl IntoIterator<Item = K>) -> Result<Vec<bool>> {
        Ok(self.map.get_many(w, keys)?.iter().map(Option::is_some).collect())
    }

    /// Returns the number of keys that this worker owns now.
    #[track_caller]
    pub fn local_len(self, w: &Worker) -> usize {
        self.map.local_len(w)
    }

    /// Collective. After a barrier, returns the number of keys on all workers together.
    #[track_caller]
    pub fn len(self, w: &Worker) -> Result<usize> {
        self.map.len(w)
    }

    /// Calls `f(key)` for this worker's own keys, as [`Map::for_each_local`] does.
    pub fn for_each_local(self, w: &Worker, mut f: impl FnMut(&K)) -> Result<()> {
        self.map.for_each_local(w, |key, ()| f(key))
    }

    /// Collective. After a barrier, removes all keys.
    #[track_caller]
    pub fn clear(self, w: &Worker) -> Result<()> {
        self.map.clear(w)
    }

    /// Collective. After a barrier, ends the set and returns this worker's own keys.
    #[track_caller]
    pub fn into_local(self, w: &Worker) -> Result<impl Iterator<Item = K> + use<K>> {
        Ok(self.map.into_local(w)?.map(|(key, ())| key))
    }
}

impl<K> Clone for Set<K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Set<K> {}

impl<K> fmt::Debug for Set<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Set<{}>", type_name::<K>())
    }
}
