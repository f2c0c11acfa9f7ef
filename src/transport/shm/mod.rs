//! The transport inside a host: rings in a segment of shared memory.

mod lanes;
#[cfg(all(test, loom))]
mod models;
mod queues;
mod segment;

pub(crate) use lanes::{RingLink, RingSource};
pub(crate) use queues::{HostQueues, QueueLayout, QueueOwner, QueueReader};
pub(crate) use segment::{LaneMemory, Segment, SegmentLayout, SharedRing};
