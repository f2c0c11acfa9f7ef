//! Routing: the formats and decisions that keep batches full in a wide job.
//!
//! A thread keeps one *batch* for each target host, with a tag for each call. The batches of a
//! *stripe*, some threads of one host, meet at the *gateway* of their *hop* to that host. It sorts them
//! into one *bundle* for each target, and packs the bundles into network messages. On the target host,
//! each bundle is copied to its thread's queue.
//!
//! ```text
//! threads of a stripe --batches--> gateway --messages--> a rank there --bundles--> targets
//! ```
//!
//! So a call crosses the network once, and a lane has one route, which keeps its order. The bundles
//! from one stripe to one target are a *channel*, which is what credit is counted for.

pub(crate) mod batch;
pub(crate) mod bundle;
pub(crate) mod credit;
pub(crate) mod limits;
pub(crate) mod record;
pub(crate) mod sorter;
#[cfg(test)]
mod tests;
pub(crate) mod topology;
