//! Lanes whose calls wait, because this thread holds too many replies that have not left.
//!
//! A call of a few bytes can have a reply of any size, so back-pressure on calls does not bound
//! replies. Past a budget, a lane whose sender is behind with its replies pauses at its next call
//! that wants one, and that sender's suspended handlers are not resumed.
//!
//! The lane is still read: its replies and collectives are delivered, and the rest is held here.
//! So two threads that pause each other both get rid of their replies, and go on. What is held is
//! bounded in turn by throttling the sender, to which the lane then counts as full. A sender that
//! reads nothing never hears of that, so at the spill limit the lane is closed, and really fills.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::{ControlFlow, Range};

use super::Worker;
use super::cargo::Attached;
use crate::memory::Purpose;
use crate::protocol::credit::MAX_DEFAULT_LANE_BYTES;
use crate::protocol::frame::{self, RUN_HEADER_BYTES, Run, StateKey};
use crate::units::Size;

/// The most that the budget for replies can be.
const MAX_REPLY_BYTES: usize = 32 << 20;
/// A sender is throttled when so much of its lane is held, and released at half of it.
const THROTTLE_BYTES: usize = 256 << 10;
/// So many of a lane's largest frames do not count against the spill limit, since they can be under
/// way before the sender is throttled.
const EXEMPT_FRAMES: usize = 16;

#[derive(Default)]
pub(super) struct PausedLanes {
    /// By sender.
    lanes: RefCell<BTreeMap<usize, Lane>>,
    /// Set from where a run pauses until its frame is held.
    rest: RefCell<Option<Rest>>,
    /// There may be some lanes.
    any: Cell<bool>,
    /// What counts against the spill limit, over all lanes.
    spill_bytes: Cell<usize>,
    /// A lane is being run to its end, whatever that costs.
    is_draining: Cell<bool>,
}

#[derive(Default)]
struct Lane {
    frames: VecDeque<HeldFrame>,
    /// The keys of the sender's handlers that were woken.
    tasks: VecDeque<usize>,
    /// The sums over the frames.
    bytes: usize,
    spill_bytes: usize,
    largest_frame: usize,
    is_throttled: bool,
    /// It is not read until the throttle ends.
    is_closed: bool,
}

/// The calls at the end of a run that have not run.
struct Rest {
    key: u64,
    calls: u32,
    addresses: Range<usize>,
}

impl Rest {
    /// Where they lie in their frame.
    fn within(&self, frame: &[u8]) -> Range<usize> {
        let start = frame.as_ptr().addr();
        self.addresses.start - start..self.addresses.end - start
    }

    /// Makes them a run of their own at `place` in `frame`. Returns where its header begins.
    fn reopen(&self, frame: &mut [u8], place: Range<usize>) -> usize {
        frame::reopen_run(&mut frame[..place.end], place.start, self.key, self.calls)
    }
}

struct HeldFrame {
    bytes: Vec<u8>,
    /// Where the next run begins. The urgent ones behind it have run.
    start: usize,
    attached: Attached,
    /// Its memory, with and without the program's own buffers.
    size: usize,
    spill_bytes: usize,
}

impl PausedLanes {
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.any.get()
    }

    /// Breaks if the frame that has just been run has paused.
    #[inline]
    pub fn flow(&self) -> ControlFlow<()> {
        if self.rest.borrow().is_some() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn with_lane<R>(&self, from: usize, f: impl FnOnce(&mut Lane) -> R) -> R {
        self.any.set(true);
        f(self.lanes.borrow_mut().entry(from).or_default())
    }
}

impl Worker {
    /// Whether the replies to `caller` must leave before more are made.
    #[inline]
    pub(super) fn must_pause(&self, caller: usize) -> bool {
        self.0.seat.activity.is_blocked() && self.is_congested(caller)
    }

    #[cold]
    fn is_congested(&self, caller: usize) -> bool {
        let budget = MAX_REPLY_BYTES.min(self.0.rank.settings.spill_limit / 4);
        // A call that waited with the buffers of a GPU pool could keep another lane shut for ever.
        self.with_outbox(|outbox| outbox.is_congested(caller, budget))
            && !self.0.paused.is_draining.get()
            && self.0.attached.landed.borrow().is_empty()
    }

    /// Leaves the last `calls` of the run that is being run, whose records are `records`.
    #[cold]
    pub(super) fn pause_at(&self, run: &Run<'_>, calls: u32, records: &[u8]) {
        self.0.seat.activity.run[self.caller()].add((run.count - calls).into());
        let (key, start) = (frame::key(run.handler, run.state), records.as_ptr().addr());
        let addresses = start..start + records.len();
        self.0.paused.rest.replace(Some(Rest { key, calls, addresses }));
    }

    pub(super) fn is_paused(&self, from: usize) -> bool {
        self.0.paused.lanes.borrow().get(&from).is_some_and(|lane| !lane.frames.is_empty())
    }

    #[inline(never)]
    pub(super) fn is_closed(&self, from: usize) -> bool {
        self.0.paused.lanes.borrow().get(&from).is_some_and(|lane| lane.is_closed)
    }

    /// Keeps a woken handler of `caller` for when its lane resumes.
    pub(super) fn hold_task(&self, caller: usize, key: usize) {
        self.0.paused.with_lane(caller, |lane| lane.tasks.push_back(key));
    }

    /// Takes a frame that has just paused, or has come on a paused lane: runs what is urgent in it,
    /// and holds the remainder.
    #[cold]
    pub(super) fn hold_frame(&self, from: usize, frame: &[u8]) {
        let rest = self.0.paused.rest.take().map(|rest| (rest.within(frame), rest));
        let unseen = rest.as_ref().map_or(0, |(place, _)| place.end);
        let (mut has_calls, mut has_prelude) = (rest.is_some(), false);
        let _never_breaks = self.run_part_of_frame(from, &frame[unseen..], &mut |key| {
            has_calls |= key != StateKey::URGENT;
            has_prelude |= key == StateKey::PRELUDE;
            key == StateKey::URGENT
        });
        if !has_calls {
            return self.0.seat.activity.finish_work();
        }

        // Whole words are left out, so that views stay aligned.
        let done = rest.as_ref().map_or(0, |(place, _)| (place.start - RUN_HEADER_BYTES) / 8 * 8);
        let (mut bytes, attached) = (frame[done..].to_vec(), Attached::default());
        let start =
            rest.map_or(0, |(at, rest)| rest.reopen(&mut bytes, at.start - done..at.end - done));
        attached.swap(&self.0.attached);
        let spill_bytes = size_of::<HeldFrame>() + bytes.len() + attached.bytes(Purpose::Bounce);
        let size = spill_bytes + attached.bytes(Purpose::Buffers);
        let held = HeldFrame { bytes, start, attached, size, spill_bytes };

        let paused = &self.0.paused;
        paused.spill_bytes.update(|total| total + spill_bytes);
        paused.with_lane(from, |lane| {
            lane.bytes += size;
            lane.spill_bytes += spill_bytes;
            lane.largest_frame = lane.largest_frame.max(spill_bytes);
            lane.frames.push_back(held);
        });
        if has_prelude {
            paused.is_draining.set(true);
            while self.resume_frame(from) {}
            paused.is_draining.set(false);
        }
        self.adjust_throttle(from);
        self.check_held_bytes(from);
    }

    /// Goes on with each lane whose replies have left. Returns true if anything ran.
    #[inline(never)]
    pub(super) fn resume_lanes(&self) -> bool {
        let paused = &self.0.paused;
        let (mut ran, mut next) = (false, 0);
        while let Some(from) = { paused.lanes.borrow().range(next..).next().map(|(&id, _)| id) } {
            while !self.must_pause(from)
                && let Some(key) = paused.with_lane(from, |lane| lane.tasks.pop_front())
            {
                self.poll_task(key);
                ran = true;
            }
            ran |= !self.must_pause(from) && self.resume_frame(from);
            self.adjust_throttle(from);
            next = from + 1;
        }
        let mut lanes = paused.lanes.borrow_mut();
        lanes.retain(|_, lane| !lane.frames.is_empty() || !lane.tasks.is_empty());
        paused.any.set(!lanes.is_empty());
        ran
    }

    /// Runs a lane's oldest frame, until it ends or must pause again. Returns false if there is none.
    fn resume_frame(&self, from: usize) -> bool {
        let paused = &self.0.paused;
        let Some(mut held) = paused.with_lane(from, |lane| lane.frames.pop_front()) else {
            return false;
        };
        self.0.attached.swap(&held.attached);
        let is_in_order = &mut |key| key != StateKey::URGENT;
        let _in_rest = self.run_part_of_frame(from, &held.bytes[held.start..], is_in_order);
        self.0.attached.swap(&held.attached);
        if let Some(rest) = paused.rest.take() {
            let place = rest.within(&held.bytes);
            held.start = rest.reopen(&mut held.bytes, place);
            paused.with_lane(from, |lane| lane.frames.push_front(held));
        } else {
            paused.spill_bytes.update(|total| total - held.spill_bytes);
            paused.with_lane(from, |lane| {
                lane.bytes -= held.size;
                lane.spill_bytes -= held.spill_bytes;
            });
            self.0.seat.activity.finish_work();
        }
        true
    }

    fn adjust_throttle(&self, from: usize) {
        self.0.paused.with_lane(from, |lane| {
            let threshold = if lane.is_throttled { THROTTLE_BYTES / 2 } else { THROTTLE_BYTES };
            if lane.is_throttled != (lane.bytes > threshold) {
                (lane.is_throttled, lane.is_closed) = (!lane.is_throttled, false);
                self.with_outbox(|outbox| outbox.throttle_peer(from, lane.is_throttled));
            }
        });
    }

    /// Closes a lane that grows past the spill limit. If its sender has throttled this thread too,
    /// neither would read again, so the job ends instead.
    fn check_held_bytes(&self, from: usize) {
        let (paused, settings) = (&self.0.paused, &self.0.rank.settings);
        if paused.spill_bytes.get() <= settings.spill_limit {
            return;
        }
        let (bytes, spill_bytes, largest_frame) =
            paused.with_lane(from, |lane| (lane.bytes, lane.spill_bytes, lane.largest_frame));
        // What can be under way when the throttle is sent. Once more than that has come, so has any
        // throttle that the sender sent earlier.
        let under_way =
            settings.lane_bytes.unwrap_or(MAX_DEFAULT_LANE_BYTES) + EXEMPT_FRAMES * largest_frame;
        if spill_bytes <= THROTTLE_BYTES + under_way {
            return;
        }
        if from != self.id() && !self.with_outbox(|outbox| outbox.is_throttled(from)) {
            return paused.with_lane(from, |lane| lane.is_closed = true);
        }
        let message = format!(
            "{} of calls from {} wait until it has taken its replies, and the spill limit is {}. \
             Handlers and tasks never wait for a lane: send from the body, use try_send, or raise \
             RANKWIRE_SPILL_LIMIT.",
            Size(bytes),
            self.shape().name(from),
            Size(settings.spill_limit),
        );
        self.0.rank.fail(self.id(), message.into());
    }
}
