//! One-sided access. Inside a host it is a copy or an atomic on shared memory. Between hosts it is
//! RDMA under a lease, or else a call to the owner's service thread.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use super::dispatch::Stateless;
use super::lease::{self, Leased};
use super::{Arg, Reply, Value, View, Wire, Worker};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Access, Buffer, Purpose, RegionId};
use crate::protocol::frame::StateKey;
use crate::transport::Direction;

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
    pub(super) id: RegionId,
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
            Path::Shared(access) => Ok(w.ready_number(self.check(access.write(at, bytes)))),
            Path::Leased(target)
                if let Ok(block) = w.0.seat.allocator.copy_of(Purpose::Bounce, bytes) =>
            {
                Ok(w.transfer(target, Direction::Write, block, drop))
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
            Path::Shared(access) => Ok(w.ready(
                self.check(access.write(at, bytemuck::cast_slice(&buffer))).map(|()| buffer),
            )),
            Path::Leased(target) => {
                let block =
                    buffer.into_block(&w.0.seat.allocator)?.expect("an empty access has no lease");
                Ok(w.transfer(target, Direction::Write, block, |block| Buffer::new(Some(block))))
            }
            Path::Service => {
                let put = self.put(w, offset, &buffer);
                Ok(w.spawn_fallible(async move |_| put.await.map(|()| buffer)))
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
                            w.0.rank
                                .exposures
                                .access(region.id)
                                .and_then(|access| access.write(at, bytes)),
                        )?;
                        Ok(f(w, a))
                    };
                w.call_in::<Stateless, View<'_, _, [u8]>, R, _>(
                    self.owner,
                    StateKey::NONE,
                    land,
                    View((self, at, a), bytes),
                )
            }
            Err(error) => w.ready(Err(error)),
        }
    }

    /// Copies a range of items into a new buffer.
    pub fn get(self, w: &Worker, range: impl RangeBounds<usize>) -> Reply<Buffer<T>> {
        let (offset, len) = self.resolve(range);
        self.begin(w, offset, len, |path, at| match path {
            Path::Shared(access) => {
                Ok(w.ready(self.copy_out(w, &access, at, len, Purpose::Buffers)))
            }
            Path::Leased(target) => {
                let block = w.0.seat.allocator.allocate(Purpose::Buffers, len * size_of::<T>())?;
                Ok(w.transfer(target, Direction::Read, block, |block| Buffer::new(Some(block))))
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
        let mut buffer = Buffer::unfilled(&w.0.seat.allocator, purpose, len)?;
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
        w.bound_finished_accesses(len.saturating_mul(size_of::<T>()));
        let failed = |error| w.ready(Err(error));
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
            w.0.rank
                .leases
                .find(w.rank_of(self.owner), self.id)
                .filter(|lease| bytes > 0 && at + bytes <= lease.window.len)
        };
        // RDMA takes none of the owner's memory, so several go at once whatever their size.
        let weight = if lease().is_some() { bytes.min(2 << 20) } else { bytes };
        w.within_window(weight, || {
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
    fn shared_access(self, w: &Worker) -> Result<Option<Access<'_>>> {
        let local = &w.0.rank.local;
        if self.owner >= w.reach() {
            return Err(self.gone());
        }
        let position = local.position_of(w.shape().locate(self.owner).0);
        position.map(|position| self.check(local.memory.access(position, self.id))).transpose()
    }

    /// Calls the owner's service thread.
    fn ask<A, R, F>(self, w: &Worker, f: F, a: A) -> Reply<R>
    where
        A: Arg,
        R: Value,
        F: Fn(&Worker, A::Received<'_>) -> Result<R> + Copy + Send + Sync + 'static,
    {
        w.call_in::<Stateless, A, R, _>(
            w.service_of(w.rank_of(self.owner)),
            StateKey::NONE,
            move |w, _, a| f(w, a),
            a,
        )
    }

    /// On the owner's service thread: does a copy for another host, and lets it do the next itself.
    fn serve<R>(self, w: &Worker, f: impl FnOnce(&Access<'_>) -> Option<R>) -> Result<R> {
        lease::offer(w, self.id, w.rank_of(w.caller()));
        self.check(w.0.rank.exposures.access(self.id).and_then(|access| f(&access)))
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
    fn check<R>(self, outcome: Option<R>) -> Result<R> {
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
    pub(super) fn gone(self) -> Error {
        let why = "was released, or its handle is of another job or another item type";
        Error::new(ErrorKind::Region, format!("{self:?} {why}"))
    }
}

impl Region<u8> {
    /// Copies a range of a whole region of this rank's to the same offsets of `target`.
    pub(super) fn copy_to(self, w: &Worker, range: Range<usize>, target: Self) -> Reply<()> {
        let exposures = &w.0.rank.exposures;
        target.begin(w, range.start, range.len(), |path, _| {
            let source = self.check(exposures.access(self.id))?;
            match path {
                Path::Shared(into) => {
                    Ok(w.ready_number(target.check(source.copy_to(range.clone(), &into))))
                }
                Path::Leased(place) => Ok(w.transfer_range(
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

/// An integer that a [`Region`] can change atomically: `u32`, `i32`, `u64` or `i64`. It is sealed.
pub trait Atomic: Pod + Wire + sealed::Atomic {}

mod sealed {
    pub trait Atomic {}
}

macro_rules! atomics {
    ($($integer:ty)*) => {$(
        impl sealed::Atomic for $integer {}
        impl Atomic for $integer {}
    )*};
}
atomics!(u32 i32 u64 i64);

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Change<T> {
    Add(T),
    Swap { expected: T, new: T },
}

impl<T: Atomic> Change<T> {
    /// Returns the value before. SeqCst, so that programs can build locks and flags on it.
    #[inline]
    fn apply(self, access: &Access<'_>, at: usize) -> Option<T> {
        use bytemuck::cast;
        macro_rules! on {
            ($word:expr) => {
                cast(match self {
                    Self::Add(value) => $word.fetch_add(cast(value), SeqCst),
                    Self::Swap { expected, new } => $word
                        .compare_exchange(cast(expected), cast(new), SeqCst, SeqCst)
                        .unwrap_or_else(|found| found),
                })
            };
        }
        Some(if size_of::<T>() == 8 { on!(access.word64(at)?) } else { on!(access.word32(at)?) })
    }
}

/// # Atomics
///
/// The processors of the owner's host do all of them, for other hosts on its service thread, so they
/// are atomic with each other over any mix of transports. They are not atomic with a `put`.
impl<T: Atomic> Region<T> {
    /// Adds to the item at `index`, wrapping, and gives its value before.
    pub fn fetch_add(self, w: &Worker, index: usize, value: T) -> Reply<T> {
        self.change(w, index, Change::Add(value))
    }

    /// Makes the item at `index` `new` if it is `expected`, and gives its value before either way.
    pub fn compare_swap(self, w: &Worker, index: usize, expected: T, new: T) -> Reply<T> {
        self.change(w, index, Change::Swap { expected, new })
    }

    #[inline]
    fn change(self, w: &Worker, index: usize, change: Change<T>) -> Reply<T> {
        w.bound_finished_accesses(size_of::<T>());
        match self.locate(index, 1).and_then(|at| Ok((at, self.shared_access(w)?))) {
            Ok((at, Some(access))) => w.ready_number(self.check(change.apply(&access, at))),
            Ok((at, None)) => {
                let apply = |w: &Worker, (region, at, change): (Self, usize, Change<T>)| {
                    region.check(
                        w.0.rank
                            .exposures
                            .access(region.id)
                            .and_then(|access| change.apply(&access, at)),
                    )
                };
                self.ask(w, apply, (self, at, change))
            }
            Err(error) => w.ready(Err(error)),
        }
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
