//! What the threads of a rank share about the pool buffers that it sends and receives.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures_channel::oneshot;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::outgoing::{Cargo, Outgoing};
use super::staging::Staging;
use crate::error::Result;
use crate::gpu::{Loan, Place, Stock};
use crate::platform::blocking_pool::run_blocking;
use crate::sys::sync::lock;
use crate::worker::Worker;

/// What the threads of a rank share. It costs nothing until a pool buffer moves.
#[derive(Default)]
pub(super) struct Dock {
    /// Where each worker's buffers arrive, by its index.
    pub pools: Mutex<HashMap<(usize, Place), Arc<Stock>>>,
    pub outgoing: Mutex<Outgoing>,
    /// On their way from a worker to the service thread.
    pub orders: Mutex<Slab<Order>>,
    pub staging: Staging,
}

pub(super) fn dock(w: &Worker) -> &Dock {
    w.shared().extensions.get_or_default()
}

/// Tells the target of a buffer in its sender's dock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Notice {
    pub id: u64,
    pub place: Place,
    pub len: usize,
    /// GPU work was pending on it.
    pub was_busy: bool,
}

/// A worker's request to its service thread.
pub(super) struct Order {
    pub rank: usize,
    pub notice: Notice,
    pub into: Loan,
    pub done: oneshot::Sender<Result<Loan>>,
}

/// Takes buffers out of this rank's dock, if all of them rest there and are of that pool.
pub(super) fn undock_all(w: &Worker, ids: &[u64], stock: &Arc<Stock>) -> Option<Vec<Loan>> {
    let outgoing = &mut *lock(&dock(w).outgoing);
    let all_rest = ids.iter().all(|&id| outgoing.rests_in(id, stock));
    all_rest.then(|| ids.iter().map(|&id| undock(w, outgoing, id)).collect())?
}

fn undock(w: &Worker, outgoing: &mut Outgoing, id: u64) -> Option<Loan> {
    let (cargo, (sender, _)) = outgoing.remove(id)?;
    w.shared().local.doorbell(sender).ring();
    match cargo {
        Cargo::InPool(loan) => Arc::into_inner(loan),
        Cargo::Spilled(..) => None,
    }
}

/// Moves one sent buffer of this pool to host memory, if there is one. Returns whether it did.
pub(super) async fn spill(w: &Worker, stock: &Arc<Stock>) -> bool {
    let (outgoing, limit) = (&dock(w).outgoing, w.shared().settings.spill_limit);
    let Some((id, loan)) = lock(outgoing).start_spill(stock, limit) else { return false };
    let copy = run_blocking(move || {
        let mut bytes = vec![0; loan.len];
        loan.memory().download(&mut bytes).map(|()| bytes)
    });
    // The fetch will meet the same failure, and has a caller to tell.
    let Ok(Ok(bytes)) = copy.await else { return false };
    let freed = lock(outgoing).finish_spill(id, stock.gpu, bytes);
    freed.is_some()
}

/// Lets a buffer in the dock of `rank` go back to its pool. A second time does nothing.
pub(super) fn dismiss(w: &Worker, rank: usize, id: u64) {
    let give_back = |w: &Worker, id: u64| {
        let loan = undock(w, &mut lock(&dock(w).outgoing), id);
        // Freeing may wait for every kernel on the GPU, which a service thread must not.
        if let Some(loan) = loan.filter(Loan::is_freed_on_drop) {
            drop(w.spawn(async move |_| run_blocking(move || drop(loan)).await));
        }
    };
    w.send(w.service_of(rank), give_back, id);
    w.flush();
}
