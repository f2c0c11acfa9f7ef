//! The collectives on values among all workers: those of the team that has everyone.

use super::barrier::quiesce;
use super::operation::Operation;
use super::team::Team;
use crate::call::Wire;
use crate::error::{Result, WireError};
use crate::worker::Worker;

/// Collective. Returns `own` if no worker has an error, and otherwise the lowest one's error.
#[track_caller]
pub(crate) fn agree<T>(w: &Worker, own: Result<T>) -> Result<T> {
    let first = w.all_reduce(own.as_ref().err().map(WireError::from), Option::or)?;
    first.map_or(own, |error| Err(error.into()))
}

/// Collective. Enters a barrier, and then does as [`agree`] with the result of `own`. The error of a send,
/// which a barrier gives only to its sender, goes to all workers here.
#[track_caller]
pub(crate) fn agree_after_barrier<T>(w: &Worker, own: impl FnOnce() -> Result<T>) -> Result<T> {
    quiesce(w, Operation::Barrier, 0)?;
    agree(w, w.take_deferred().and_then(|()| own()))
}

/// # Collectives
///
/// Every worker must enter the same collectives in the same order, with the same types and root.
/// Otherwise all get an error that names two that differ. A collective returns once all have
/// entered, and runs this worker's calls meanwhile. It does not wait for calls in flight: that is
/// [`barrier`](Self::barrier)'s job. A call that is sent after it does not run on a worker that is
/// still inside it. With small values, each takes about log₂(workers) rounds.
///
/// Those that only move values send large ones in pieces. They encode neither a vector of numbers nor
/// the value that stays with its worker. To fill memory that exists already, or to combine arrays item
/// by item, use the [forms on slices](#collectives-on-slices). To compute meanwhile, use
/// [`nonblocking`](Self::nonblocking).
///
/// A combining function must be associative, but need not be commutative: values are combined in
/// id order.
impl Worker {
    /// Combines all workers' values. Every worker gets the same bits.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// assert_eq!(w.all_reduce(w.id().to_string(), |a, b| a + &b)?, "012");
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn all_reduce<T: Wire>(&self, value: T, f: impl Fn(T, T) -> T) -> Result<T> {
        Team::everyone(self).all_reduce(self, value, f)
    }

    /// Combines all workers' values for the worker `root`. The others get `None`.
    #[track_caller]
    pub fn reduce<T: Wire>(
        &self,
        root: usize,
        value: T,
        f: impl Fn(T, T) -> T,
    ) -> Result<Option<T>> {
        Team::everyone(self).reduce(self, root, value, f)
    }

    /// Combines the values of the workers up to this one, its own included.
    #[track_caller]
    pub fn scan<T: Wire>(&self, value: T, f: impl Fn(T, T) -> T) -> Result<T> {
        Team::everyone(self).scan(self, value, f)
    }

    /// Combines the values of the workers before this one. Worker 0 gets `None`.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// let offset = w.exclusive_scan(100, |a, b| a + b)?.unwrap_or(0);
    /// assert_eq!(offset, 100 * w.id());
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn exclusive_scan<T: Wire>(&self, value: T, f: impl Fn(T, T) -> T) -> Result<Option<T>> {
        Team::everyone(self).exclusive_scan(self, value, f)
    }

    /// Gives every worker the value of the worker `root`, which must pass `Some`. A large one
    /// crosses the network once for each host.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// assert_eq!(w.broadcast(0, (w.id() == 0).then_some(42))?, 42);
    /// # Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn broadcast<T: Wire>(&self, root: usize, value: Option<T>) -> Result<T> {
        Team::everyone(self).broadcast(self, root, value)
    }

    /// Gives the worker `root` all workers' values, in id order. The others get `None`.
    #[track_caller]
    pub fn gather<T: Wire>(&self, root: usize, value: T) -> Result<Option<Vec<T>>> {
        Team::everyone(self).gather(self, root, value)
    }

    /// Gives every worker all workers' values, in id order.
    #[track_caller]
    pub fn all_gather<T: Wire>(&self, value: T) -> Result<Vec<T>> {
        Team::everyone(self).all_gather(self, value)
    }

    /// Gives worker `i` the `i`th value of the worker `root`, which must pass one for each.
    #[track_caller]
    pub fn scatter<T: Wire>(&self, root: usize, values: Option<Vec<T>>) -> Result<T> {
        Team::everyone(self).scatter(self, root, values)
    }

    /// Sends worker `i` the `i`th value, and returns what each worker sent this one, in id order.
    /// The values may have any sizes.
    #[track_caller]
    pub fn all_to_all<T: Wire>(&self, values: Vec<T>) -> Result<Vec<T>> {
        Team::everyone(self).all_to_all(self, values)
    }

    /// Makes a [`Team`] of the workers that pass the same `color`, ordered by `key` and then by id.
    #[track_caller]
    pub fn split(&self, color: usize, key: usize) -> Result<Team> {
        Team::everyone(self).split(self, color, key)
    }
}
