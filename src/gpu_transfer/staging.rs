//! Staging buffers: the host memory that chunks pass through. It is shared inside the host,
//! registered with the RDMA device, and pinned for CUDA by every rank that copies to or from it.
//!
//! Pinning may wait for every kernel on the GPU, and an NCCL kernel may be waiting for this very
//! transfer. So the buffers are made and pinned along with the pools, and not when a call arrives.
//!
//! A staging buffer lasts as long as its rank. If its pages went back to the system, the pins that
//! other ranks hold would silently name the old ones.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::outgoing::SentBuffer;
use super::staging_pool::{MARGIN, STAGING_BYTES, StagingPool};
use crate::error::Result;
use crate::gpu::{Gpu, PoolGuard};
use crate::log::report;
use crate::memory::RegionId;
use crate::platform::blocking_pool::run_blocking;
use crate::platform::random::HashMap;
use crate::rma::Region;
use crate::sys::cuda::{Event, Memory};
use crate::sys::sync::lock;
use crate::transport::LocalRank;
use crate::worker::Worker;

/// A rank's staging buffers, and the pins that it holds. Only the service thread copies through them.
///
/// The pins must end before the region table frees the pages under them. The rank's extensions do
/// not see to that: the region table may be made after this, and is then dropped from the map first.
/// But each `Exposed` in the pools keeps the table alive, and the pools are dropped after the pins.
#[derive(Default)]
pub(super) struct Staging {
    /// They are declared first, so that they are dropped before the pools.
    pins: Pins,
    /// The buffers for chunks that arrive. Each direction has its own pool, so that two ranks that
    /// fetch from each other cannot use up what the other waits for.
    pub inbound: StagingPool,
    /// The buffers for chunks that leave for another host.
    pub outbound: StagingPool,
}

/// The staging buffers of this host that this rank has pinned for CUDA.
#[derive(Default)]
struct Pins {
    /// By owner and id. Nobody holds this lock while it pins.
    pinned: Mutex<HashMap<(usize, RegionId), Memory>>,
    /// Held while a thread pins, so that no buffer is pinned twice.
    pinning: Mutex<()>,
}

/// Logs a failure to prepare staging memory. A pool is of use without it, and a transfer tries again.
fn put_off_on_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        report!(warn, "the staging memory for GPU transfers is left to the first of them: {error}");
    }
}

impl Staging {
    /// Makes and pins the staging buffers that this rank can come to need.
    pub fn prepare(&self, w: &Worker, gpu: Gpu) {
        let (local, ranks) = (&w.shared().local, w.shape().ranks);
        let has_far_ranks = (0..ranks).any(|rank| local.position_of(rank).is_none());
        let prepare = |is_needed: bool, pool: &StagingPool| {
            if !is_needed {
                return Ok(());
            }
            pool.fill(w)?;
            self.pin_near(w, gpu, &pool.regions())
        };
        let inbound = prepare(ranks > 1, &self.inbound);
        put_off_on_failure(inbound.and_then(|()| prepare(has_far_ranks, &self.outbound)));
    }

    /// Pins those of the job's staging buffers that are on this host.
    pub fn pin_neighbours(&self, w: &Worker, gpu: Gpu, all: &[Region<u8>]) {
        put_off_on_failure(self.pin_near(w, gpu, all));
    }

    fn pin_near(&self, w: &Worker, gpu: Gpu, all: &[Region<u8>]) -> Result<()> {
        let local = &w.shared().local;
        let with_ranks = all.iter().map(|&staged| (w.rank_of(staged.owner()), staged));
        let mut near = with_ranks.filter(|&(rank, _)| local.position_of(rank).is_some());
        near.try_for_each(|(rank, staged)| self.pins.pin(local, rank, staged, gpu))
    }

    /// Has a helper pin a staging buffer, if no collective pool has. That is so when its owner named
    /// a pool of its own, or this rank made none.
    pub async fn pin_late(
        self: &Arc<Self>,
        w: &Worker,
        staged: Region<u8>,
        gpu: Gpu,
    ) -> Result<()> {
        if self.pins.has(staged) {
            return Ok(());
        }
        let (staging, local, rank) =
            (self.clone(), w.shared().local.clone(), w.rank_of(staged.owner()));
        run_blocking(move || staging.pins.pin(&local, rank, staged, gpu)).await?
    }

    /// Starts a copy of a part of `from` into a staging buffer of this host. Returns the copy's
    /// event, or `None` if the copy has ended.
    pub fn copy_in(
        &self,
        staged: Region<u8>,
        from: SentBuffer,
        part: Range<usize>,
    ) -> Result<Option<Event>> {
        let from = match from {
            SentBuffer::InPool(guard) => guard,
            SentBuffer::Spilled(_, bytes) => {
                return self.pins.with(staged, |staged| staged.upload(&bytes[part]).map(|()| None));
            }
        };
        let (gpu, source) = (from.pool.gpu, (from.memory(), part));
        self.pins.with(staged, |staged| {
            if from.memory().is_on_device() {
                staged.copy_from(0, source, &gpu.device().outbound).map(Some)
            } else {
                staged.copy_on_host(0, source).map(|()| None)
            }
        })
    }

    /// Whether a copy into a staging buffer may have started, and nothing tells its end.
    pub fn has_untracked_work(&self, staged: Region<u8>) -> bool {
        self.pins.with(staged, |staged| staged.has_untracked_work())
    }

    /// Starts a copy from a staging buffer into a part of `into`. Returns the copy's event, or
    /// `None` if the copy has ended.
    pub fn copy_out(
        &self,
        staged: Region<u8>,
        into: &mut PoolGuard,
        part: Range<usize>,
    ) -> Result<Option<Event>> {
        let (gpu, into) = (into.pool.gpu, into.memory_mut());
        self.pins.with(staged, |staged| {
            let source = (&*staged, 0..part.len());
            if into.is_on_device() {
                into.copy_from(part.start, source, &gpu.device().inbound).map(Some)
            } else {
                into.copy_on_host(part.start, source).map(|()| None)
            }
        })
    }
}

impl Pins {
    fn has(&self, staged: Region<u8>) -> bool {
        lock(&self.pinned).contains_key(&(staged.owner(), staged.id))
    }

    /// Calls `f` with a pinned staging buffer as CUDA memory.
    fn with<R>(&self, staged: Region<u8>, f: impl FnOnce(&mut Memory) -> R) -> R {
        f(lock(&self.pinned).get_mut(&(staged.owner(), staged.id)).expect("it was pinned first"))
    }

    /// Pins a staging buffer of `rank`, without its margins, unless it is pinned.
    fn pin(&self, local: &LocalRank, rank: usize, staged: Region<u8>, gpu: Gpu) -> Result<()> {
        let _turn = lock(&self.pinning);
        if self.has(staged) {
            return Ok(());
        }
        let start = local
            .position_of(rank)
            .and_then(|position| local.memory.access(position, staged.id))
            .and_then(|access| access.address_of(MARGIN..MARGIN + STAGING_BYTES))
            .ok_or_else(|| staged.closed_error())?;
        // SAFETY: the mapping is kept. A staging buffer stays exposed until its job has ended, so it
        // keeps its pages, and nobody has a reference to it.
        let memory =
            unsafe { Memory::register(gpu.device(), start, STAGING_BYTES, local.memory.clone()) }?;
        lock(&self.pinned).insert((staged.owner(), staged.id), memory);
        Ok(())
    }
}
