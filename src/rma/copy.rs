//! Puts and gets. Inside a host each is a copy on shared memory. Between hosts it is RDMA under a
//! lease, a direct access, or else a call to the owner's service thread.

use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use super::direct::Direct;
use super::lease::{self, LeasedTarget, lease_table};
use super::region::Region;
use super::table::region_table;
use crate::call::{
    CapturesNothing, Reply, Stateless, Value, View, Wire, bound_finished_accesses, call_in,
    refuse_captures, spawn_fallible, within_limit,
};
use crate::error::{Error, Result};
use crate::lane::DecodeContext;
use crate::memory::{Access, Block, Buffer, Purpose};
use crate::protocol::codec::CodecError;
use crate::protocol::frame::StateKey;
use crate::transport::{Direction, Operation};
use crate::worker::Worker;

/// The most bytes of a get inside a host that wait in its reply, and get their buffer only when it is
/// taken. That saves a small get an allocation.
const MAX_PLAIN_BYTES: usize = 64;

/// How this thread reaches some bytes of a region on another host.
enum RemotePath<'a> {
    /// The network moves a block of ours.
    Transfer(TransferPath<'a>),
    /// A direct access, with the bytes in its messages.
    Message(Direct<'a>),
    /// A call to the owner's service thread.
    Service,
}

enum TransferPath<'a> {
    Rdma(LeasedTarget),
    Tagged(Direct<'a>),
}

impl TransferPath<'_> {
    /// Moves a part of a block, and then makes the result out of the block.
    fn start<R: 'static>(
        self,
        w: &Worker,
        direction: Direction,
        local: (Arc<Block>, Range<usize>),
        finish: impl FnOnce(Arc<Block>) -> R + 'static,
    ) -> Reply<R> {
        match self {
            Self::Rdma(target) => lease::transfer(w, target, direction, local, finish),
            Self::Tagged(direct) => direct.transfer(direction, local, finish),
        }
    }

    /// Moves a whole block, and then makes the result out of it.
    fn start_whole<R: 'static>(
        self,
        w: &Worker,
        direction: Direction,
        block: Block,
        finish: fn(Block) -> R,
    ) -> Reply<R> {
        let whole = 0..block.len();
        self.start(w, direction, (Arc::new(block), whole), move |block| {
            finish(Arc::into_inner(block).expect("only the transfer had it"))
        })
    }
}

impl<T: Pod> Region<T> {
    /// Copies `items` into the region at `offset`. They are there when the reply comes.
    #[inline]
    pub fn put(self, w: &Worker, offset: usize, items: &[T]) -> Reply<()> {
        let bytes = bytemuck::cast_slice(items);
        match self.begin(w, offset, items.len()) {
            Ok((at, Some(access))) => {
                let written = access.write(at, bytes);
                // Ending the access after the reply is made would keep that out of registers.
                drop(access);
                Reply::ready_plain(w, self.or_closed(written))
            }
            Ok((at, None)) => {
                self.remotely(w, at, bytes.len(), |path| self.put_by(w, path, at, bytes))
            }
            Err(error) => Reply::ready(w, Err(error)),
        }
    }

    fn put_by(
        self,
        w: &Worker,
        path: RemotePath<'_>,
        at: usize,
        bytes: &[u8],
    ) -> Result<Reply<()>> {
        Ok(match path {
            RemotePath::Transfer(path)
                if let Ok(block) = w.allocator().copy_of(Purpose::Bounce, bytes) =>
            {
                path.start_whole(w, Direction::Write, block, drop)
            }
            RemotePath::Message(direct) => direct.request(Operation::Write, bytes, |_, _| Ok(())),
            _ => {
                let put = |w: &Worker, ((region, at), bytes): ((Self, usize), &[u8])| {
                    region.serve(w, |access| access.write(at, bytes))
                };
                self.call_service(w, put, View((self, at), bytes))
            }
        })
    }

    /// Copies a buffer into the region at `offset`. Between hosts, this saves [`put`](Self::put)'s copy
    /// into the runtime's memory. The buffer comes back once it has been read.
    pub fn put_buffer(self, w: &Worker, offset: usize, buffer: Buffer<T>) -> Reply<Buffer<T>> {
        match self.begin(w, offset, buffer.len()) {
            Ok((at, Some(access))) => {
                let written = self.or_closed(access.write(at, bytemuck::cast_slice(&buffer)));
                Reply::ready(w, written.map(|()| buffer))
            }
            Ok((at, None)) => self.remotely(w, at, size_of_val(&*buffer), |path| match path {
                RemotePath::Transfer(path) => move_buffer(w, path, Direction::Write, buffer),
                path => {
                    let put = self.put_by(w, path, at, bytemuck::cast_slice(&buffer))?;
                    Ok(spawn_fallible(w, async move |_| put.await.map(|()| buffer)))
                }
            }),
            Err(error) => Reply::ready(w, Err(error)),
        }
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
        F: Fn(&Worker, A) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        let bytes = bytemuck::cast_slice(items);
        let put = || {
            let (at, access) = (self.byte_offset(offset, items.len())?, self.shared_access(w)?);
            let written =
                access.map(|access| self.or_closed(access.write(at, bytes))).transpose()?;
            Ok((at, written.is_some()))
        };
        match put() {
            Ok((_, true)) => w.call(self.owner(), move |w, a: A| f(w, a), a),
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
                    self.owner(),
                    StateKey::NONE,
                    write_and_call,
                    View((self, at, a), bytes),
                )
            }
            Err(error) => Reply::ready(w, Err(error)),
        }
    }

    /// Copies a range of items into a new buffer.
    #[inline]
    pub fn get(self, w: &Worker, range: impl RangeBounds<usize>) -> Reply<Buffer<T>> {
        let (offset, len) = self.resolve(range);
        match self.begin(w, offset, len) {
            // With its size known, one item is copied without a call.
            Ok((at, Some(access))) if len == 1 && size_of::<T>() <= MAX_PLAIN_BYTES => {
                let item = &mut [0; MAX_PLAIN_BYTES][..size_of::<T>()];
                let read = access.read(at, item);
                drop(access);
                Reply::ready_encoded(w, self.or_closed(read).map(|()| &*item), decode_item)
            }
            Ok((at, Some(access))) if len * size_of::<T>() <= MAX_PLAIN_BYTES => {
                let bytes = &mut [0; MAX_PLAIN_BYTES][..len * size_of::<T>()];
                let read = self.or_closed(access.read(at, bytes));
                Reply::ready_encoded(w, read.map(|()| &*bytes), decode_buffer)
            }
            Ok((at, Some(access))) => {
                Reply::ready(w, self.copy_out(w, &access, at, len, Purpose::Buffers))
            }
            Ok((at, None)) => {
                self.remotely(w, at, len * size_of::<T>(), |path| self.get_by(w, path, at, len))
            }
            Err(error) => Reply::ready(w, Err(error)),
        }
    }

    fn get_by(
        self,
        w: &Worker,
        path: RemotePath<'_>,
        at: usize,
        len: usize,
    ) -> Result<Reply<Buffer<T>>> {
        match path {
            RemotePath::Transfer(path) => {
                match Buffer::unfilled(w.allocator(), Purpose::Buffers, len) {
                    Ok(buffer) => move_buffer(w, path, Direction::Read, buffer),
                    Err(no_memory) => {
                        // A made-up length must give the region's error, so the owner checks the range's end.
                        let end =
                            self.get_by(w, RemotePath::Service, at + len * size_of::<T>(), 0)?;
                        Ok(spawn_fallible(w, async move |_| {
                            end.await.and(Err::<_, Error>(no_memory))
                        }))
                    }
                }
            }
            RemotePath::Message(direct) => Ok(direct.request(Operation::Read, &[], decode_buffer)),
            RemotePath::Service => {
                let get = |w: &Worker, (region, at, len): (Self, usize, usize)| {
                    region.serve(w, |access| {
                        Some(region.copy_out(w, access, at, len, Purpose::Bounce))
                    })?
                };
                Ok(self.call_service(w, get, (self, at, len)))
            }
        }
    }

    /// Fills a buffer with the items from `offset` on, and gives it back. Between hosts, the network
    /// writes straight into a large one. After an error the buffer is gone.
    pub fn get_buffer(self, w: &Worker, offset: usize, mut buffer: Buffer<T>) -> Reply<Buffer<T>> {
        match self.begin(w, offset, buffer.len()) {
            Ok((at, Some(access))) => {
                let read = self.or_closed(access.read(at, bytemuck::cast_slice_mut(&mut buffer)));
                Reply::ready(w, read.map(|()| buffer))
            }
            Ok((at, None)) => self.remotely(w, at, size_of_val(&*buffer), |path| match path {
                RemotePath::Transfer(path) => move_buffer(w, path, Direction::Read, buffer),
                path => {
                    let got = self.get_by(w, path, at, buffer.len())?;
                    Ok(spawn_fallible(w, async move |_| {
                        buffer.copy_from_slice(&got.await?);
                        Ok(buffer)
                    }))
                }
            }),
            Err(error) => Reply::ready(w, Err(error)),
        }
    }

    /// Fills `items` from `offset` on, and runs this worker's calls until they are there. Like any
    /// wait, it is an error in a handler or a task. After an error, `items` are unchanged.
    ///
    /// Between hosts the items pass through a buffer, which [`get_buffer`](Self::get_buffer) avoids.
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
    /// let mine = w.expose(w.buffer_from(&[w.id(); 10])?)?;
    /// let mut theirs = [0; 3];
    /// w.all_gather(mine.region())?[1].get_into(w, 7, &mut theirs)?;
    /// assert_eq!(theirs, [1; 3]);
    /// # w.barrier()?; Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn get_into(self, w: &Worker, offset: usize, items: &mut [T]) -> Result<()> {
        w.pass_wait()?;
        match (self.byte_offset(offset, items.len())?, self.shared_access(w)?) {
            (at, Some(access)) => self.or_closed(access.read(at, bytemuck::cast_slice_mut(items))),
            (_, None) => self.get_into_remotely(w, offset, items),
        }
    }

    #[inline(never)]
    fn get_into_remotely(self, w: &Worker, offset: usize, items: &mut [T]) -> Result<()> {
        items.copy_from_slice(&self.get(w, offset..offset + items.len()).wait()?);
        Ok(())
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

    /// Checks a range. Returns its first byte, and an access if the region is on this host.
    #[inline(always)]
    fn begin(self, w: &Worker, offset: usize, len: usize) -> Result<(usize, Option<Access<'_>>)> {
        bound_finished_accesses(w, len.saturating_mul(size_of::<T>()));
        Ok((self.byte_offset(offset, len)?, self.shared_access(w)?))
    }

    /// Waits for room under the in-flight limit, and then starts an access on the best path to so many
    /// `bytes` on another host.
    #[inline(never)]
    fn remotely<R: 'static>(
        self,
        w: &Worker,
        at: usize,
        bytes: usize,
        start: impl FnOnce(RemotePath<'_>) -> Result<Reply<R>>,
    ) -> Reply<R> {
        // A transfer takes none of the owner's memory, so several go at once whatever their size.
        let may_transfer = || matches!(self.path(w, at, bytes), RemotePath::Transfer(_));
        let weight = if bytes > 2 << 20 && may_transfer() { 2 << 20 } else { bytes };
        // The path is found after the wait: a lease held during it would hold up its revocation.
        within_limit(w, weight, || {
            start(self.path(w, at, bytes)).unwrap_or_else(|error| Reply::ready(w, Err(error)))
        })
    }

    fn path(self, w: &Worker, at: usize, bytes: usize) -> RemotePath<'_> {
        let (owner, rank) = (self.owner(), w.rank_of(self.owner()));
        if !w.shared().fabric.has_rdma_to(rank) {
            return match Direct::new(w, owner, self.id, at, bytes) {
                Some(direct) if direct.is_small() => RemotePath::Message(direct),
                Some(direct) => RemotePath::Transfer(TransferPath::Tagged(direct)),
                None => RemotePath::Service,
            };
        }
        // An empty or out-of-bounds range goes to the owner: a device cannot refuse it harmlessly.
        match lease_table(w).find(rank, self.id) {
            Some(lease) if bytes > 0 && at + bytes <= lease.range.len => {
                RemotePath::Transfer(TransferPath::Rdma(LeasedTarget { owner, lease, offset: at }))
            }
            _ => RemotePath::Service,
        }
    }

    /// Does a copy for another host, and grants its rank a lease for later ones. It runs on the
    /// owner's service thread.
    fn serve<R>(self, w: &Worker, f: impl FnOnce(&Access<'_>) -> Option<R>) -> Result<R> {
        lease::grant(w, self.id, w.rank_of(w.caller()));
        self.or_closed(region_table(w).access(self.id).and_then(|access| f(&access)))
    }
}

impl Region<u8> {
    /// Copies a range of this region to the same offsets of `target`. This region must be of this
    /// rank, and not a slice.
    pub(crate) fn copy_to(self, w: &Worker, range: Range<usize>, target: Self) -> Reply<()> {
        let table = region_table(w);
        let source = || self.or_closed(table.access(self.id));
        match target.begin(w, range.start, range.len()) {
            Ok((_, Some(into))) => {
                let copy = |source: Access<'_>| target.or_closed(source.copy_to(range, &into));
                Reply::ready_plain(w, source().and_then(copy))
            }
            Ok((at, None)) => target.remotely(w, at, range.len(), |path| match path {
                RemotePath::Transfer(path) => {
                    let (_open, block) = (source()?, self.or_closed(table.share(self.id))?);
                    Ok(path.start(w, Direction::Write, (block, range), drop))
                }
                path => {
                    let mut bytes = vec![0; range.len()];
                    self.or_closed(source()?.read(range.start, &mut bytes))?;
                    target.put_by(w, path, at, &bytes)
                }
            }),
            Err(error) => Reply::ready(w, Err(error)),
        }
    }
}

/// Has the network read or fill a buffer that is not empty, and then gives it back.
fn move_buffer<T: Pod>(
    w: &Worker,
    path: TransferPath<'_>,
    direction: Direction,
    buffer: Buffer<T>,
) -> Result<Reply<Buffer<T>>> {
    let block = buffer.into_block(w.allocator())?.expect("an empty access is no transfer");
    if matches!(path, TransferPath::Tagged(_)) {
        w.metrics().access_bytes_moved.add(block.len() as u64);
    }
    Ok(path.start_whole(w, direction, block, |block| Buffer::new(Some(block))))
}

/// Makes a buffer of the bytes that a get has read.
fn decode_buffer<T: Pod>(
    bytes: &[u8],
    context: DecodeContext<'_>,
) -> Result<Buffer<T>, CodecError> {
    Buffer::copy_of(context.allocator, bytes).map(Buffer::<u8>::cast).map_err(CodecError::wrap)
}

/// As `decode_buffer`, for one item.
fn decode_item<T: Pod>(bytes: &[u8], context: DecodeContext<'_>) -> Result<Buffer<T>, CodecError> {
    let mut buffer =
        Buffer::unfilled(context.allocator, Purpose::Buffers, 1).map_err(CodecError::wrap)?;
    buffer[0] = bytemuck::pod_read_unaligned(bytes);
    Ok(buffer)
}
