//! Cutting flows into pieces, and the order in which a member starts them.

use std::collections::VecDeque;
use std::ops::Range;

use super::route::{self, Action};
use crate::protocol::butterfly::Butterfly;
use crate::protocol::hosts::Hosts;

/// The most pieces that a member starts from its oldest unfinished one on.
pub(crate) const WINDOW: usize = 32;
const PIECES_PER_CHECKPOINT: usize = WINDOW / 2;
/// The most bytes of a piece, unless one item has more. With its headers it fits in the largest packet,
/// and under MPI's usual eager limit for TCP.
const MAX_PIECE_BYTES: usize = (64 << 10) - 256;
/// A flow that has a tree is cut into up to so many pieces to spread its load, if none gets smaller than
/// `MIN_PIECE_BYTES` by that.
const MAX_BALANCING_PIECES: usize = 16;
const MIN_PIECE_BYTES: usize = 8 << 10;

/// Bytes that go from one member or all to one member or all. `None` stands for all. The items of
/// several sources are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Flow {
    pub source: Option<usize>,
    pub target: Option<usize>,
    pub bytes: usize,
}

/// One member's part in one piece.
#[derive(Debug)]
pub(crate) struct Piece {
    /// The flow's index in the schedule, and the piece's in the flow.
    pub flow: usize,
    pub nth: usize,
    pub bytes: Range<usize>,
    pub route: Vec<Action>,
}

/// A flow, and how it is cut.
struct CutFlow {
    flow: Flow,
    piece_bytes: usize,
    pieces: usize,
}

/// One member's schedule for one collective.
pub(crate) struct Schedule<'a> {
    butterfly: Butterfly,
    me: usize,
    hosts: &'a Hosts,
    flows: Vec<CutFlow>,
    pieces: usize,
    /// The next piece of each flow that this member starts. The flows take turns.
    next: VecDeque<(usize, usize)>,
    started: usize,
}

impl<'a> Schedule<'a> {
    /// Makes the schedule of the member `me` of those that `hosts` groups. `flows` are all that it has
    /// a part in, ordered by source and then by target. No item is cut.
    pub fn new(
        hosts: &'a Hosts,
        me: usize,
        flows: impl IntoIterator<Item = Flow>,
        item_bytes: usize,
    ) -> Self {
        let members = hosts.ranks();
        let cut = |flow: Flow| {
            let has_tree = flow.source.is_none() || flow.target.is_none();
            let balancing = if has_tree { members.min(MAX_BALANCING_PIECES) } else { 1 };
            let items = flow.bytes / item_bytes;
            let pieces = (items.div_ceil((MAX_PIECE_BYTES / item_bytes).max(1)))
                .max(balancing.min(flow.bytes / MIN_PIECE_BYTES));
            let piece_bytes = items.div_ceil(pieces.max(1)).max(1) * item_bytes;
            CutFlow { flow, piece_bytes, pieces: flow.bytes.div_ceil(piece_bytes) }
        };
        let flows: Vec<_> = flows.into_iter().map(cut).collect();
        let is_started_here = |&index: &usize| {
            let CutFlow { flow, pieces, .. } = flows[index];
            pieces > 0 && flow.source.is_none_or(|source| source == me)
        };
        let mut next: VecDeque<_> =
            (0..flows.len()).filter(is_started_here).map(|index| (index, 0)).collect();
        // Each member begins with the target after itself, so that they do not all send to one.
        let is_before = |&(index, _): &(usize, usize)| {
            let Flow { source, target, .. } = flows[index].flow;
            source.is_some() && target < source
        };
        next.rotate_left(next.partition_point(is_before));
        let pieces = flows.iter().map(|flow| flow.pieces).sum();
        Self { butterfly: Butterfly::new(members, me), me, hosts, flows, pieces, next, started: 0 }
    }

    /// The number of pieces that this member has a part in.
    pub fn pieces(&self) -> usize {
        self.pieces
    }

    /// The number of pieces that `start_next` has returned.
    pub fn started(&self) -> usize {
        self.started
    }

    /// Returns the next piece that this member starts by itself.
    pub fn start_next(&mut self) -> Option<Piece> {
        let (flow, nth) = self.next.pop_front()?;
        if nth + 1 < self.flows[flow].pieces {
            self.next.push_back((flow, nth + 1));
        }
        let piece = self.piece(flow, nth);
        self.started += 1;
        Some(piece)
    }

    /// Returns the piece that a message has come for, unless this member starts it by itself.
    pub fn start_on_arrival(&self, flow: usize, nth: usize) -> Option<Piece> {
        let source = self.flows[flow].flow.source;
        source.is_some_and(|source| source != self.me).then(|| self.piece(flow, nth))
    }

    /// Returns the index of the flow that has these ends.
    pub fn find(&self, source: Option<usize>, target: Option<usize>) -> Option<usize> {
        let ends = |CutFlow { flow, .. }: &CutFlow| (flow.source, flow.target);
        self.flows.binary_search_by_key(&(source, target), ends).ok()
    }

    fn piece(&self, index: usize, nth: usize) -> Piece {
        let CutFlow { flow, piece_bytes, pieces } = self.flows[index];
        let mut route = match (flow.source, flow.target) {
            (Some(source), Some(target)) if source == self.me => vec![Action::Send(target)],
            (Some(source), Some(_)) => vec![Action::Receive(source)],
            (Some(source), None) => route::spread(self.hosts, self.me, source, nth),
            (None, target) => {
                let owner = self.owner(target, nth);
                route::reduction(self.butterfly, self.me, owner, target, self.started)
            }
        };
        // All members start the pieces of reductions in one order, whichever flow they are of.
        let (place, count) =
            if flow.source.is_none() { (self.started, self.pieces) } else { (nth, pieces) };
        if flow.source.is_none() && flow.target.is_none() {
            route::add_return(&mut route, Action::Send, Action::Receive);
        } else if place.is_multiple_of(PIECES_PER_CHECKPOINT) && place + WINDOW < count {
            route::add_return(&mut route, Action::Acknowledge, Action::AwaitAcknowledgement);
        }
        let start = nth * piece_bytes;
        Piece { flow: index, nth, bytes: start..flow.bytes.min(start + piece_bytes), route }
    }

    /// Returns the vertex at which a piece of a reduction is complete.
    fn owner(&self, target: Option<usize>, nth: usize) -> usize {
        let vertices = 1 << self.butterfly.dimensions();
        // An odd factor gives each vertex its turn, and scatters even a few pieces over all hosts.
        let in_turn = nth.wrapping_mul(0x9e37_79b1) % vertices;
        match target.map(|target| self.butterfly.vertex(target)) {
            None => in_turn,
            // A lone target would receive the array once for each level, so its half shares the work.
            Some(vertex) if self.flows.len() == 1 => vertex ^ (in_turn % (vertices / 2)),
            Some(vertex) => vertex,
        }
    }
}
