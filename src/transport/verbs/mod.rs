//! The network over RDMA verbs: reliable-connected queue pairs to each peer rank.

mod buffers;
mod connection;
mod driver;
mod health;
mod poller;
mod provider;
mod receives;
mod select;
mod send_pool;
mod setup;
mod table;
mod transfers;

pub(crate) use provider::VerbsProvider;
