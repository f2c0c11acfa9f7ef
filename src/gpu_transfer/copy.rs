//! The service threads move a buffer's bytes, several chunks at a time.
//!
//! ```text
//! inside a host   source buffer -> target's berth ------------------------------> target buffer
//! between hosts   source buffer -> source's berth -> put -> target's berth -----> target buffer
//! ```

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use futures_channel::oneshot;

use super::outgoing::Cargo;
use super::staging::{BERTH_BYTES, MARGIN};
use super::state::{Notice, Order, dismiss, dock};
use crate::call::{Stateless, send_in, spawn_fallible};
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::gpu::Loan;
use crate::protocol::frame::StateKey;
use crate::rma::Region;
use crate::sys::sync::lock;
use crate::worker::{Backpressure, Worker};

/// How many chunks of one buffer are under way at once.
const STRANDS: usize = 4;
/// Below this, a chunk's calls cost more than its overlap saves.
const MIN_CHUNK: usize = 256 << 10;

/// Fills `into` from a buffer in the dock of `rank`, and lets that one go.
pub(super) async fn fetch(w: &Worker, rank: usize, notice: Notice, into: Loan) -> Result<Loan> {
    // No reply could bring the result, since the lane from the service thread may be shut.
    let (done, outcome) = oneshot::channel();
    let key = lock(&dock(w).orders).insert(Order { rank, notice, into, done });
    // For the same reason, the order must pass any calls that wait for their replies to leave.
    let service = w.service_of(w.rank());
    send_in::<Stateless, usize, _>(
        w,
        service,
        StateKey::URGENT,
        carry_out,
        key,
        Backpressure::Queue,
    );
    w.flush();
    let failed = |_| Error::new(ErrorKind::Failed, "the job failed during a transfer");
    outcome.await.map_err(failed)?
}

fn carry_out(w: &Worker, _: &mut (), key: usize) {
    let Order { rank, notice, into, done } = lock(&dock(w).orders).remove(key);
    drop(w.spawn(async move |w| {
        let outcome = pull(w, w.service_of(rank), notice, into).await;
        dismiss(w, rank, notice.id);
        drop(done.send(outcome));
    }));
}

async fn pull(w: &Worker, source: usize, notice: Notice, mut into: Loan) -> Result<Loan> {
    let Notice { id, len, was_busy, .. } = notice;
    if was_busy {
        // Awaited apart, so that a long kernel holds neither a berth nor the copying stream.
        w.call_async(source, finish_work, id).await?;
    }
    into.len = len;
    let into = Rc::new(RefCell::new(into));
    let chunk = len.div_ceil(STRANDS).next_multiple_of(4096).clamp(MIN_CHUNK, BERTH_BYTES);
    let strand = |first: usize| {
        let into = into.clone();
        spawn_fallible(w, async move |w| {
            for start in (first..len).step_by(STRANDS * chunk) {
                pull_chunk(w, (source, id), start..len.min(start + chunk), &into).await?;
            }
            Ok(())
        })
    };
    let strands: Vec<_> = (0..len).step_by(chunk).take(STRANDS).map(strand).collect();
    let mut outcome = Ok(());
    for strand in strands {
        outcome = outcome.and(strand.await);
    }
    outcome.map(|()| Rc::into_inner(into).expect("the strands have ended").into_inner())
}

async fn pull_chunk(
    w: &Worker,
    (source, id): (usize, u64),
    part: Range<usize>,
    into: &RefCell<Loan>,
) -> Result<()> {
    let staging = &dock(w).staging;
    let berth = staging.inbound.take(w).await?;
    w.call_async(source, fill, (id, part.clone(), berth.region)).await?;
    let copy = staging.unload(w, berth.region, &mut into.borrow_mut(), part)?;
    if let Some(copy) = copy {
        crate::gpu::event::wait_for(copy).await?;
    }
    Ok(())
}

/// On the source's service thread.
async fn finish_work(w: &Worker, id: u64) -> Result<(), BoxError> {
    let cargo = lock(&dock(w).outgoing).fetch(id)?;
    let pending =
        if let Cargo::InPool(loan) = cargo { loan.memory().pending() } else { Vec::new() };
    for work in pending {
        crate::gpu::event::wait_for(work).await?;
    }
    Ok(())
}

/// On the source's service thread: brings a part of a buffer into the target's berth.
async fn fill(
    w: &Worker,
    (id, part, theirs): (u64, Range<usize>, Region<u8>),
) -> Result<(), BoxError> {
    let (staging, len) = (&dock(w).staging, part.len());
    let is_near = w.shared().local.position_of(w.rank_of(theirs.owner())).is_some();
    let ours = if is_near { None } else { Some(staging.outbound.take(w).await?) };
    let berth = ours.as_ref().map_or(theirs, |ours| ours.region);
    let cargo = lock(&dock(w).outgoing).fetch(id)?;
    let copy = staging.load(w, berth, cargo, part)?;
    if let Some(copy) = copy {
        crate::gpu::event::wait_for(copy).await?;
    }
    if !is_near {
        berth.copy_to(w, MARGIN..MARGIN + len, theirs).await?;
    }
    Ok(())
}
