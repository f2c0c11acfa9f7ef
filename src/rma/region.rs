//! One-sided access. Inside a host it is a copy or an atomic on shared memory. Between hosts it is
//! RDMA under a lease, or else a call to the owner's service thread.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use super::lease::{self, LeasedTarget, lease_table, transfer, transfer_range};
use super::table::region_table;
use crate::call::{
    Arg, Reply, Stateless, Value, View, Wire, bound_finished_accesses, call_in, spawn_fallible,
    within_limit,
};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Access, Buffer, Purpose, RegionId};
use crate::protocol::frame::StateKey;
use crate::transport::Direction;
use crate::worker::Worker;

/// A handle to an [exposed](Worker::expose) buffer, or to a slice of it. It is `Copy`, and can be
/// sent in a call.
///
/// Accesses need no attention from the owner. Each returns a [`Reply`], to wait for, await, or add
/// to a [`Countdown`](crate::Countdown), and a barrier waits for them. Accesses in flight have no
/// order among themselves or against calls, and copies that overlap may mix their bytes. An access
/// outside the region, or after its release, is an error of the kind [`Region`](ErrorKind::Region),
/// and moves nothing. Offsets and lengths count items.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Region<T> {
    owner: usize,
    pub(crate) id: RegionId,
    start: usize,
    len: usize,
    _items: PhantomData<fn() -> T>,
}

/// How this thread reaches some bytes of a region.
enum AccessPath<'a> {
    /// A copy on shared memory, inside a host.
    Shared(Access<'a>),
    /// RDMA under a lease.
    Rdma(LeasedTarget),
    /// A call to the owner's service thread.
    Service,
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

    /// Copies `items` into the region at `offset`. They are there when the reply comes.
    pub fn put(self, w: &Worker, offset: usize, items: &[T]) -> Reply<()> {
        let bytes = bytemuck::cast_slice(items);
        self.start_access(w, offset, items.len(), |path, at| match path {
            AccessPath::Shared(access) => {
                Ok(Reply::ready_plain(w, self.or_closed(access.write(at, bytes))))
            }
            AccessPath::Rdma(target)
                if let Ok(block) = w.allocator().copy_of(Purpose::Bounce, bytes) =>
            {
                Ok(transfer(w, target, Direction::Write, block, drop))
            }
            _ => {
                let put = |w: &Worker, ((region, at), bytes): ((Self, usize), &[u8])| {
                    region.serve(w, |access| access.write(at, bytes))
                };
                Ok(self.call_service(w, put, View((self, at), bytes)))
            }
        })
    }

    /// Copies a buffer into the region at `offset`. Over verbs, this saves one of
    /// [`put`](Self::put)'s copies. The buffer comes back once it has been read.
    pub fn put_buffer(self, w: &Worker, offset: usize, buffer: Buffer<T>) -> Reply<Buffer<T>> {
        self.start_access(w, offset, buffer.len(), |path, at| match path {
            AccessPath::Shared(access) => Ok(Reply::ready(
                w,
                self.or_closed(access.write(at, bytemuck::cast_slice(&buffer))).map(|()| buffer),
            )),
            AccessPath::Rdma(target) => {
                let block =
                    buffer.into_block(w.allocator())?.expect("an empty access has no lease");
                Ok(transfer(w, target, Direction::Write, block, |block| Buffer::new(Some(block))))
            }
            AccessPath::Service => {
                let put = self.put(w, offset, &buffer);
                Ok(spawn_fallible(w, async move |_| put.await.map(|()| buffer)))
            }
        })
    }

    /// Puts `items`, then calls `f` on the region's owner, which sees them. The call keeps its place
    /// among this thread's others to the owner, and does not run if the put fails.
    ///
    /// Inside a host the items are written at once. Between hosts they travel with the call, and are
    /// written just before it runs. So do not put to the same place again before the reply has come.
    #[track_caller]
    pub fn put_and_call<A, R, F>(
        self,
        w: &Worker,
        offset: usize,
        items: &[T],
        f: F,
        a: A,
    ) -> Reply<R>
    where
        A: Wire,
        R: Value,
        F: Fn(&Worker, A) -> R + Copy + Send + Sync + 'static,
    {
        let bytes = bytemuck::cast_slice(items);
        let put = || {
            let (at, access) = (self.byte_offset(offset, items.len())?, self.shared_access(w)?);
            let written =
                access.map(|access| self.or_closed(access.write(at, bytes))).transpose()?;
            Ok((at, written.is_some()))
        };
        match put() {
            Ok((_, true)) => w.call(self.owner, move |w, a: A| f(w, a), a),
            Ok((at, false)) => {
                let write_and_call =
                    move |w: &Worker,
                          _: &mut (),
                          ((region, at, a), bytes): ((Self, usize, A), &[u8])| {
                        region.or_closed(
                            region_table(w)
                                .access(region.id)
                                .and_then(|access| access.write(at, bytes)),
                        )?;
                        Ok(f(w, a))
                    };
                call_in::<Stateless, View<'_, _, [u8]>, R, _>(
                    w,
                    self.owner,
                    StateKey::NONE,
                    write_and_call,
                    View((self, at, a), bytes),
                )
            }
            Err(error) => Reply::ready(w, Err(error)),
        }
    }

    /// Copies a range of items into a new buffer.
    pub fn get(self, w: &Worker, range: impl RangeBounds<usize>) -> Reply<Buffer<T>> {
        let (offset, len) = self.resolve(range);
        self.start_access(w, offset, len, |path, at| match path {
            AccessPath::Shared(access) => {
                Ok(Reply::ready(w, self.copy_out(w, &access, at, len, Purpose::Buffers)))
            }
            AccessPath::Rdma(target) => {
                let block = w.allocator().allocate(Purpose::Buffers, len * size_of::<T>())?;
                Ok(transfer(w, target, Direction::Read, block, |block| Buffer::new(Some(block))))
            }
            AccessPath::Service => {
                let get = |w: &Worker, (region, at, len): (Self, usize, usize)| {
                    region.serve(w, |access| {
                        Some(region.copy_out(w, access, at, len, Purpose::Bounce))
                    })?
                };
                Ok(self.call_service(w, get, (self, at, len)))
            }
        })
    }

    /// Copies `len` items, from the byte `at` on, into a new buffer.
    fn copy_out(
        self,
        w: &Worker,
        access: &Access<'_>,
        at: usize,
        len: usize,
        purpose: Purpose,
    ) -> Result<Buffer<T>> {
        // The range is checked first, so that a made-up length allocates nothing.
        self.or_closed(access.read(at + len * size_of::<T>(), &mut []))?;
        let mut buffer = Buffer::unfilled(w.allocator(), purpose, len)?;
        self.or_closed(access.read(at, bytemuck::cast_slice_mut(&mut buffer))).map(|()| buffer)
    }

    /// Checks a range, finds the path to it, and starts an access with that path and the range's
    /// first byte.
    #[inline]
    fn start_access<R: 'static>(
        self,
        w: &Worker,
        offset: usize,
        len: usize,
        start: impl FnOnce(AccessPath<'_>, usize) -> Result<Reply<R>>,
    ) -> Reply<R> {
        bound_finished_accesses(w, len.saturating_mul(size_of::<T>()));
        let failed = |error| Reply::ready(w, Err(error));
        let found = self.byte_offset(offset, len).and_then(|at| Ok((at, self.shared_access(w)?)));
        let (at, bytes) = match found {
            Ok((at, Some(access))) => {
                return start(AccessPath::Shared(access), at).unwrap_or_else(failed);
            }
            Ok((at, None)) => (at, len * size_of::<T>()),
            Err(error) => return failed(error),
        };
        // An empty or out-of-bounds range goes to the owner: a device cannot refuse it harmlessly.
        let lease = || {
            lease_table(w)
                .find(w.rank_of(self.owner), self.id)
                .filter(|lease| bytes > 0 && at + bytes <= lease.range.len)
        };
        // RDMA takes none of the owner's memory, so several go at once whatever their size.
        let weight = if lease().is_some() { bytes.min(2 << 20) } else { bytes };
        within_limit(w, weight, || {
            // The lease is looked up again: one held during the wait would hold up its revocation.
            let lease = lease();
            start(
                lease.map_or(AccessPath::Service, |lease| {
                    AccessPath::Rdma(LeasedTarget { owner: self.owner, lease, offset: at })
                }),
                at,
            )
            .unwrap_or_else(failed)
        })
    }

    /// Begins an access through shared memory. Returns `None` if the owner shares no memory with
    /// this rank.
    #[inline]
    pub(super) fn shared_access(self, w: &Worker) -> Result<Option<Access<'_>>> {
        let local = &w.shared().local;
        if self.owner >= w.lane_count() {
            return Err(self.closed_error());
        }
        let position = local.position_of(w.shape().locate(self.owner).0);
        position.map(|position| self.or_closed(local.memory.access(position, self.id))).transpose()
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

    /// Does a copy for another host, and grants its rank a lease for later ones. It runs on the
    /// owner's service thread.
    fn serve<R>(self, w: &Worker, f: impl FnOnce(&Access<'_>) -> Option<R>) -> Result<R> {
        lease::grant(w, self.id, w.rank_of(w.caller()));
        self.or_closed(region_table(w).access(self.id).and_then(|access| f(&access)))
    }

    /// Returns the offset and length of a range. One that runs backwards or overflows fits no region.
    fn resolve(self, range: impl RangeBounds<usize>) -> (usize, usize) {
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
        let why = "was released, or its handle is of another job or another item type";
        Error::new(ErrorKind::Region, format!("{self:?} {why}"))
    }
}

impl Region<u8> {
    /// Copies a range of this region to the same offsets of `target`. This region must be of this
    /// rank, and not a slice.
    pub(crate) fn copy_to(self, w: &Worker, range: Range<usize>, target: Self) -> Reply<()> {
        let table = region_table(w);
        target.start_access(w, range.start, range.len(), |path, _| {
            let source = self.or_closed(table.access(self.id))?;
            match path {
                AccessPath::Shared(into) => Ok(Reply::ready_plain(
                    w,
                    target.or_closed(source.copy_to(range.clone(), &into)),
                )),
                AccessPath::Rdma(leased) => Ok(transfer_range(
                    w,
                    leased,
                    Direction::Write,
                    (self.or_closed(table.share(self.id))?, range.clone()),
                    drop,
                )),
                AccessPath::Service => {
                    let mut bytes = vec![0; range.len()];
                    self.or_closed(source.read(range.start, &mut bytes))?;
                    Ok(target.put(w, range.start, &bytes))
                }
            }
        })
    }

    /// Copies the first bytes of a region on this host into `into`.
    pub(crate) fn read_shared(self, w: &Worker, into: &mut [u8]) -> Result<()> {
        let at = self.byte_offset(0, into.len())?;
        self.or_closed(self.shared_access(w)?.and_then(|access| access.read(at, into)))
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
