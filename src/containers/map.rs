//! The distributed hash map.

use std::any::type_name;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};

use super::batched_get;
use super::reduction::{self, barrier_and_check};
use super::table::{PREFETCH_KEYS, Table};
use super::visit::repeat_with_back_pressure;
use crate::call::{CapturesNothing, refuse_captures};
use crate::{Payload, Ref, Reply, Result, State, Value, View, Wire, Worker};

/// A type that a [`Map`] can be indexed by. Its `Hash` must depend on its value alone, and not on
/// an address or on anything else that differs between processes.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// #[derive(PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
/// struct Square { row: u8, column: u8 }
///
/// let visits = rankwire::containers::Counter::new(w)?;
/// visits.increment(w, Square { row: 1, column: 2 });
/// assert_eq!((visits.len(w)?, visits.total(w)?), (1, 2));
/// # Ok(()) }).unwrap();
/// ```
pub trait Key: Wire + Hash + Eq {}

impl<K: Wire + Hash + Eq> Key for K {}

/// A hash map whose entries are spread over all workers by their keys.
///
/// ```
/// use rankwire::containers::Map;
///
/// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
/// let visitors = Map::<String, Vec<usize>>::new(w)?;
/// visitors.update(w, "Oslo".to_owned(), |w, _, ids, ()| ids.push(w.caller()), ());
/// w.barrier()?;
/// assert_eq!(visitors.get(w, &"Oslo".to_owned()).wait()?.map(|ids| ids.len()), Some(3));
/// assert_eq!(visitors.get(w, &"Lima".to_owned()).wait()?, None);
/// # Ok(()) }).unwrap();
/// ```
///
/// # Panics
///
/// Methods that reach this worker's own entries panic as [`State::with`] does: inside one of this
/// map's handlers or visits. If the map has ended or is of another job, `local_len` panics.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Map<K, V> {
    pub(crate) state: State<Table<K, V>>,
}

impl<K: Key, V: 'static> Map<K, V> {
    /// Collective. Makes an empty map.
    #[track_caller]
    pub fn new(w: &Worker) -> Result<Self> {
        Ok(Self { state: w.state(Table::new())? })
    }

    /// Returns the worker that owns a key. It is the same on every rank, and for every map of the
    /// job with this type of key, but may change with the build.
    #[inline(always)]
    pub fn owner(self, w: &Worker, key: &K) -> usize {
        let hash = FixedState::default().hash_one(key);
        ((u128::from(hash) * w.size() as u128) >> 64) as usize
    }

    /// Adds an entry or replaces its value, with no reply.
    #[inline]
    pub fn insert(self, w: &Worker, key: K, value: V)
    where
        V: Wire,
    {
        let insert = |_: &Worker, table: &mut Table<K, V>, (key, value)| table.insert(key, value);
        self.state.send(w, self.owner(w, &key), insert, (key, value));
    }

    /// Runs the handler `f(owner, key, value, a)`, with no reply, as [`Worker::send`] does. A key
    /// that is missing is first added with the default value.
    #[inline(always)]
    pub fn update<A, F>(self, w: &Worker, key: K, f: F, a: A)
    where
        V: Default,
        A: Wire,
        F: Fn(&Worker, &K, &mut V, A) + CapturesNothing,
    {
        refuse_captures!(F);
        let handler = move |w: &Worker, table: &mut Table<K, V>, (key, a): (K, A)| {
            let (key, value) = table.get_or_insert_with(key, V::default);
            f(w, key, value, a);
        };
        self.state.send(w, self.owner(w, &key), handler, (key, a));
    }

    /// Runs a handler as [`update`](Self::update) does, with its result as the reply.
    #[inline]
    pub fn call<A, R, F>(self, w: &Worker, key: K, f: F, a: A) -> Reply<R>
    where
        V: Default,
        A: Wire,
        R: Value,
        F: Fn(&Worker, &K, &mut V, A) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        let handler = move |w: &Worker, table: &mut Table<K, V>, (key, a): (K, A)| {
            let (key, value) = table.get_or_insert_with(key, V::default);
            f(w, key, value, a)
        };
        self.state.call(w, self.owner(w, &key), handler, (key, a))
    }

    /// As [`update`](Self::update), but for a key that is missing nothing happens.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone(), |w| {
    /// let stock = rankwire::containers::Map::new(w)?;
    /// stock.insert(w, 'a', 5u32);
    /// for item in ['a', 'b'] {
    ///     stock.update_existing(w, item, |_, _, count, sold: u32| *count -= sold, 2);
    /// }
    /// assert_eq!(stock.get_many(w, ['a', 'b'])?, [Some(3), None]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn update_existing<A, F>(self, w: &Worker, key: K, f: F, a: A)
    where
        A: Wire,
        F: Fn(&Worker, &K, &mut V, A) + CapturesNothing,
    {
        refuse_captures!(F);
        let handler = move |w: &Worker, table: &mut Table<K, V>, (key, a): (K, A)| {
            if let Some(value) = table.get_mut(&key) {
                f(w, &key, value, a);
            }
        };
        self.state.send(w, self.owner(w, &key), handler, (key, a));
    }

    /// As [`call`](Self::call), but for a key that is missing the handler does not run, and the reply is
    /// `None`.
    #[inline]
    pub fn call_existing<A, R, F>(self, w: &Worker, key: K, f: F, a: A) -> Reply<Option<R>>
    where
        A: Wire,
        R: Wire,
        F: Fn(&Worker, &K, &mut V, A) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        let handler = move |w: &Worker, table: &mut Table<K, V>, (key, a): (K, A)| {
            table.get_mut(&key).map(|value| f(w, &key, value, a))
        };
        self.state.call(w, self.owner(w, &key), handler, (key, a))
    }

    /// As [`update`](Self::update), with a [`View`] as the argument.
    #[inline]
    pub fn update_view<H, P, F>(self, w: &Worker, key: K, f: F, view: View<'_, H, P>)
    where
        V: Default,
        H: Wire,
        P: Payload + ?Sized,
        F: Fn(&Worker, &K, &mut V, (H, &P)) + CapturesNothing,
    {
        refuse_captures!(F);
        let handler =
            move |w: &Worker, table: &mut Table<K, V>, ((key, head), payload): ((K, H), &P)| {
                let (key, value) = table.get_or_insert_with(key, V::default);
                f(w, key, value, (head, payload));
            };
        self.state.send(w, self.owner(w, &key), handler, View((key, view.0), view.1));
    }

    /// As [`call`](Self::call), with a [`View`] as the argument.
    #[inline]
    pub fn call_view<H, P, R, F>(self, w: &Worker, key: K, f: F, view: View<'_, H, P>) -> Reply<R>
    where
        V: Default,
        H: Wire,
        P: Payload + ?Sized,
        R: Value,
        F: Fn(&Worker, &K, &mut V, (H, &P)) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        let handler =
            move |w: &Worker, table: &mut Table<K, V>, ((key, head), payload): ((K, H), &P)| {
                let (key, value) = table.get_or_insert_with(key, V::default);
                f(w, key, value, (head, payload))
            };
        self.state.call(w, self.owner(w, &key), handler, View((key, view.0), view.1))
    }

    /// Asks whether a key is there.
    #[inline]
    pub fn contains(self, w: &Worker, key: &K) -> Reply<bool> {
        self.state.call(w, self.owner(w, key), |_, table, key| table.get(&key).is_some(), Ref(key))
    }

    /// Asks for a copy of a key's value, if it has one.
    #[inline]
    pub fn get(self, w: &Worker, key: &K) -> Reply<Option<V>>
    where
        V: Wire + Clone,
    {
        self.state.call(w, self.owner(w, key), |_, table, key| table.get(&key).cloned(), Ref(key))
    }

    /// Returns copies of these keys' values, in the same order. The keys travel in batches, which
    /// is much faster than a [`get`](Self::get) for each. It waits, so it is for a body only.
    pub fn get_many(self, w: &Worker, keys: impl IntoIterator<Item = K>) -> Result<Vec<Option<V>>>
    where
        V: Wire + Clone,
    {
        self.state.check_job(w)?;
        let read = |_: &Worker, table: &mut Table<K, V>, keys: Vec<K>| {
            let mut values = Vec::with_capacity(keys.len());
            for keys in keys.chunks(PREFETCH_KEYS) {
                table.prefetch(keys);
                values.extend(keys.iter().map(|key| table.get(key).cloned()));
            }
            values
        };
        let places = keys.into_iter().map(|key| (self.owner(w, &key), key));
        batched_get::in_batches(w, places, |owner, keys| self.state.call(w, owner, read, Ref(keys)))
    }

    /// Removes a key if it is there, with no reply.
    #[inline]
    pub fn remove(self, w: &Worker, key: &K) {
        self.state.send(w, self.owner(w, key), |_, table, key| drop(table.remove(&key)), Ref(key));
    }

    /// Removes a key as [`remove`](Self::remove) does, with its value as the reply.
    #[inline]
    pub fn take(self, w: &Worker, key: &K) -> Reply<Option<V>>
    where
        V: Wire,
    {
        self.state.call(w, self.owner(w, key), |_, table, key| table.remove(&key), Ref(key))
    }

    /// Returns the number of entries that this worker owns now.
    #[track_caller]
    pub fn local_len(self, w: &Worker) -> usize {
        self.state.with(w, |table| table.len())
    }

    /// Collective. After a barrier, returns the number of entries on all workers together.
    #[track_caller]
    pub fn len(self, w: &Worker) -> Result<usize> {
        barrier_and_check(w, self.state)?;
        w.all_reduce(self.local_len(w), |a, b| a + b)
    }

    /// Calls `f(key, value)` for this worker's own entries, in any order. It is for a body only.
    ///
    /// `f` may send but not wait. Between entries, this worker runs its calls and waits for full
    /// lanes, so no more piles up than one entry's calls. Those calls may change the map: an entry
    /// is visited once if it was there at the start, unless it is removed before its turn.
    pub fn for_each_local(self, w: &Worker, mut f: impl FnMut(&K, &mut V)) -> Result<()> {
        // This fails in a handler. It comes first, so that a visit from a handler cannot end the
        // body's.
        w.catch_up()?;
        self.state.check(w)?;
        let mut cursor = self.state.with(w, Table::start_visit);
        let visited = repeat_with_back_pressure(w, self.state, |table| {
            table.advance(&mut cursor).map(|(key, value)| f(key, value)).is_some()
        });
        self.state.with(w, Table::end_visit);
        visited
    }

    /// Collective. After a barrier, combines `map(key, value)` of all entries, and gives every worker
    /// the result. `combine` must be associative and commutative.
    #[track_caller]
    pub fn reduce<R: Wire>(
        self,
        w: &Worker,
        mut map: impl FnMut(&K, &V) -> R,
        combine: impl Fn(R, R) -> R,
    ) -> Result<Option<R>> {
        barrier_and_check(w, self.state)?;
        let fold = |table: &mut Table<K, V>| {
            table.iter().map(|(key, value)| map(key, value)).reduce(&combine)
        };
        reduction::reduce(w, self.state.with(w, fold), &combine)
    }

    /// Collective. After a barrier, gives every worker the entries with the `k` greatest values, the
    /// greatest first. Among equal values, the lesser key wins.
    #[track_caller]
    pub fn top_k(
        self,
        w: &Worker,
        k: usize,
        compare: impl Fn(&V, &V) -> Ordering,
    ) -> Result<Vec<(K, V)>>
    where
        K: Ord + Clone,
        V: Wire + Clone,
    {
        barrier_and_check(w, self.state)?;
        let own = self.state.with(w, |table| {
            let best =
                reduction::first_k(table.iter(), k, |&a, &b| reduction::ranking(a, b, &compare));
            best.into_iter().map(|(key, value)| (key.clone(), value.clone())).collect()
        });
        reduction::top_k(w, own, k, compare)
    }

    /// Collective. After a barrier, removes all entries and frees their memory. What any worker adds
    /// after it has returned stays.
    #[track_caller]
    pub fn clear(self, w: &Worker) -> Result<()> {
        barrier_and_check(w, self.state)?;
        self.state.with(w, |table| *table = Table::new());
        Ok(())
    }

    /// Collective. After a barrier, ends the map and returns this worker's own entries. Without
    /// this, they are kept until the runtime finishes.
    #[track_caller]
    pub fn into_local(self, w: &Worker) -> Result<impl Iterator<Item = (K, V)> + use<K, V>> {
        Ok(self.state.into_inner(w)?.into_entries())
    }
}

impl<K, V> Clone for Map<K, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, V> Copy for Map<K, V> {}

impl<K, V> fmt::Debug for Map<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Map<{}, {}>", type_name::<K>(), type_name::<V>())
    }
}
