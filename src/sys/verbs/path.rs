//! The two ends of a path between ports, and the attributes of its packets.

use std::mem;

use serde::{Deserialize, Serialize};

use super::ffi;

/// What a peer needs to know to connect to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    pub queue_pair: u32,
    pub lid: u16,
    pub gid: [u8; 16],
    /// The largest packet, in bytes: a power of two from [`Self::MIN_MTU`] to [`Self::MAX_MTU`].
    pub mtu: u16,
    pub needs_grh: bool,
    pub max_reads: u8,
    pub max_message_bytes: u32,
}

impl Endpoint {
    pub const MIN_MTU: u16 = 256;
    pub const MAX_MTU: u16 = 4096;
}

/// The attributes of a connection that only its local end needs.
#[derive(Clone, Copy)]
pub(crate) struct PathAttributes {
    pub port: u8,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub traffic_class: u8,
    pub service_level: u8,
    /// A packet is resent after 4.096 µs × 2^this.
    pub ack_timeout: u8,
    pub retries: u8,
}

impl PathAttributes {
    /// The address vector of the path from the port of `local` to that of `peer`.
    pub(super) fn address_vector(self, local: Endpoint, peer: Endpoint) -> ffi::ibv_ah_attr {
        // SAFETY: all-zero bytes are a valid `ibv_ah_attr`.
        let mut attr: ffi::ibv_ah_attr = unsafe { mem::zeroed() };
        attr.port_num = self.port;
        attr.dlid = peer.lid;
        attr.sl = self.service_level;
        if local.needs_grh || peer.needs_grh {
            attr.is_global = 1;
            attr.grh.dgid.raw = peer.gid;
            attr.grh.sgid_index = self.gid_index;
            attr.grh.hop_limit = u8::MAX;
            attr.grh.traffic_class = self.traffic_class;
        }
        attr
    }
}
