//! The table of a rank's connections.

use std::io;
use std::sync::Arc;

use super::connection::Connection;
use crate::sys::verbs::Device;
use crate::transport::net::Demux;

/// All of a rank's connections, and what it needs to report a failure of one.
pub(super) struct ConnectionTable {
    /// The connections to each rank. A rank that is no peer has none.
    pub by_rank: Vec<Vec<Arc<Connection>>>,
    /// The ranks that have connections, in order.
    pub peers: Vec<usize>,
    pub demux: Arc<Demux>,
    pub device: Arc<Device>,
}

impl ConnectionTable {
    /// All connections, in the order of their ranks.
    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.by_rank.iter().flatten().map(|connection| &**connection)
    }

    /// The connection of the lane from the local thread `index` to the thread `peer`. A lane keeps to
    /// one queue pair, which keeps its order.
    pub fn of_lane(&self, index: usize, peer: usize) -> &Connection {
        let (rank, their_index) = self.demux.local.shape.locate(peer);
        let to_peer = &self.by_rank[rank];
        &to_peer[(index + their_index) % to_peer.len()]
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
