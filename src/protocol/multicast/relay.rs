//! One member's part in one message. Inputs are `handle_*`, and outputs come from `poll_action`.
//!
//! A block is sent only when the sender has it and the receiver has said that it is ready for it.
//! Both follow the schedule's order, so "ready" need not name a block.

use std::collections::{HashMap, VecDeque};
use std::iter::Peekable;

use super::schedule::{Move, Moves, Schedule};

/// Blocks that may be under way to or from one peer, so that the link does not idle between two.
const AHEAD: usize = 2;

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
    held: Vec<bool>,
    /// For each member, how many blocks it is ready for.
    ready: HashMap<usize, usize>,
    /// The other end of each block under way.
    sending: VecDeque<usize>,
    expecting: VecDeque<usize>,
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
            ready: HashMap::new(),
            sending: VecDeque::new(),
            expecting: VecDeque::new(),
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        if let Some(Move { from, .. }) =
            self.receives.next_if(|next| may_join(&self.expecting, next.from))
        {
            self.expecting.push_back(from);
            return Some(Action::Ready { to: from });
        }
        let can_go = |next: &Move| {
            may_join(&self.sending, next.to)
                && self.held[next.block]
                && self.ready.get(&next.to) > Some(&0)
        };
        let Move { to, block, .. } = self.sends.next_if(can_go)?;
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

    pub fn handle_landed(&mut self, from: usize, block: usize) {
        assert_eq!(self.expecting.pop_front(), Some(from));
        self.held[block] = true;
    }

    /// A member that this one waits for, or `None` once it has received and sent everything. It is
    /// meant for when there is no action.
    pub fn awaited(&mut self) -> Option<usize> {
        self.sending
            .front()
            .or(self.expecting.front())
            .copied()
            .or(self.sends.peek().map(|next| next.to))
    }
}

/// Blocks with different peers never overlap: they would share the link, and the earlier one, which
/// others wait for, would be late.
fn may_join(under_way: &VecDeque<usize>, peer: usize) -> bool {
    under_way.len() < AHEAD && under_way.iter().all(|&other| other == peer)
}
