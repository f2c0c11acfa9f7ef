//! The network over RDMA verbs: reliable-connected queue pairs to each peer rank, made at start or
//! on first use.

mod buffers;
mod connection;
mod connector;
mod depths;
mod discovery;
mod driver;
mod factory;
mod greeting;
mod health;
mod plans;
mod poller;
mod port;
mod provider;
mod receives;
mod scratch;
mod select;
mod send_pool;
mod setup;
mod table;
mod transfers;
mod wakeup;

pub(crate) use provider::VerbsProvider;
