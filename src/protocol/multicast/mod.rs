//! Block-pipelined multicast, after RDMC (Behrens, Jha, Birman and Tremel, DSN 2018): a message is
//! cut into blocks, which the receivers relay. Members are `0..n`, and member 0 is the root.

mod relay;
mod schedule;
#[cfg(test)]
mod tests;

pub(crate) use relay::{Action, Relay};
pub use schedule::Schedule;
