//! The table of a rank's connections, and of those that its threads wait for.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::{io, mem};

use super::connection::Connection;
use super::wakeup::Wakeup;
use crate::protocol::handshake::ConnectionId;
use crate::sys::sync::lock;
use crate::sys::verbs::Device;
use crate::transport::net::{Demux, RdmaTransfer};

/// The places of the connections to one rank. They are allocated when the first connection opens.
type Places = OnceLock<Box<[OnceLock<Arc<Connection>>]>>;

/// The connections that threads have asked for, and that are not open yet.
#[derive(Default)]
struct Wanted {
    /// Each of them, with the transfers that wait for it, oldest first.
    transfers: BTreeMap<ConnectionId, Vec<RdmaTransfer>>,
    /// Those that the connector has not heard of.
    new: Vec<ConnectionId>,
}

/// All of a rank's open connections, and what it needs to report a failure of one.
pub(super) struct ConnectionTable {
    by_rank: Box<[Places]>,
    /// The ranks that have an open connection, in order.
    peers: RwLock<Vec<usize>>,
    /// A connection opens under this lock, so no transfer is left behind.
    wanted: Mutex<Wanted>,
    /// Wakes the connector.
    pub wakeup: Wakeup,
    /// The most connections to one rank.
    pub per_peer: usize,
    pub demux: Arc<Demux>,
    pub device: Arc<Device>,
}

impl ConnectionTable {
    pub fn new(demux: Arc<Demux>, device: Arc<Device>, per_peer: usize) -> io::Result<Self> {
        let by_rank = (0..demux.local.shape.ranks).map(|_| Places::new()).collect();
        let (peers, wanted) = Default::default();
        Ok(Self { by_rank, peers, wanted, wakeup: Wakeup::new()?, per_peer, demux, device })
    }

    /// The ranks that have an open connection, in order.
    pub fn peers(&self) -> RwLockReadGuard<'_, Vec<usize>> {
        self.peers.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The open connections to one rank.
    pub fn to_rank(&self, rank: usize) -> impl Iterator<Item = &Connection> {
        self.by_rank[rank].get().into_iter().flatten().filter_map(|place| Some(&**place.get()?))
    }

    /// All open connections, in the order of their ids.
    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.peers().clone().into_iter().flat_map(|rank| self.to_rank(rank))
    }

    /// The connection of the lane from the local thread `index` to the thread `peer`. A lane keeps to
    /// one queue pair, which keeps its order.
    #[inline]
    pub fn of_lane(&self, index: usize, peer: usize) -> ConnectionId {
        let (rank, their_index) = self.demux.local.shape.locate(peer);
        ConnectionId { peer: rank, nth: (index + their_index) % self.per_peer }
    }

    /// Returns a connection if it is open.
    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        Some(self.by_rank[id.peer].get()?[id.nth].get()?)
    }

    /// Asks the connector for a connection, unless it has just opened. `transfer` starts once it is open.
    #[cold]
    pub fn request(&self, id: ConnectionId, transfer: Option<RdmaTransfer>) {
        let wanted = &mut *lock(&self.wanted);
        if let Some(connection) = self.get(id) {
            return transfer.into_iter().for_each(|transfer| self.start(connection, transfer));
        }
        let waiting = wanted.transfers.entry(id);
        if let Entry::Vacant(_) = waiting {
            wanted.new.push(id);
            self.wakeup.wake();
        }
        waiting.or_default().extend(transfer);
    }

    /// Takes the connections that have been asked for since the last call.
    pub fn take_requests(&self) -> Vec<ConnectionId> {
        mem::take(&mut lock(&self.wanted).new)
    }

    /// Lets the rank's threads use a connection, behind the transfers that have waited for it.
    pub fn open(&self, id: ConnectionId, connection: Arc<Connection>) {
        let places = self.by_rank[id.peer].get_or_init(|| {
            let mut peers = self.peers.write().unwrap_or_else(PoisonError::into_inner);
            let position = peers.partition_point(|&peer| peer < id.peer);
            peers.insert(position, id.peer);
            (0..self.per_peer).map(|_| OnceLock::new()).collect()
        });
        let mut wanted = lock(&self.wanted);
        for transfer in wanted.transfers.remove(&id).into_iter().flatten() {
            self.start(&connection, transfer);
        }
        assert!(places[id.nth].set(connection).is_ok(), "a connection opens once");
        drop(wanted);
        self.demux.notify_room();
    }

    /// Starts a transfer on `connection`.
    pub fn start(&self, connection: &Connection, transfer: RdmaTransfer) {
        connection.transfer(transfer).unwrap_or_else(|error| self.fail_post(connection, &error));
    }

    /// Fails the rank, because the device refused a work request on `connection`.
    pub fn fail_post(&self, connection: &Connection, error: &io::Error) {
        self.demux.fail(&format!(
            "cannot send to {} over {}: {error}",
            self.demux.rank_name(connection.peer),
            self.device.name
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::verbs::Endpoint;

    #[test]
    fn an_unconnected_rank_costs_an_empty_place_and_an_address() {
        assert!(size_of::<Places>() + size_of::<Option<Endpoint>>() <= 56);
    }
}
