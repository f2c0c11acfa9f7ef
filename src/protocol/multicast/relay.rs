//! The state machine of one member for one message. Inputs are `handle_*`, and outputs come from
//! `poll_action`.
//!
//! A block is sent only when the sender has it and the receiver has said that it is ready for it.
//! Both follow the schedule's order, so "ready" need not name a block.

use std::collections::{BTreeMap, VecDeque};
use std::iter::Peekable;

use super::schedule::{Move, Moves, Schedule};

/// The most blocks in flight to or from one peer. With two, the link does not idle between blocks.
const MAX_IN_FLIGHT: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Tell this member that its next block may come.
    Ready {
        to: usize,
    },
    Send {
        to: usize,
        block: usize,
    },
}

pub(crate) struct Relay {
    sends: Peekable<Moves>,
    receives: Peekable<Moves>,
    /// Whether this member has each block.
    held: Vec<bool>,
    /// The number of blocks that each peer is ready for.
    ready: BTreeMap<usize, usize>,
    /// The peer of each block in flight, in each direction.
    sending: VecDeque<usize>,
    receiving: VecDeque<usize>,
}

impl Relay {
    pub fn new(schedule: Schedule, members: usize, blocks: usize, me: usize) -> Self {
        let mine = |end: fn(&Move) -> usize| {
            let moves: Moves =
                Box::new(schedule.moves(members, blocks, me).filter(move |found| end(found) == me));
            moves.peekable()
        };
        Self {
            sends: mine(|found| found.from),
            receives: mine(|found| found.to),
            held: vec![me == 0; blocks],
            ready: BTreeMap::new(),
            sending: VecDeque::new(),
            receiving: VecDeque::new(),
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        if let Some(Move { from, .. }) =
            self.receives.next_if(|next| may_start(&self.receiving, next.from))
        {
            self.receiving.push_back(from);
            return Some(Action::Ready { to: from });
        }
        let can_send = |next: &Move| {
            may_start(&self.sending, next.to)
                && self.held[next.block]
                && self.ready.get(&next.to) > Some(&0)
        };
        let Move { to, block, .. } = self.sends.next_if(can_send)?;
        self.ready.entry(to).and_modify(|ready| *ready -= 1);
        self.sending.push_back(to);
        Some(Action::Send { to, block })
    }

    pub fn handle_ready(&mut self, from: usize) {
        *self.ready.entry(from).or_default() += 1;
    }

    pub fn handle_sent(&mut self, to: usize) {
        assert_eq!(self.sending.pop_front(), Some(to));
    }

    pub fn handle_received(&mut self, from: usize, block: usize) {
        assert_eq!(self.receiving.pop_front(), Some(from));
        self.held[block] = true;
    }

    /// Returns a member that this one waits for, or `None` once it has received and sent
    /// everything. Call this when `poll_action` has no action.
    pub fn awaited(&mut self) -> Option<usize> {
        self.sending
            .front()
            .or(self.receiving.front())
            .copied()
            .or(self.sends.peek().map(|next| next.to))
    }
}

/// Returns true if another block may be in flight with `peer`. Blocks with different peers never
/// overlap: they would share the link, and the earlier one, which others wait for, would be late.
fn may_start(in_flight: &VecDeque<usize>, peer: usize) -> bool {
    in_flight.len() < MAX_IN_FLIGHT && in_flight.iter().all(|&other| other == peer)
}
