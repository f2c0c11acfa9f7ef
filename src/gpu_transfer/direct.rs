//! Moving a buffer between two pools of one process, with one copy and no staging.

use super::outgoing::SentBuffer;
use super::release::release;
use super::state::{ReadyToSend, transfers};
use crate::error::Result;
use crate::gpu::{PoolGuard, event};
use crate::platform::blocking_pool::run_blocking;
use crate::sys::sync::lock;
use crate::worker::Worker;

/// Fills `into` from a buffer that this rank has sent, and releases that.
pub(super) async fn fetch(w: &Worker, rts: ReadyToSend, mut into: PoolGuard) -> Result<PoolGuard> {
    let sent = lock(&transfers(w).outgoing).start_fetch(rts.id)?;
    into.len = rts.len;
    let outcome = copy(sent, into).await;
    release(w, w.rank(), rts.id);
    outcome
}

/// A copy between GPUs is only queued: both buffers know of it, and order their later work behind it.
async fn copy(sent: SentBuffer, mut into: PoolGuard) -> Result<PoolGuard> {
    let from = match sent {
        SentBuffer::InPool(from) => from,
        SentBuffer::Spilled(_, bytes) => {
            return run_blocking(move || into.memory_mut().upload(&bytes).map(|()| into)).await?;
        }
    };
    // The program's work is awaited first, so that a long kernel does not hold the copying stream.
    event::wait_for_work(from.memory()).await?;
    if from.memory().is_on_device() {
        let stream = &into.pool.gpu.device().direct;
        into.memory_mut().copy_from(0, (from.memory(), 0..from.len), stream).map(|_| into)
    } else {
        let copy =
            move || into.memory_mut().copy_on_host(0, (from.memory(), 0..from.len)).map(|()| into);
        run_blocking(copy).await?
    }
}
