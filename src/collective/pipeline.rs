//! Moving the pieces of large flows, as their [schedule](crate::protocol::pieces) says.
//!
//! It begins after the rounds have shown that all members agree. Nobody can get through the rounds of
//! the next collective before this member enters them, so every piece that comes is of this one.

use std::cell::RefCell;
use std::{mem, thread};

use bytemuck::{Pod, Zeroable};

use super::array::{Array, Combine, Partial};
use super::channel::Channel;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::pieces::{Action, Piece, Schedule, WINDOW};
use crate::protocol::topic::Topic;

/// The start of a piece's message. Its size aligns the bytes behind it in a ring.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    topic: [u8; 8],
    /// The flow's ends, each as a member's index plus one, or 0 for all.
    ends: [u32; 2],
    nth: usize,
}

/// A piece that has started here, and has actions left.
struct Active {
    piece: Piece,
    /// The number of its actions that are done.
    done: usize,
    partial: Partial,
    /// Its place among those that this member starts by itself, if it is one of them.
    place: Option<usize>,
}

impl Active {
    fn new(piece: Piece, place: Option<usize>) -> Self {
        Self { piece, done: 0, partial: None, place }
    }

    fn next_action(&self) -> Option<Action> {
        self.piece.route.get(self.done).copied()
    }
}

struct Pipeline<'a, 'b> {
    channel: Channel<'a>,
    schedule: Schedule<'a>,
    /// The memory of each flow of the schedule.
    arrays: &'a mut [Array<'b>],
    combine: Option<&'a Combine<'a>>,
    /// In the order of their starts.
    active: Vec<Active>,
    /// The messages that have come before their turn, each with the worker that it is from.
    early: Vec<(usize, Vec<u8>)>,
    /// The peers whose lanes this round has found full.
    full: Vec<usize>,
    unfinished: usize,
    /// True if a message has been taken or sent since `advance` last returned.
    has_moved: bool,
}

/// What a member does besides sending and receiving.
pub(super) enum Work<'a> {
    /// It combines items of so many bytes.
    Combine(&'a Combine<'a>, usize),
    /// It calls this whenever it must wait, to get some of its own copying done.
    Copy(&'a mut dyn FnMut()),
}

/// Does this member's part in the flows of `arrays`.
pub(super) async fn move_pieces(
    channel: Channel<'_>,
    arrays: &mut [Array<'_>],
    work: Work<'_>,
) -> Result<()> {
    if arrays.is_empty() {
        return Ok(());
    }
    // In a box, its state is not copied along with that of every small collective.
    Box::pin(run(channel, arrays, work)).await
}

async fn run(channel: Channel<'_>, arrays: &mut [Array<'_>], work: Work<'_>) -> Result<()> {
    let (combine, item_bytes, mut copy) = match work {
        Work::Combine(combine, item_bytes) => (Some(combine), item_bytes, None),
        Work::Copy(copy) => (None, 1, Some(copy)),
    };
    arrays.sort_unstable_by_key(|array| (array.flow.source, array.flow.target));
    let (team, flows) = (channel.team, arrays.iter().map(|array| array.flow));
    let schedule = Schedule::new(team.hosts(channel.w), team.index(), flows, item_bytes);
    let pipeline = RefCell::new(Pipeline {
        channel,
        unfinished: schedule.pieces(),
        schedule,
        arrays,
        combine,
        active: Vec::new(),
        early: Vec::new(),
        full: Vec::new(),
        has_moved: false,
    });
    let receive = |from, message: &[u8]| pipeline.borrow_mut().receive(from, message);
    while pipeline.borrow().unfinished > 0 {
        let awaited = pipeline.borrow().active.first().and_then(Active::next_action);
        let advance = || {
            let has_moved = pipeline.borrow_mut().advance();
            copy.iter_mut().filter(|_| !has_moved).for_each(|copy| copy());
            has_moved
        };
        channel.wait_for_pieces(awaited.map(Action::peer), &receive, advance).await?;
    }
    Ok(())
}

impl Drop for Pipeline<'_, '_> {
    /// Ends this member's collectives if its combining function has panicked. A later one would take the
    /// pieces that are left for its own.
    fn drop(&mut self) {
        if thread::panicking() {
            let (name, operation) = (self.channel.name(), self.channel.operation.name());
            let message = format!("{name} panicked in {operation}, so no later collective can run");
            self.channel.w.close_mailbox(Error::new(ErrorKind::Failed, message));
        }
    }
}

impl Pipeline<'_, '_> {
    /// Does what can be done without waiting. Returns true if anything has moved since the last call.
    fn advance(&mut self) -> bool {
        let oldest = self.active.iter().find_map(|active| active.place);
        for place in self.schedule.started()..oldest.unwrap_or(self.schedule.started()) + WINDOW {
            let Some(piece) = self.schedule.start_next() else { break };
            self.active.push(Active::new(piece, Some(place)));
            self.has_moved = true;
        }
        self.receive_early();
        self.send();
        self.retire();
        mem::take(&mut self.has_moved)
    }

    /// Takes in a message of the worker `from`. Returns false if it is not that message's turn.
    fn receive(&mut self, from: usize, message: &[u8]) -> bool {
        let (header, bytes) = message.split_at(size_of::<Header>());
        let Header { ends, nth, .. } = bytemuck::pod_read_unaligned(header);
        let [source, target] = ends.map(|end| (end as usize).checked_sub(1));
        let flow = self.schedule.find(source, target).expect("the members agree on their flows");
        let is_it = |active: &Active| (active.piece.flow, active.piece.nth) == (flow, nth);
        let active = match self.active.iter().position(is_it) {
            Some(at) => &mut self.active[at],
            None => match self.schedule.start_on_arrival(flow, nth) {
                Some(piece) => self.active.push_mut(Active::new(piece, None)),
                None => return false,
            },
        };
        let (Channel { w, team, .. }, array) = (self.channel, &mut self.arrays[flow]);
        let range = active.piece.bytes.clone();
        match active.next_action().filter(|action| team.member(action.peer()) == from) {
            Some(Action::Receive(_)) => array.write(range, bytes, &mut active.partial),
            Some(Action::Combine(peer)) => {
                let combine = self.combine.expect("a reduction has a function");
                combine(array.update(w, range, &mut active.partial), bytes, peer < team.index());
            }
            Some(Action::AwaitAcknowledgement(_)) => {}
            _ => return false,
        }
        active.done += 1;
        self.has_moved = true;
        true
    }

    /// Takes in those messages of the mailbox and of `early` whose turn has come.
    fn receive_early(&mut self) {
        let mut early = mem::take(&mut self.early);
        early.extend(std::iter::from_fn(|| self.channel.take_piece()));
        let w = self.channel.w;
        let received = early.extract_if(.., |(from, message)| self.receive(*from, message));
        received.for_each(|(_, message)| w.recycle(message));
        self.early = early;
    }

    /// Sends all that the lanes have room for, the oldest pieces first.
    fn send(&mut self) {
        self.full.clear();
        for active in &mut self.active {
            while let Some(action) = active.next_action()
                && action.is_outgoing()
                && !self.full.contains(&action.peer())
            {
                let (Piece { nth, bytes, .. }, array) =
                    (&active.piece, &self.arrays[active.piece.flow]);
                let ends = [array.flow.source, array.flow.target];
                let ends = ends.map(|end| end.map_or(0, |member| member as u32 + 1));
                let header = Header { topic: [Topic::Piece as u8; 8], ends, nth: *nth };
                let bytes = match action {
                    Action::Send(_) => array.read(bytes.clone(), &active.partial),
                    _ => &[],
                };
                if self.channel.try_send_piece(action.peer(), bytemuck::bytes_of(&header), bytes) {
                    active.done += 1;
                    self.has_moved = true;
                } else {
                    self.full.push(action.peer());
                }
            }
        }
    }

    /// Removes the pieces that are finished.
    fn retire(&mut self) {
        let w = self.channel.w;
        for finished in self.active.extract_if(.., |active| active.next_action().is_none()) {
            finished.partial.into_iter().for_each(|scratch| w.recycle(scratch));
            w.metrics().pieces.add(1);
            self.unfinished -= 1;
        }
    }
}
