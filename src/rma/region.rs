//! One-sided access. Inside a host it is a copy or an atomic on shared memory. Between hosts it is
//! RDMA under a lease, or else a call to the owner's service thread.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use super::lease::{self, Leased, leases, transfer, transfer_range};
use super::table::regions;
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
enum Path<'a> {
    Shared(Access<'a>),
    Leased(Leased),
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

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// A handle to a part of the region.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (offset, len) = self.resolve(range);
        self.locate(offset, len).map(|_| Self { start: self.start + offset, len, ..self })
    }

    /// Copies `items` into the region at `offset`. They are there when the reply comes.
    pub fn put(self, w: &Worker, offset: usize, items: &[T]) -> Reply<()> {
        let bytes = bytemuck::cast_slice(items);
        self.begin(w, offset, items.len(), |path, at| match path {
            Path::Shared(access) => Ok(Reply::ready_plain(w, self.check(access.write(at, bytes)))),
            Path::Leased(target)
                if let Ok(block) = w.allocator().copy_of(Purpose::Bounce, bytes) =>
            {
                Ok(transfer(w, target, Direction::Write, block, drop))
            }
            _ => {
                let put = |w: &Worker, ((region, at), bytes): ((Self, usize), &[u8])| {
                    region.serve(w, |access| access.write(at, bytes))
                };
                Ok(self.ask(w, put, View((self, at), bytes)))
            }
        })
    }

    /// As [`put`](Self::put), straight from a buffer, which saves a copy over verbs. The buffer
    /// comes back once it has been read.
    pub fn put_buffer(self, w: &Worker, offset: usize, buffer: Buffer<T>) -> Reply<Buffer<T>> {
        self.begin(w, offset, buffer.len(), |path, at| match path {
            Path::Shared(access) => Ok(Reply::ready(
                w,
                self.check(access.write(at, bytemuck::cast_slice(&buffer))).map(|()| buffer),
            )),
            Path::Leased(target) => {
                let block =
                    buffer.into_block(w.allocator())?.expect("an empty access has no lease");
                Ok(transfer(w, target, Direction::Write, block, |block| Buffer::new(Some(block))))
            }
            Path::Service => {
                let put = self.put(w, offset, &buffer);
                Ok(spawn_fallible(w, async move |_| put.await.map(|()| buffer)))
            }
        })
    }

    /// Puts `items`, then calls `f` on the region's owner, which sees them. The call keeps its place
    /// among this thread's others to the owner, and does not run if the put fails.
    ///
    /// Inside a host the items land at once. Between hosts they travel with the call, and land just
    /// before it runs. So do not put to the same place again before the reply has come.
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
            let (at, access) = (self.locate(offset, items.len())?, self.shared_access(w)?);
            let written = access.map(|access| self.check(access.write(at, bytes))).transpose()?;
            Ok((at, written.is_some()))
        };
        match put() {
            Ok((_, true)) => w.call(self.owner, move |w, a: A| f(w, a), a),
            Ok((at, false)) => {
                let land =
                    move |w: &Worker,
                          _: &mut (),
                          ((region, at, a), bytes): ((Self, usize, A), &[u8])| {
                        region.check(
                            regions(w).access(region.id).and_then(|access| access.write(at, bytes)),
                        )?;
                        Ok(f(w, a))
                    };
                call_in::<Stateless, View<'_, _, [u8]>, R, _>(
                    w,
                    self.owner,
                    StateKey::NONE,
                    land,
                    View((self, at, a), bytes),
                )
            }
            Err(error) => Reply::ready(w, Err(error)),
        }
    }

    /// Copies a range of items into a new buffer.
    pub fn get(self, w: &Worker, range: impl RangeBounds<usize>) -> Reply<Buffer<T>> {
        let (offset, len) = self.resolve(range);
        self.begin(w, offset, len, |path, at| match path {
            Path::Shared(access) => {
                Ok(Reply::ready(w, self.copy_out(w, &access, at, len, Purpose::Buffers)))
            }
            Path::Leased(target) => {
                let block = w.allocator().allocate(Purpose::Buffers, len * size_of::<T>())?;
                Ok(transfer(w, target, Direction::Read, block, |block| Buffer::new(Some(block))))
            }
            Path::Service => {
                let get = |w: &Worker, (region, at, len): (Self, usize, usize)| {
                    region.serve(w, |access| {
                        Some(region.copy_out(w, access, at, len, Purpose::Bounce))
                    })?
                };
                Ok(self.ask(w, get, (self, at, len)))
            }
        })
    }

    fn copy_out(
        self,
        w: &Worker,
        access: &Access<'_>,
        at: usize,
        len: usize,
        purpose: Purpose,
    ) -> Result<Buffer<T>> {
        // Checked first, so that a made-up length allocates nothing.
        self.check(access.read(at + len * size_of::<T>(), &mut []))?;
        let mut buffer = Buffer::unfilled(w.allocator(), purpose, len)?;
        self.check(access.read(at, bytemuck::cast_slice_mut(&mut buffer))).map(|()| buffer)
    }

    /// Checks a range, finds the path to it, and starts an access with that path and the range's
    /// first byte.
    #[inline]
    fn begin<R: 'static>(
        self,
        w: &Worker,
        offset: usize,
        len: usize,
        start: impl FnOnce(Path<'_>, usize) -> Result<Reply<R>>,
    ) -> Reply<R> {
        bound_finished_accesses(w, len.saturating_mul(size_of::<T>()));
        let failed = |error| Reply::ready(w, Err(error));
        let found = self.locate(offset, len).and_then(|at| Ok((at, self.shared_access(w)?)));
        let (at, bytes) = match found {
            Ok((at, Some(access))) => {
                return start(Path::Shared(access), at).unwrap_or_else(failed);
            }
            Ok((at, None)) => (at, len * size_of::<T>()),
            Err(error) => return failed(error),
        };
        // The owner judges an empty or an outlying range, since a device cannot do so harmlessly.
        let lease = || {
            leases(w)
                .find(w.rank_of(self.owner), self.id)
                .filter(|lease| bytes > 0 && at + bytes <= lease.window.len)
        };
        // RDMA takes none of the owner's memory, so several go at once whatever their size.
        let weight = if lease().is_some() { bytes.min(2 << 20) } else { bytes };
        within_limit(w, weight, || {
            // Looked up again: a lease that was held during the wait would hold up its release.
            let lease = lease();
            start(
                lease.map_or(Path::Service, |lease| {
                    Path::Leased(Leased { owner: self.owner, lease, offset: at })
                }),
                at,
            )
            .unwrap_or_else(failed)
        })
    }

    /// `None` if the owner shares no memory with this rank.
    #[inline]
    pub(super) fn shared_access(self, w: &Worker) -> Result<Option<Access<'_>>> {
        let local = &w.shared().local;
        if self.owner >= w.targets() {
            return Err(self.gone());
        }
        let position = local.position_of(w.shape().locate(self.owner).0);
        position.map(|position| self.check(local.memory.access(position, self.id))).transpose()
    }

    /// Calls the owner's service thread.
    pub(super) fn ask<A, R, F>(self, w: &Worker, f: F, a: A) -> Reply<R>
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

    /// On the owner's service thread: does a copy for another host, and lets it do the next itself.
    fn serve<R>(self, w: &Worker, f: impl FnOnce(&Access<'_>) -> Option<R>) -> Result<R> {
        lease::offer(w, self.id, w.rank_of(w.caller()));
        self.check(regions(w).access(self.id).and_then(|access| f(&access)))
    }

    /// The offset and length of a range. One that runs backwards or overflows fits no region.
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

    /// Where `len` items at `offset` begin, in bytes from the start of the whole buffer.
    #[inline]
    pub(super) fn locate(self, offset: usize, len: usize) -> Result<usize> {
        let end = offset.checked_add(len).filter(|&end| end <= self.len);
        match end.and_then(|end| end.checked_add(self.start)?.checked_mul(size_of::<T>())) {
            Some(_) => Ok((self.start + offset) * size_of::<T>()),
            None => Err(self.outside(offset, len)),
        }
    }

    #[inline]
    pub(super) fn check<R>(self, outcome: Option<R>) -> Result<R> {
        outcome.ok_or_else(|| self.gone())
    }

    #[cold]
    fn outside(self, offset: usize, len: usize) -> Error {
        Error::new(
            ErrorKind::Region,
            format!("{len} items at offset {offset} lie outside {self:?}"),
        )
    }

    #[cold]
    pub(crate) fn gone(self) -> Error {
        let why = "was released, or its handle is of another job or another item type";
        Error::new(ErrorKind::Region, format!("{self:?} {why}"))
    }
}

impl Region<u8> {
    /// Copies a range of a whole region of this rank's to the same offsets of `target`.
    pub(crate) fn copy_to(self, w: &Worker, range: Range<usize>, target: Self) -> Reply<()> {
        let exposures = regions(w);
        target.begin(w, range.start, range.len(), |path, _| {
            let source = self.check(exposures.access(self.id))?;
            match path {
                Path::Shared(into) => {
                    Ok(Reply::ready_plain(w, target.check(source.copy_to(range.clone(), &into))))
                }
                Path::Leased(place) => Ok(transfer_range(
                    w,
                    place,
                    Direction::Write,
                    (self.check(exposures.share(self.id))?, range.clone()),
                    drop,
                )),
                Path::Service => {
                    let mut bytes = vec![0; range.len()];
                    self.check(source.read(range.start, &mut bytes))?;
                    Ok(target.put(w, range.start, &bytes))
                }
            }
        })
    }

    /// Copies the first bytes of a region on this host.
    pub(crate) fn read_shared(self, w: &Worker, into: &mut [u8]) -> Result<()> {
        let at = self.locate(0, into.len())?;
        self.check(self.shared_access(w)?.and_then(|access| access.read(at, into)))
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
