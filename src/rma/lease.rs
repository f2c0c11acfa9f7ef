//! Leases, which make RDMA on a region safe against the region's release.
//!
//! A device answers a stale key by killing the connection. So a rank's first access goes through
//! the owner's service thread, which grants it the region's remote range. Before the region is
//! retired, each grant is revoked, and that waits for the transfers that use it. Grants and
//! revocations pass between the two service threads, in order.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_channel::oneshot;

use super::table::region_table;
use crate::call::{Reply, spawn_fallible};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Block, RegionId, RemoteRange};
use crate::platform::random::HashMap;
use crate::sys::sync::lock;
use crate::transport::{Direction, RemoteMemory};
use crate::worker::Worker;

/// A rank's permission to use RDMA on one region. Each transfer in flight holds a handle to it.
pub(super) struct Lease {
    pub range: RemoteRange,
    /// The sender whose drop, with the lease's last handle, completes the revocation.
    _on_drop: oneshot::Sender<()>,
}

/// The remote end of a transfer: a byte offset in a leased region of the thread `owner`.
pub(super) struct LeasedTarget {
    pub owner: usize,
    pub lease: Arc<Lease>,
    pub offset: usize,
}

/// A lease, and the receiver that completes when its last handle is dropped.
type LeaseEntry = (Arc<Lease>, oneshot::Receiver<()>);

/// A rank's leases, by the owner's rank and the region.
#[derive(Default)]
pub(super) struct LeaseTable(Mutex<HashMap<(usize, RegionId), LeaseEntry>>);

/// Returns the leases of `w`'s rank. The table is made on first use.
pub(super) fn lease_table(w: &Worker) -> &LeaseTable {
    w.shared().extensions.get_or_default()
}

impl LeaseTable {
    pub fn find(&self, rank: usize, id: RegionId) -> Option<Arc<Lease>> {
        lock(&self.0).get(&(rank, id)).map(|(lease, _)| lease.clone())
    }
}

/// Gives the rank `grantee` a lease, if it can use one and has none. It runs on the owner's service
/// thread.
pub(super) fn grant(w: &Worker, id: RegionId, grantee: usize) {
    let has_rdma = w.shared().fabric.has_rdma_to(grantee);
    if let Some(range) = has_rdma.then(|| region_table(w).grant(id, grantee)).flatten() {
        let accept = |w: &Worker, (id, range): (RegionId, RemoteRange)| {
            let (_on_drop, ended) = oneshot::channel();
            lock(&lease_table(w).0)
                .insert((w.rank_of(w.caller()), id), (Arc::new(Lease { range, _on_drop }), ended));
        };
        w.send(w.service_of(grantee), accept, (id, range));
    }
}

/// Takes back `rank`'s lease. The reply comes when that rank's device no longer uses the region. It
/// runs on the owner's service thread.
pub(super) fn revoke(w: &Worker, rank: usize, id: RegionId) -> Reply<()> {
    let return_lease = async |w: &Worker, id: RegionId| {
        let entry = lock(&lease_table(w).0).remove(&(w.rank_of(w.caller()), id));
        if let Some((lease, ended)) = entry {
            drop(lease);
            let _cancelled = ended.await;
        }
        Ok(())
    };
    w.call_async(w.service_of(rank), return_lease, id)
}

/// Moves a part of a block to or from a leased region, and then makes the result out of the block.
/// The part must fit the remote range, from the target's offset on.
pub(super) fn transfer<R: 'static>(
    w: &Worker,
    LeasedTarget { owner, lease, offset }: LeasedTarget,
    direction: Direction,
    local: (Arc<Block>, Range<usize>),
    finish: impl FnOnce(Arc<Block>) -> R + 'static,
) -> Reply<R> {
    assert!(offset + local.1.len() <= lease.range.len);
    w.metrics().bytes_by_rdma.add(local.1.len() as u64);
    let remote = RemoteMemory {
        address: lease.range.address + offset as u64,
        key: lease.range.key,
        _lease: Some(lease),
    };
    let started = w.shared().fabric.transfer(w.index(), owner, direction, local, remote);
    spawn_fallible(w, async move |_| -> Result<R> {
        let lost = |_| Error::new(ErrorKind::Transport, "the connection closed during a transfer");
        started?.await.map(finish).map_err(lost)
    })
}
