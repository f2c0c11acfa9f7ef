//! Removing sent buffers from their sender's transfer table.

use std::sync::Arc;

use super::outgoing::{OutgoingBuffers, SentBuffer};
use super::state::transfers;
use crate::gpu::{PoolGuard, PoolInner};
use crate::sys::sync::lock;
use crate::worker::Worker;

/// Tells `rank` to let its sent buffer `id` go back to its pool. A second release does nothing.
pub(super) fn release(w: &Worker, rank: usize, id: u64) {
    if rank == w.rank() {
        return release_here(w, id);
    }
    w.send(w.service_of(rank), release_here, id);
    w.flush();
}

fn release_here(w: &Worker, id: u64) {
    let guard = take_outgoing(w, &mut lock(&transfers(w).outgoing), id);
    guard.into_iter().for_each(PoolGuard::drop_without_blocking);
}

/// Takes sent buffers out of this rank's table, if all of them are idle and belong to `pool`.
pub(super) fn take_all_outgoing(
    w: &Worker,
    ids: &[u64],
    pool: &Arc<PoolInner>,
) -> Option<Vec<PoolGuard>> {
    let outgoing = &mut *lock(&transfers(w).outgoing);
    let all_idle = ids.iter().all(|&id| outgoing.is_idle_in(id, pool));
    all_idle.then(|| ids.iter().map(|&id| take_outgoing(w, outgoing, id)).collect())?
}

/// Removes a sent buffer, and wakes its sender, which may wait for room on the lane. Returns the
/// buffer, unless it was spilled or a copy still holds it.
fn take_outgoing(w: &Worker, outgoing: &mut OutgoingBuffers, id: u64) -> Option<PoolGuard> {
    let (buffer, (sender, _)) = outgoing.remove(id)?;
    w.shared().local.doorbell(sender).ring();
    match buffer {
        SentBuffer::InPool(guard) => Arc::into_inner(guard),
        SentBuffer::Spilled(..) => None,
    }
}
