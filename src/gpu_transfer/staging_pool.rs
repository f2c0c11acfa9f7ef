//! A pool of staging buffers, and the queue of chunks that wait for one.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Mutex;

use futures_channel::oneshot;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Purpose, scarce_locked_memory};
use crate::rma::{Exposed, Region};
use crate::sys::sync::lock;
use crate::worker::Worker;

/// The usable size of a staging buffer, and so of the largest chunk.
pub(super) const STAGING_BYTES: usize = 1 << 20;
/// The unused bytes at each end of a staging buffer. They are as many as in any page, so that no
/// pinned page holds a neighbour's bytes.
pub(super) const MARGIN: usize = 64 << 10;
/// The number of buffers in one staging pool.
const STAGING_BUFFERS: usize = 8;
/// The same, where an RDMA device has little memory that it may register.
const SCARCE_STAGING_BUFFERS: usize = 2;

/// A pool of a few staging buffers.
#[derive(Default)]
pub(super) struct StagingPool(Mutex<StagingPoolState>);

#[derive(Default)]
struct StagingPoolState {
    all: Vec<Exposed<u8>>,
    /// The buffers that a GPU may still write, and that are never used again.
    retired: Vec<Exposed<u8>>,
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
        self.fill(w)?;
        self.enqueue(sender);
        let none_left =
            |_| Error::new(ErrorKind::Memory, "no staging memory is left for a GPU transfer");
        Ok(StagingBuffer { region: granted.await.map_err(none_left)?, pool: self })
    }

    fn enqueue(&self, waiter: oneshot::Sender<Region<u8>>) {
        let state = &mut *lock(&self.0);
        state.waiters.push_back(waiter);
        state.grant_free();
    }

    pub fn regions(&self) -> Vec<Region<u8>> {
        lock(&self.0).all.iter().map(Exposed::region).collect()
    }

    /// Makes the pool's buffers, unless it has some.
    pub fn fill(&self, w: &Worker) -> Result<()> {
        let state = &mut *lock(&self.0);
        if !state.all.is_empty() {
            return Ok(());
        }
        let is_scarce = w.shared().local.memory.is_registered() && scarce_locked_memory();
        for _ in 0..if is_scarce { SCARCE_STAGING_BUFFERS } else { STAGING_BUFFERS } {
            match state.add(w) {
                Ok(()) => {}
                Err(error) if state.all.is_empty() => return Err(error),
                // With fewer staging buffers, copies are only slower.
                Err(_) => break,
            }
        }
        Ok(())
    }
}

impl StagingBuffer<'_> {
    /// Keeps the buffer from all further use, and gives the pool a new one.
    pub fn retire(self, w: &Worker) {
        let this = ManuallyDrop::new(self);
        let state = &mut *lock(&this.pool.0);
        state.retired.extend(state.all.extract_if(.., |it| it.region().id == this.region.id));
        if state.add(w).is_err() && state.all.is_empty() {
            state.waiters.clear();
        }
        state.grant_free();
    }
}

impl StagingPoolState {
    fn add(&mut self, w: &Worker) -> Result<()> {
        let bytes = Buffer::unfilled(w.allocator(), Purpose::Bounce, STAGING_BYTES + 2 * MARGIN)?;
        let staged = w.expose(bytes)?;
        self.free.push(staged.region());
        self.all.push(staged);
        Ok(())
    }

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
