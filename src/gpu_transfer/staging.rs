//! Staging buffers: the host memory that chunks pass through. It is shared inside the host,
//! registered with the RDMA device, and pinned for CUDA by every rank that copies to or from it.
//!
//! A staging buffer lasts as long as its rank. If its pages went back to the system, the pins that
//! other ranks hold would silently name the old ones.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Mutex;

use futures_channel::oneshot;

use super::outgoing::SentBuffer;
use crate::error::Result;
use crate::gpu::{Gpu, PoolGuard};
use crate::memory::RegionId;
use crate::memory::{Buffer, Purpose};
use crate::platform::random::HashMap;
use crate::rma::{Exposed, Region};
use crate::sys::cuda::{Event, Memory};
use crate::sys::sync::lock;
use crate::worker::Worker;

/// The usable size of a staging buffer, and so of the largest chunk.
pub(super) const STAGING_BYTES: usize = 1 << 20;
/// The unused bytes at each end of a staging buffer. They are as many as in any page, so that no
/// pinned page holds a neighbour's bytes.
pub(super) const MARGIN: usize = 64 << 10;
/// The most buffers that one staging pool makes.
const MAX_STAGING_BUFFERS: usize = 8;

/// A rank's staging buffers, and the pins that it holds. Only the service thread uses them.
///
/// The pins must end before the region table frees the pages under them. The rank's extensions do
/// not see to that: the region table may be made after this, and is then dropped from the map first.
/// But each `Exposed` in the pools keeps the table alive, and the pools are dropped after the pins.
#[derive(Default)]
pub(super) struct Staging {
    /// The staging buffers of this host that this rank has pinned for CUDA, by owner and id. They
    /// are declared first, so that they are dropped before the pools.
    pins: Mutex<HashMap<(usize, RegionId), Memory>>,
    /// The buffers for chunks that arrive. Each direction has its own pool, so that two ranks that
    /// fetch from each other cannot use up what the other waits for.
    pub inbound: StagingPool,
    /// The buffers for chunks that leave for another host.
    pub outbound: StagingPool,
}

impl Staging {
    /// Starts a copy of a part of `from` into a staging buffer of this host. Returns the copy's
    /// event, or `None` if the copy has ended.
    pub fn copy_in(
        &self,
        w: &Worker,
        staged: Region<u8>,
        from: SentBuffer,
        part: Range<usize>,
    ) -> Result<Option<Event>> {
        let from = match from {
            SentBuffer::InPool(guard) => guard,
            SentBuffer::Spilled(gpu, bytes) => {
                return self.with_pinned(w, staged, gpu, |staged| {
                    staged.upload(&bytes[part]).map(|()| None)
                });
            }
        };
        let (gpu, source) = (from.pool.gpu, (from.memory(), part));
        self.with_pinned(w, staged, gpu, |staged| {
            if from.memory().is_on_device() {
                staged.copy_from(0, source, &gpu.device().outbound).map(Some)
            } else {
                staged.copy_on_host(0, source).map(|()| None)
            }
        })
    }

    /// Starts a copy from a staging buffer into a part of `into`. Returns the copy's event, or
    /// `None` if the copy has ended.
    pub fn copy_out(
        &self,
        w: &Worker,
        staged: Region<u8>,
        into: &mut PoolGuard,
        part: Range<usize>,
    ) -> Result<Option<Event>> {
        let (gpu, into) = (into.pool.gpu, into.memory_mut());
        self.with_pinned(w, staged, gpu, |staged| {
            let source = (&*staged, 0..part.len());
            if into.is_on_device() {
                into.copy_from(part.start, source, &gpu.device().inbound).map(Some)
            } else {
                into.copy_on_host(part.start, source).map(|()| None)
            }
        })
    }

    /// Calls `f` with a staging buffer as CUDA memory, which is pinned on first use.
    fn with_pinned<R>(
        &self,
        w: &Worker,
        staged: Region<u8>,
        gpu: Gpu,
        f: impl FnOnce(&mut Memory) -> Result<R>,
    ) -> Result<R> {
        match lock(&self.pins).entry((staged.owner(), staged.id)) {
            Entry::Occupied(pinned) => f(pinned.into_mut()),
            Entry::Vacant(entry) => f(entry.insert(pin(w, staged, gpu)?)),
        }
    }
}

/// Pins a staging buffer of this host for CUDA, without its margins.
fn pin(w: &Worker, staged: Region<u8>, gpu: Gpu) -> Result<Memory> {
    let local = &w.shared().local;
    let start = local
        .position_of(w.rank_of(staged.owner()))
        .and_then(|position| local.memory.access(position, staged.id))
        .and_then(|access| access.address_of(MARGIN..MARGIN + STAGING_BYTES))
        .ok_or_else(|| staged.closed_error())?;
    // SAFETY: the mapping is kept. A staging buffer stays exposed until its job has ended, so it
    // keeps its pages, and nobody has a reference to it.
    unsafe { Memory::register(gpu.device(), start, STAGING_BYTES, local.memory.clone()) }
}

/// A pool of a few staging buffers, which are made when needed.
#[derive(Default)]
pub(super) struct StagingPool(Mutex<StagingPoolState>);

#[derive(Default)]
struct StagingPoolState {
    all: Vec<Exposed<u8>>,
    free: Vec<Region<u8>>,
    waiters: VecDeque<oneshot::Sender<Region<u8>>>,
}

/// A staging buffer in use. It goes back to its pool on drop.
pub(super) struct StagingBuffer<'a> {
    pub region: Region<u8>,
    pool: &'a StagingPool,
}

impl StagingPool {
    /// Takes a staging buffer. Waiters are served in turn.
    pub async fn take(&self, w: &Worker) -> Result<StagingBuffer<'_>> {
        let (sender, granted) = oneshot::channel();
        self.enqueue(w, sender)?;
        Ok(StagingBuffer { region: granted.await.expect("the pool keeps its waiters"), pool: self })
    }

    /// Adds a waiter to the queue, after growing the pool if no buffer is free.
    fn enqueue(&self, w: &Worker, waiter: oneshot::Sender<Region<u8>>) -> Result<()> {
        let state = &mut *lock(&self.0);
        if state.free.is_empty() && state.all.len() < MAX_STAGING_BUFFERS {
            let bytes =
                Buffer::unfilled(w.allocator(), Purpose::Bounce, STAGING_BYTES + 2 * MARGIN);
            match bytes.and_then(|bytes| w.expose(bytes)) {
                Ok(staged) => {
                    state.free.push(staged.region());
                    state.all.push(staged);
                }
                Err(error) if state.all.is_empty() => return Err(error),
                // With fewer staging buffers, copies are only slower.
                Err(_) => {}
            }
        }
        state.waiters.push_back(waiter);
        state.grant_free();
        Ok(())
    }
}

impl StagingPoolState {
    /// Gives the free buffers to the first waiters that have not been dropped.
    fn grant_free(&mut self) {
        while let Some(&staged) = self.free.last()
            && let Some(waiter) = self.waiters.pop_front()
        {
            if waiter.send(staged).is_ok() {
                self.free.pop();
            }
        }
    }
}

impl Drop for StagingBuffer<'_> {
    fn drop(&mut self) {
        let state = &mut *lock(&self.pool.0);
        state.free.push(self.region);
        state.grant_free();
    }
}
