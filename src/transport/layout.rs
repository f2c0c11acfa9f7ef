//! What a host's ranks map for their lanes: a segment of rings, and in a routed job queues behind it.

use std::sync::Arc;

use super::local::LocalRouting;
use super::shm::{HostQueues, QueueLayout, Segment, SegmentLayout};
use crate::config::Settings;
use crate::protocol::hosts::Hosts;
use crate::protocol::routing::topology::Topology;
use crate::protocol::shape::Shape;
use crate::sys::mapping::Mapping;

/// The layout of that memory, as one rank sees it.
pub(crate) struct HostLayout {
    segment: SegmentLayout,
    routing: Option<(Topology, QueueLayout)>,
    rank: usize,
    lane_bytes: Option<usize>,
}

impl HostLayout {
    /// Decides whether the job is routed. `hosts` are the sets of ranks that share memory.
    pub fn new(shape: Shape, hosts: &Arc<Hosts>, rank: usize, settings: &Settings) -> Self {
        let (host, lane_bytes) = (hosts.of_rank(rank), settings.lane_bytes);
        let routing = Topology::new(shape, hosts, settings.routing).map(|topology| {
            let queues = QueueLayout::new(&topology, host as u16, lane_bytes);
            (topology, queues)
        });
        let ranks = hosts.ranks_of(host).len();
        let ring_bytes = lane_bytes.unwrap_or_else(|| {
            SegmentLayout::default_ring_bytes(ranks * shape.callers_per_rank(), routing.is_some())
        });
        let segment = SegmentLayout::new(ranks * shape.threads_per_rank(), ring_bytes);
        Self { segment, routing, rank, lane_bytes }
    }

    pub fn bytes(&self) -> usize {
        self.segment
            .bytes()
            .saturating_add(self.routing.as_ref().map_or(0, |(_, queues)| queues.bytes()))
    }

    /// Lays the parts out in `memory`, which must be fresh, or else shared only with this host's ranks.
    pub fn place(self, memory: Arc<Mapping>) -> (Arc<Segment>, Option<LocalRouting>) {
        let routing = self.routing.map(|(topology, layout)| {
            let queues = HostQueues::new(memory.clone(), self.segment.bytes(), layout);
            LocalRouting::new(topology, queues, self.rank, self.lane_bytes)
        });
        (Segment::new(memory, self.segment), routing)
    }
}
