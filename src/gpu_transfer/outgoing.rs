//! The buffers that a rank has sent, until their targets have fetched them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Gpu, PoolGuard, PoolInner};
use crate::platform::random::HashMap;

/// A lane that starts at this rank: the sender's index, and the target's id.
pub(super) type LaneKey = (usize, usize);

/// The bytes of a sent buffer, wherever they wait.
#[derive(Clone)]
pub(super) enum SentBuffer {
    InPool(Arc<PoolGuard>),
    /// A copy in host memory, made because the pool needed the room.
    Spilled(Gpu, Arc<Vec<u8>>),
}

impl SentBuffer {
    pub fn gpu(&self) -> Gpu {
        match self {
            Self::InPool(guard) => guard.pool.gpu,
            Self::Spilled(gpu, _) => *gpu,
        }
    }
}

struct OutgoingEntry {
    buffer: SentBuffer,
    lane: LaneKey,
    /// True once a fetch or a spill of the buffer has begun.
    is_moving: bool,
}

/// A rank's sent buffers. The methods return what they remove, to be dropped outside the lock.
#[derive(Default)]
pub(super) struct OutgoingBuffers {
    /// The buffers by id, which is the order of sending.
    entries: BTreeMap<u64, OutgoingEntry>,
    /// The number of buffers on each lane.
    by_lane: HashMap<LaneKey, usize>,
    last_id: u64,
    spilled_bytes: usize,
}

impl OutgoingBuffers {
    /// Adds a buffer, and returns its id.
    pub fn add(&mut self, guard: PoolGuard, lane: LaneKey) -> u64 {
        self.last_id += 1;
        let buffer = SentBuffer::InPool(Arc::new(guard));
        self.entries.insert(self.last_id, OutgoingEntry { buffer, lane, is_moving: false });
        *self.by_lane.entry(lane).or_default() += 1;
        self.last_id
    }

    pub fn count_on(&self, lane: LaneKey) -> usize {
        self.by_lane.get(&lane).copied().unwrap_or(0)
    }

    /// Returns a handle to a buffer's bytes, and keeps later spills away from the buffer.
    pub fn start_fetch(&mut self, id: u64) -> Result<SentBuffer> {
        let missing = || Error::new(ErrorKind::Failed, "a pool buffer left before its transfer");
        let entry = self.entries.get_mut(&id).ok_or_else(missing)?;
        entry.is_moving = true;
        Ok(entry.buffer.clone())
    }

    /// Returns true if the buffer belongs to `pool`, and no fetch or spill has a handle to it.
    pub fn is_idle_in(&self, id: u64, pool: &Arc<PoolInner>) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.idle_in(pool).is_some())
    }

    pub fn remove(&mut self, id: u64) -> Option<(SentBuffer, LaneKey)> {
        let OutgoingEntry { buffer, lane, .. } = self.entries.remove(&id)?;
        *self.by_lane.get_mut(&lane).expect("it was counted") -= 1;
        if let SentBuffer::Spilled(_, bytes) = &buffer {
            self.spilled_bytes -= bytes.len();
        }
        Some((buffer, lane))
    }

    /// Picks the buffer of a pool that would be fetched last, unless `limit` bytes are spilled.
    pub fn start_spill(
        &mut self,
        pool: &Arc<PoolInner>,
        limit: usize,
    ) -> Option<(u64, Arc<PoolGuard>)> {
        if self.spilled_bytes >= limit {
            return None;
        }
        self.entries.iter_mut().rev().find_map(|(&id, entry)| {
            let guard =
                entry.idle_in(pool).filter(|guard| matches!(guard.memory().is_idle(), Ok(true)));
            let guard = guard?.clone();
            entry.is_moving = true;
            Some((id, guard))
        })
    }

    /// Replaces a buffer with its copy in host memory, and returns the buffer.
    pub fn finish_spill(&mut self, id: u64, gpu: Gpu, bytes: Vec<u8>) -> Option<SentBuffer> {
        let entry = self.entries.get_mut(&id)?;
        self.spilled_bytes += bytes.len();
        Some(std::mem::replace(&mut entry.buffer, SentBuffer::Spilled(gpu, Arc::new(bytes))))
    }
}

impl OutgoingEntry {
    fn idle_in(&self, pool: &Arc<PoolInner>) -> Option<&Arc<PoolGuard>> {
        match &self.buffer {
            SentBuffer::InPool(guard) if !self.is_moving && Arc::ptr_eq(&guard.pool, pool) => {
                Some(guard)
            }
            _ => None,
        }
    }
}
