//! The pipelined copy of a buffer's bytes between two ranks, which their service threads do.
//!
//! ```text
//! inside a host   source buffer -> target's staging ----------------------------> target buffer
//! between hosts   source buffer -> source's staging -> put -> target's staging -> target buffer
//! ```

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use futures_channel::oneshot;
use serde::{Deserialize, Serialize};

use super::outgoing::SentBuffer;
use super::release::release;
use super::staging_pool::{MARGIN, STAGING_BYTES};
use super::state::{FetchRequest, ReadyToSend, transfers};
use crate::call::{Stateless, send_in, spawn_fallible};
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::gpu::{PoolGuard, event};
use crate::protocol::frame::StateKey;
use crate::rma::Region;
use crate::sys::sync::lock;
use crate::worker::{Backpressure, Worker};

/// The number of chunks of one buffer that are under way at once.
const PIPELINE_DEPTH: usize = 4;
/// The smallest chunk. Below this size, a chunk's calls cost more than its overlap saves.
const MIN_CHUNK: usize = 256 << 10;

/// Has this rank's service thread fill `into` from a buffer that `rank` has sent, and release that.
pub(super) async fn fetch(
    w: &Worker,
    rank: usize,
    rts: ReadyToSend,
    into: PoolGuard,
) -> Result<PoolGuard> {
    // No reply could bring the result, since the lane from the service thread may be paused.
    let (done, outcome) = oneshot::channel();
    let key = lock(&transfers(w).fetches).insert(FetchRequest { rank, rts, into, done });
    // For the same reason, the request must pass any calls that wait for their replies to leave.
    let service = w.service_of(w.rank());
    send_in::<Stateless, usize, _>(
        w,
        service,
        StateKey::URGENT,
        on_fetch_request,
        key,
        Backpressure::Queue,
    );
    w.flush();
    let failed = |_| Error::new(ErrorKind::Failed, "the job failed during a transfer");
    outcome.await.map_err(failed)?
}

/// Starts a task for the fetch request `key`. It runs on the target's service thread.
fn on_fetch_request(w: &Worker, _: &mut (), key: usize) {
    let FetchRequest { rank, rts, into, done } = lock(&transfers(w).fetches).remove(key);
    drop(w.spawn(async move |w| {
        let outcome = copy_buffer(w, w.service_of(rank), rts, into).await;
        release(w, rank, rts.id);
        drop(done.send(outcome));
    }));
}

/// Copies a whole buffer from the service thread `source`. Each pipeline slot is a task that copies
/// every `PIPELINE_DEPTH`th chunk.
async fn copy_buffer(
    w: &Worker,
    source: usize,
    rts: ReadyToSend,
    mut into: PoolGuard,
) -> Result<PoolGuard> {
    let ReadyToSend { id, len, was_busy, .. } = rts;
    if was_busy {
        // The pending work is awaited first, so that a long kernel holds neither a staging buffer
        // nor the copying stream.
        w.call_async(source, wait_for_pending_work, id).await?;
    }
    into.len = len;
    let into = Rc::new(RefCell::new(into));
    let chunk = len.div_ceil(PIPELINE_DEPTH).next_multiple_of(4096).clamp(MIN_CHUNK, STAGING_BYTES);
    let pipeline_slot = |first: usize| {
        let into = into.clone();
        spawn_fallible(w, async move |w| {
            for start in (first..len).step_by(PIPELINE_DEPTH * chunk) {
                copy_chunk(w, (source, id), start..len.min(start + chunk), &into).await?;
            }
            Ok(())
        })
    };
    let pipeline: Vec<_> =
        (0..len).step_by(chunk).take(PIPELINE_DEPTH).map(pipeline_slot).collect();
    let mut outcome = Ok(());
    for task in pipeline {
        outcome = outcome.and(task.await);
    }
    outcome.map(|()| Rc::into_inner(into).expect("the pipeline's tasks have ended").into_inner())
}

/// Has the source fill a staging buffer of this rank with one chunk, and copies that into `into`.
async fn copy_chunk(
    w: &Worker,
    (source, id): (usize, u64),
    part: Range<usize>,
    into: &RefCell<PoolGuard>,
) -> Result<()> {
    let staging = &transfers(w).staging;
    let staged = staging.inbound.take(w).await?;
    let gpu = into.borrow().pool.gpu;
    staging.pin_late(w, staged.region, gpu).await?;
    let sent = w.call_async(source, send_chunk, (id, part.clone(), staged.region)).await?;
    if let Err(FailedWait(message)) = sent {
        staged.retire(w);
        return Err(Error::new(ErrorKind::Gpu, message));
    }
    let copy = staging.copy_out(staged.region, &mut into.borrow_mut(), part)?;
    if let Some(copy) = copy {
        event::wait_for(copy).await?;
    }
    Ok(())
}

/// Waits for the GPU work on a sent buffer. It runs on the source's service thread.
async fn wait_for_pending_work(w: &Worker, id: u64) -> Result<(), BoxError> {
    let buffer = lock(&transfers(w).outgoing).start_fetch(id)?;
    if let SentBuffer::InPool(guard) = buffer {
        event::wait_for_work(guard.memory()).await?;
    }
    Ok(())
}

/// The error of a source that cannot tell whether its copy into the target's staging buffer has ended.
#[derive(Serialize, Deserialize)]
struct FailedWait(String);

/// Copies a part of a sent buffer into the target's staging buffer. It runs on the source's service
/// thread.
async fn send_chunk(
    w: &Worker,
    (id, part, target): (u64, Range<usize>, Region<u8>),
) -> Result<Result<(), FailedWait>, BoxError> {
    let (staging, len) = (&transfers(w).staging, part.len());
    let is_same_host = w.shared().local.position_of(w.rank_of(target.owner())).is_some();
    let outbound = if is_same_host { None } else { Some(staging.outbound.take(w).await?) };
    let staged = outbound.as_ref().map_or(target, |outbound| outbound.region);
    let buffer = lock(&transfers(w).outgoing).start_fetch(id)?;
    staging.pin_late(w, staged, buffer.gpu()).await?;
    let waited = match staging.copy_in(staged, buffer, part) {
        Ok(Some(copy)) => event::wait_for(copy).await,
        Ok(None) => Ok(()),
        Err(error) if staging.has_untracked_work(staged) => Err(error),
        Err(error) => return Err(error.into()),
    };
    if is_same_host {
        return Ok(waited.map_err(|error| FailedWait(error.to_string())));
    }
    waited?;
    staged.copy_to(w, MARGIN..MARGIN + len, target).await?;
    Ok(Ok(()))
}
