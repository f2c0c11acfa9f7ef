//! Multicast groups. Workers hand their requests to their rank's service thread, which keeps the
//! group's queues (`member`) and carries each message (`transfer`).

mod group;
mod member;
mod transfer;

pub use group::{Group, GroupConfig};
pub(crate) use member::report_failure;
