//! The handle to a region, and the checks that every access makes.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use crate::call::{Arg, Reply, Stateless, Value, call_in};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Access, RegionId, closed_region_error};
use crate::protocol::frame::StateKey;
use crate::worker::Worker;

/// A handle to an [exposed](Worker::expose) buffer, or to a slice of it. It is `Copy`, and can be
/// sent in a call.
///
/// Accesses need no attention from the owner. Each returns a [`Reply`], to wait for, await, or add
/// to a [`Countdown`](crate::Countdown), and a barrier waits for them. Accesses in flight have no
/// order among themselves or against calls, and copies that overlap may mix their bytes. An access
/// outside the region, or after its release, is an error of the kind [`Region`](ErrorKind::Region),
/// and moves nothing. Offsets and lengths count items.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// let own = w.expose(w.buffer_from(&[w.id() as u64; 4])?)?;
/// let other = w.all_gather(own.region())?[1 - w.id()];
/// other.slice(2..)?.put(w, 0, &[7]).wait()?;
/// w.barrier()?;
/// assert_eq!(own.release(w).wait()?[2], 7);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Region<T> {
    owner: usize,
    pub(crate) id: RegionId,
    start: usize,
    len: usize,
    _items: PhantomData<fn() -> T>,
}

impl<T: Pod> Region<T> {
    pub(super) fn new(owner: usize, id: RegionId, len: usize) -> Self {
        Self { owner, id, start: 0, len, _items: PhantomData }
    }

    /// The id of the thread that exposed it.
    pub fn owner(self) -> usize {
        self.owner
    }

    /// The number of items.
    pub fn len(self) -> usize {
        self.len
    }

    /// Returns true if the region has no items.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Returns a handle to a part of the region.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (offset, len) = self.resolve(range);
        self.byte_offset(offset, len).map(|_| Self { start: self.start + offset, len, ..self })
    }

    /// Begins an access through shared memory. Returns `None` if the owner shares no memory with
    /// this rank.
    #[inline(always)]
    pub(super) fn shared_access(self, w: &Worker) -> Result<Option<Access<'_>>> {
        let local = &w.shared().local;
        if self.owner >= w.lane_count() {
            return Err(self.closed_error());
        }
        match local.position_of(w.shape().locate(self.owner).0) {
            Some(position) => self.or_closed(local.memory.access(position, self.id)).map(Some),
            None => Ok(None),
        }
    }

    /// Calls the owner's service thread.
    pub(super) fn call_service<A, R, F>(self, w: &Worker, f: F, a: A) -> Reply<R>
    where
        A: Arg,
        R: Value,
        F: Fn(&Worker, A::Received<'_>) -> Result<R> + Copy + Send + Sync + 'static,
    {
        call_in::<Stateless, A, R, _>(
            w,
            w.service_of(w.rank_of(self.owner)),
            StateKey::NONE,
            move |w, _, a| f(w, a),
            a,
        )
    }

    /// Returns the offset and length of a range. One that runs backwards or overflows fits no region.
    pub(super) fn resolve(self, range: impl RangeBounds<usize>) -> (usize, usize) {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len.max(start),
        };
        (start, end.checked_sub(start).unwrap_or(usize::MAX))
    }

    /// Checks that `len` items at `offset` lie inside the region. Returns where they begin, in bytes
    /// from the start of the whole buffer.
    #[inline]
    pub(super) fn byte_offset(self, offset: usize, len: usize) -> Result<usize> {
        let end = offset.checked_add(len).filter(|&end| end <= self.len);
        match end.and_then(|end| end.checked_add(self.start)?.checked_mul(size_of::<T>())) {
            Some(_) => Ok((self.start + offset) * size_of::<T>()),
            None => Err(self.out_of_bounds_error(offset, len)),
        }
    }

    /// Turns the `None` of a refused access into this region's error.
    #[inline]
    pub(super) fn or_closed<R>(self, outcome: Option<R>) -> Result<R> {
        outcome.ok_or_else(|| self.closed_error())
    }

    #[cold]
    fn out_of_bounds_error(self, offset: usize, len: usize) -> Error {
        Error::new(
            ErrorKind::Region,
            format!("{len} items at offset {offset} lie outside {self:?}"),
        )
    }

    /// Returns the error for an access that finds no open region that matches this handle.
    #[cold]
    pub(crate) fn closed_error(self) -> Error {
        closed_region_error(format_args!("{self:?}"))
    }
}

impl<T> Clone for Region<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Region<T> {}

impl<T> fmt::Debug for Region<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the Region<{}> of {} items that thread {} exposed",
            type_name::<T>(),
            self.len,
            self.owner
        )
    }
}
