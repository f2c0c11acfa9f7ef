//! The traits that a running network implements.

use std::ops::Range;
use std::sync::Arc;

use futures_channel::oneshot;
use serde::{Deserialize, Serialize};

use super::demux::Polling;
use super::tagged::Tagged;
use crate::memory::{Block, Registered, RemoteKey};
use crate::protocol::packet::Envelope;

/// One rank's end of a network. It passes every message that it receives to the `Demux`, in order
/// for each pair of threads. Dropping it stops it.
pub(crate) trait Driver: Send + Sync {
    /// The network's name, as `RANKWIRE_TRANSPORT` spells it.
    fn name(&self) -> &'static str;

    fn max_packet_bytes(&self) -> usize;

    /// Sends one message: the payload, then the envelope. Returns false if there is no room now: the
    /// rank's threads are then woken when there is.
    fn send(&self, envelope: Envelope, payload: &[u8]) -> bool;

    /// As `send`. A driver that sends the vector from where it is leaves another in its place.
    fn send_vec(&self, envelope: Envelope, payload: &mut Vec<u8>) -> bool {
        self.send(envelope, payload)
    }

    fn bulk(&self) -> Bulk<'_>;

    fn rdma(&self) -> Option<&dyn Rdma> {
        if let Bulk::Rdma(rdma) = self.bulk() { Some(rdma) } else { None }
    }

    /// Polls on the calling thread, unless another thread is polling. Returns true if a transfer
    /// needs it to go on polling.
    fn progress(&self, polling: &mut Polling) -> bool;

    /// Tells the pollers to take over, because a thread that called `progress` is about to sleep.
    fn prepare_to_sleep(&self);

    /// Stops the pollers. Nothing is sent or received afterwards.
    fn stop(&self);
}

/// How a network moves blocks.
pub(crate) enum Bulk<'a> {
    Rdma(&'a dyn Rdma),
    Tagged(&'a dyn Tagged),
}

/// The operations of a network that can read and write remote memory.
pub(crate) trait Rdma {
    /// Starts a transfer between the local thread `index` and the memory of the thread `peer`.
    fn start(&self, index: usize, peer: usize, transfer: RdmaTransfer);

    /// Reads the device's events, and probes a few links. One thread calls it now and then.
    fn check_links(&self);

    /// Whether the rank may register so little memory that the runtime must be sparing with it.
    fn is_memlock_limited(&self) -> bool;

    fn counters(&self) -> DeviceCounters;

    fn port(&self) -> PortInUse;
}

/// The RDMA port that a rank uses, and how. The field names are those of `rankwire info --json`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PortInUse {
    /// The device, port and GID, in words.
    pub description: String,
    /// The device's name.
    pub device: String,
    /// The port's number.
    pub port: u8,
    /// The link's speed in Mb/s, or 0 if it is unknown.
    pub megabits: u32,
    /// The largest packet that the rank sends.
    pub mtu_bytes: usize,
    /// The traffic class of its packets.
    pub traffic_class: u8,
    /// The service level of its packets.
    pub service_level: u8,
    /// What its queues and message buffers pin once all queue pairs are made, on a device like mlx5.
    pub pinned_bytes: usize,
}

/// Counts of the work requests and registrations that a rank has given its RDMA device.
#[derive(Clone, Copy, Default)]
pub(crate) struct DeviceCounters {
    pub requests: u64,
    pub inline: u64,
    pub signalled: u64,
    pub registrations: u64,
}

/// What a transfer does to the remote memory.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// Registered memory on another host.
pub(crate) struct RemoteMemory {
    pub address: u64,
    pub key: RemoteKey,
    /// A guard that keeps the key valid.
    pub _lease: Option<Arc<dyn Send + Sync>>,
}

/// An RDMA read into a range of a block, or an RDMA write from it.
pub(crate) struct RdmaTransfer {
    pub direction: Direction,
    pub local: Registered,
    pub block: Arc<Block>,
    pub range: Range<usize>,
    pub remote: RemoteMemory,
    pub(super) done: oneshot::Sender<Arc<Block>>,
}

impl RdmaTransfer {
    /// Returns the block to the thread that started the transfer.
    pub fn finish(self) {
        drop((self.local, self.remote));
        // If nobody waits any more, the block is freed.
        let _ = self.done.send(self.block);
    }
}
