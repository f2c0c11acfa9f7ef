//! Lanes between hosts: what all networks have in common.
//!
//! A [`Driver`] moves messages between ranks, in order for each pair of threads, and its [`Provider`]
//! sets it up. On the way out, the [`Mux`] picks the driver and adds the credit that is owed. On the
//! way in, the [`Demux`] copies each message into its target's zone and queue.
//!
//! A block goes by rendezvous. The sender keeps it and sends a request, the target reads it by RDMA,
//! and a later message from the target tells the sender that it may free the block.

mod demux;
mod driver;
mod link;
mod mux;
mod provider;
mod rendezvous;
mod source;

pub(crate) use demux::Demux;
pub(crate) use driver::{DeviceCounters, Direction, Driver, Rdma, RdmaTransfer, RemoteMemory};
pub(super) use link::NetworkLink;
pub(crate) use mux::Mux;
pub(crate) use provider::{PollerSetup, Provider, Reachability, Setup};
pub(super) use source::NetworkSource;
