//! The network over RDMA verbs: reliable-connected queue pairs to each peer rank.

mod buffers;
mod connection;
mod driver;
mod health;
mod poller;
mod provider;
mod select;
mod setup;
mod table;

pub(crate) use provider::VerbsProvider;
