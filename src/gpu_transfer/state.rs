//! What the threads of a rank share about the pool buffers that it sends and receives.

use std::sync::{Arc, Mutex};

use futures_channel::oneshot;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::outgoing::OutgoingBuffers;
use super::staging::Staging;
use crate::error::Result;
use crate::gpu::{Gpu, PoolGuard, PoolInner, PoolLocation};
use crate::platform::random::HashMap;
use crate::rma::Region;
use crate::worker::Worker;

/// A rank's state for GPU transfers.
#[derive(Default)]
pub(super) struct TransferTable {
    /// The pools in which buffers arrive, by the worker's index and the kind of buffer.
    pub pools: Mutex<HashMap<(usize, PoolLocation), Arc<PoolInner>>>,
    pub outgoing: Mutex<OutgoingBuffers>,
    /// The requests that are on their way from a worker to the service thread.
    pub fetches: Mutex<Slab<FetchRequest>>,
    pub staging: Arc<Staging>,
}

/// Returns the table of `w`'s rank, which is made on first use.
pub(super) fn transfers(w: &Worker) -> &TransferTable {
    w.shared().extensions.get_or_default()
}

/// Returns this rank's staging buffers that its neighbours copy into.
pub(crate) fn inbound_staging(w: &Worker) -> Vec<Region<u8>> {
    transfers(w).staging.inbound.regions()
}

/// Pins those of the job's staging buffers that are on this host.
pub(crate) fn pin_neighbours(w: &Worker, gpu: Gpu, all: &[Region<u8>]) {
    transfers(w).staging.pin_neighbours(w, gpu, all);
}

/// A ready-to-send (RTS), which tells the target that a buffer waits in its sender's table.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ReadyToSend {
    /// The buffer's key among its rank's outgoing buffers.
    pub id: u64,
    pub location: PoolLocation,
    pub len: usize,
    /// True if GPU work was pending on the buffer when it was sent.
    pub was_busy: bool,
}

/// A worker's request that its service thread fill `into` from a sent buffer.
pub(super) struct FetchRequest {
    /// The rank that sent the buffer.
    pub rank: usize,
    pub rts: ReadyToSend,
    pub into: PoolGuard,
    pub done: oneshot::Sender<Result<PoolGuard>>,
}
