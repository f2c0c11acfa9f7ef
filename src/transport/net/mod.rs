//! Lanes between hosts: what all networks have in common.
//!
//! A [`Driver`] moves messages between ranks, in order for each pair of threads, and its [`Provider`]
//! sets it up. On the way out, the [`Mux`] picks the driver and adds the credit that is owed. On the
//! way in, the [`Demux`] puts each message into its target's queue.
//!
//! A block goes by rendezvous: the sender keeps it, and announces it in its lane. Then the target reads
//! it by [`Rdma`], or receives it as a [`Tagged`] message, whichever the network has.
//!
//! A lane is named by the id of the remote thread. The blocks of a routed lane have a *block lane*, whose
//! number is higher by the number of threads.
//!
//! A [`DirectAccess`] to a region uses no lane. Whichever thread polls at the owner's rank serves it.

mod access;
mod access_client;
mod access_server;
mod credit_table;
mod demux;
mod driver;
mod link;
mod mux;
mod polling_turn;
mod provider;
mod rendezvous;
mod source;
mod tagged;

pub(crate) use access::{DirectAccess, Operation};
pub(crate) use access_client::AccessClient;
pub(crate) use demux::{Demux, Lender, Polling};
pub use driver::PortInUse;
pub(crate) use driver::{
    Bulk, DeviceCounters, Direction, Driver, Rdma, RdmaTransfer, RemoteMemory,
};
pub(super) use link::NetworkLink;
pub(crate) use mux::Mux;
pub(crate) use provider::{NoPort, PollerSetup, Probed, Provider, Reachability, Setup};
pub(super) use source::NetworkSource;
pub(crate) use tagged::{Tagged, TaggedTransfer};
