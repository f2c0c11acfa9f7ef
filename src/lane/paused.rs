//! What a thread holds for its paused lanes. `worker/paused.rs` says when a lane pauses, and why.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::payload::Attachments;
use crate::memory::Purpose;
use crate::protocol::frame::{self, RUN_HEADER_BYTES, Run};

/// A sender is throttled when so much of its lane is held, and released at half of it.
const THROTTLE_BYTES: usize = 256 << 10;
/// So many of a lane's largest frames do not count against the spill limit, since they can be under
/// way before the sender is throttled.
const EXEMPT_FRAMES: usize = 16;

/// The calls at the end of a run that had not run when their lane paused.
pub(crate) struct Remainder {
    key: u64,
    calls: u32,
    /// The addresses of their bytes.
    addresses: Range<usize>,
}

impl Remainder {
    /// The offsets of the calls in their frame.
    pub fn within(&self, frame: &[u8]) -> Range<usize> {
        let start = frame.as_ptr().addr();
        self.addresses.start - start..self.addresses.end - start
    }

    /// Makes the calls a run of their own, at `offsets` in `frame`. Returns where its header begins.
    fn reopen(&self, frame: &mut [u8], offsets: Range<usize>) -> usize {
        frame::reopen_run(&mut frame[..offsets.end], offsets.start, self.key, self.calls)
    }
}

/// A copy of a frame whose calls wait.
pub(crate) struct HeldFrame {
    bytes: Vec<u8>,
    /// Where the next run begins. The urgent runs behind it have run.
    start: usize,
    pub attachments: Attachments,
    /// The memory that the frame takes.
    size: usize,
    /// That memory without the program's own buffers, which the memory limit bounds.
    spill_bytes: usize,
}

impl HeldFrame {
    /// Copies `frame` from `remainder` on, or all of it.
    pub fn new(frame: &[u8], remainder: Option<Remainder>, attachments: Attachments) -> Self {
        let remainder = remainder.map(|remainder| (remainder.within(frame), remainder));
        // Whole words are left out, so that views stay aligned.
        let done = remainder.as_ref().map_or(0, |(at, _)| (at.start - RUN_HEADER_BYTES) / 8 * 8);
        let mut bytes = frame[done..].to_vec();
        let start = remainder.map_or(0, |(at, remainder)| {
            remainder.reopen(&mut bytes, at.start - done..at.end - done)
        });
        let spill_bytes = size_of::<Self>() + bytes.len() + attachments.bytes(Purpose::Bounce);
        let size = spill_bytes + attachments.bytes(Purpose::Buffers);
        Self { bytes, start, attachments, size, spill_bytes }
    }

    /// The runs that are left.
    pub fn runs(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

#[derive(Default)]
struct PausedLane {
    frames: VecDeque<HeldFrame>,
    /// The keys of the sender's suspended handlers that have been woken.
    tasks: VecDeque<usize>,
    /// The sum of the frames' `size`.
    bytes: usize,
    /// The sum of the frames' `spill_bytes`.
    spill_bytes: usize,
    max_frame_bytes: usize,
    is_throttled: bool,
    /// True if the lane is not read until the throttle ends.
    is_closed: bool,
}

/// The paused lanes into one thread.
#[derive(Default)]
pub(crate) struct PausedLanes {
    /// The lanes, by sender.
    lanes: RefCell<BTreeMap<usize, PausedLane>>,
    /// Set from the moment that a run pauses until its frame is held.
    remainder: RefCell<Option<Remainder>>,
    /// False only if `lanes` is empty.
    may_have_lanes: Cell<bool>,
    /// What counts against the spill limit, over all lanes.
    spill_bytes: Cell<usize>,
    /// True while a lane is being run to its end, whatever that costs.
    pub is_draining: Cell<bool>,
}

impl PausedLanes {
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.may_have_lanes.get()
    }

    /// Notes that the last `calls` of `run`, whose bytes are `records`, have not run.
    pub fn set_remainder(&self, run: &Run<'_>, calls: u32, records: &[u8]) {
        let (key, start) = (frame::key(run.handler, run.state), records.as_ptr().addr());
        self.remainder.replace(Some(Remainder {
            key,
            calls,
            addresses: start..start + records.len(),
        }));
    }

    /// Whether the frame that has just been run has paused.
    #[inline]
    pub fn has_remainder(&self) -> bool {
        self.remainder.borrow().is_some()
    }

    pub fn take_remainder(&self) -> Option<Remainder> {
        self.remainder.take()
    }

    pub fn holds_frames(&self, from: usize) -> bool {
        self.lanes.borrow().get(&from).is_some_and(|lane| !lane.frames.is_empty())
    }

    #[inline(never)]
    pub fn is_closed(&self, from: usize) -> bool {
        self.lanes.borrow().get(&from).is_some_and(|lane| lane.is_closed)
    }

    /// Stops the reading of a lane, until its throttle ends.
    pub fn close(&self, from: usize) {
        self.with_lane(from, |lane| lane.is_closed = true);
    }

    /// The lowest sender of a paused lane whose id is at least `first`.
    pub fn next_sender(&self, first: usize) -> Option<usize> {
        self.lanes.borrow().range(first..).next().map(|(&from, _)| from)
    }

    /// Keeps a woken handler of `caller` for when its lane resumes.
    pub fn push_task(&self, caller: usize, key: usize) {
        self.with_lane(caller, |lane| lane.tasks.push_back(key));
    }

    pub fn pop_task(&self, caller: usize) -> Option<usize> {
        self.with_lane(caller, |lane| lane.tasks.pop_front())
    }

    pub fn push_frame(&self, from: usize, frame: HeldFrame) {
        self.spill_bytes.update(|total| total + frame.spill_bytes);
        self.with_lane(from, |lane| {
            lane.bytes += frame.size;
            lane.spill_bytes += frame.spill_bytes;
            lane.max_frame_bytes = lane.max_frame_bytes.max(frame.spill_bytes);
            lane.frames.push_back(frame);
        });
    }

    /// Takes out a lane's oldest frame, to be run and then passed to `return_frame`.
    pub fn take_frame(&self, from: usize) -> Option<HeldFrame> {
        self.with_lane(from, |lane| lane.frames.pop_front())
    }

    /// Holds a frame again if it has paused again. Otherwise frees it, and returns true.
    pub fn return_frame(&self, from: usize, mut frame: HeldFrame) -> bool {
        if let Some(remainder) = self.take_remainder() {
            let offsets = remainder.within(&frame.bytes);
            frame.start = remainder.reopen(&mut frame.bytes, offsets);
            self.with_lane(from, |lane| lane.frames.push_front(frame));
            return false;
        }
        self.spill_bytes.update(|total| total - frame.spill_bytes);
        self.with_lane(from, |lane| {
            lane.bytes -= frame.size;
            lane.spill_bytes -= frame.spill_bytes;
        });
        true
    }

    /// Forgets the lanes that hold nothing.
    pub fn remove_empty_lanes(&self) {
        let mut lanes = self.lanes.borrow_mut();
        lanes.retain(|_, lane| !lane.frames.is_empty() || !lane.tasks.is_empty());
        self.may_have_lanes.set(!lanes.is_empty());
    }

    /// Decides whether the sender must be throttled. Returns the answer if it has changed.
    pub fn update_throttle(&self, from: usize) -> Option<bool> {
        self.with_lane(from, |lane| {
            let threshold = if lane.is_throttled { THROTTLE_BYTES / 2 } else { THROTTLE_BYTES };
            (lane.is_throttled != (lane.bytes > threshold)).then(|| {
                (lane.is_throttled, lane.is_closed) = (!lane.is_throttled, false);
                lane.is_throttled
            })
        })
    }

    /// Returns the bytes that a lane holds, if all lanes are past `spill_limit` and this one has
    /// gone on growing under its throttle. `lane_bytes` is the most that its link can hold.
    pub fn overflow(&self, from: usize, spill_limit: usize, lane_bytes: usize) -> Option<usize> {
        if self.spill_bytes.get() <= spill_limit {
            return None;
        }
        self.with_lane(from, |lane| {
            // This much can be under way when the throttle is sent. Once more than that has come,
            // so has any throttle that the sender sent earlier.
            let under_way = lane_bytes + EXEMPT_FRAMES * lane.max_frame_bytes;
            (lane.spill_bytes > THROTTLE_BYTES + under_way).then_some(lane.bytes)
        })
    }

    fn with_lane<R>(&self, from: usize, f: impl FnOnce(&mut PausedLane) -> R) -> R {
        self.may_have_lanes.set(true);
        f(self.lanes.borrow_mut().entry(from).or_default())
    }
}
