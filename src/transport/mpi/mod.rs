//! The network over MPI, on the runtime's own communicator. It reaches every rank.
//!
//! All packets have one tag, and come into receives that are posted ahead for any source. Each transfer
//! has a tag of its own, so MPI moves it straight from its source to its destination.

mod activity;
mod driver;
mod provider;
mod receives;
mod sends;
mod transfers;

pub(crate) use provider::MpiProvider;
