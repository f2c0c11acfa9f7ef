//! Formats and decisions, with no I/O, clock or thread.

pub(crate) mod butterfly;
pub(crate) mod codec;
pub(crate) mod credit;
pub(crate) mod frame;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub(crate) mod handshake;
pub(crate) mod hierarchy;
pub(crate) mod hosts;
pub(crate) mod message_pack;
pub(crate) mod multicast;
pub(crate) mod packet;
pub(crate) mod pieces;
pub(crate) mod quiescence;
pub(crate) mod routing;
pub(crate) mod shape;
pub(crate) mod topic;
