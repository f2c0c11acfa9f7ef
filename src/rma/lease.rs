//! Leases: what makes RDMA on a region safe against its release.
//!
//! A device answers a stale key by killing the connection. So a rank's first access goes through
//! the owner's service thread, which grants it the region's window. Before the region is retired,
//! each grant is revoked, and that waits for the transfers that use it. Grants and revocations pass
//! between the two service threads, in order.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use futures_channel::oneshot;

use super::table::regions;
use crate::call::{Reply, spawn_fallible};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Block, RegionId, RemoteRange};
use crate::sys::sync::lock;
use crate::transport::{Direction, RemoteMemory};
use crate::worker::Worker;

pub(super) struct Lease {
    pub window: RemoteRange,
    /// Its drop, with the last transfer's handle, ends the revocation.
    _in_force: oneshot::Sender<()>,
}

/// A place in a region of the thread `owner`.
pub(super) struct Leased {
    pub owner: usize,
    pub lease: Arc<Lease>,
    pub offset: usize,
}

type Held = (Arc<Lease>, oneshot::Receiver<()>);

/// A rank's leases, by the owner's rank and the region.
#[derive(Default)]
pub(super) struct Leases(Mutex<HashMap<(usize, RegionId), Held>>);

pub(super) fn leases(w: &Worker) -> &Leases {
    w.shared().extensions.get_or_default()
}

impl Leases {
    pub fn find(&self, rank: usize, id: RegionId) -> Option<Arc<Lease>> {
        lock(&self.0).get(&(rank, id)).map(|(lease, _)| lease.clone())
    }
}

/// On the owner's service thread: gives the rank `grantee` a lease, if it can use one and has none.
pub(super) fn offer(w: &Worker, id: RegionId, grantee: usize) {
    let reaches = w.shared().fabric.has_rdma_to(grantee);
    if let Some(window) = reaches.then(|| regions(w).grant(id, grantee)).flatten() {
        let accept = |w: &Worker, (id, window): (RegionId, RemoteRange)| {
            let (_in_force, ended) = oneshot::channel();
            lock(&leases(w).0).insert(
                (w.rank_of(w.caller()), id),
                (Arc::new(Lease { window, _in_force }), ended),
            );
        };
        w.send(w.service_of(grantee), accept, (id, window));
    }
}

/// On the owner's service thread: completes when `rank`'s device no longer uses the region.
pub(super) fn revoke(w: &Worker, rank: usize, id: RegionId) -> Reply<()> {
    let give_up = async |w: &Worker, id: RegionId| {
        let held = lock(&leases(w).0).remove(&(w.rank_of(w.caller()), id));
        if let Some((lease, ended)) = held {
            drop(lease);
            let _cancelled = ended.await;
        }
        Ok(())
    };
    w.call_async(w.service_of(rank), give_up, id)
}

/// Moves a whole block to or from a leased region, and then makes the result out of it.
pub(super) fn transfer<R: 'static>(
    w: &Worker,
    target: Leased,
    direction: Direction,
    block: Block,
    finish: fn(Block) -> R,
) -> Reply<R> {
    let whole = 0..block.len();
    transfer_range(w, target, direction, (Arc::new(block), whole), move |block| {
        finish(Arc::into_inner(block).expect("only the transfer had it"))
    })
}

/// The range must fit the window, from the target's offset on.
pub(super) fn transfer_range<R: 'static>(
    w: &Worker,
    Leased { owner, lease, offset }: Leased,
    direction: Direction,
    local: (Arc<Block>, Range<usize>),
    finish: impl FnOnce(Arc<Block>) -> R + 'static,
) -> Reply<R> {
    assert!(offset + local.1.len() <= lease.window.len);
    w.metrics().bytes_by_rdma.add(local.1.len() as u64);
    let remote = RemoteMemory {
        address: lease.window.address + offset as u64,
        key: lease.window.key,
        _lease: Some(lease),
    };
    let started = w.shared().fabric.transfer(w.index(), owner, direction, local, remote);
    spawn_fallible(w, async move |_| -> Result<R> {
        let lost = |_| Error::new(ErrorKind::Transport, "the connection closed during a transfer");
        started?.await.map(finish).map_err(lost)
    })
}
