//! What a thread has sent that has not left yet: an open frame for each lane, and behind a full
//! lane what waits for it.

use std::mem;
use std::panic::Location;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use super::flags::ThreadFlags;
use super::handler_ref::{Handler, HandlerTable};
use super::sender::{BATCH_BYTES, BacklogLimit, Backlogs, LaneSender};
use super::table::{Lane, LaneTable, NO_RUN};
use crate::memory::Allocator;
use crate::metrics::{RelaxedCounter, ThreadMetrics};
use crate::platform::parking;
use crate::protocol::frame::{self, RUN_HEADER_BYTES, StateKey};
use crate::protocol::packet::Flags;
use crate::sync::biased_lock::Signal;
use crate::transport::Fabric;

/// The most threads that a job may have for a lane to keep its frame's memory while it is empty.
const MAX_KEPT_FRAMES: usize = 32;

/// The line of the program that makes a call, for stall reports.
type Site = &'static Location<'static>;

/// Where a call goes, and what runs it.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub to: usize,
    pub handler: Handler,
    pub state: StateKey,
    pub site: Site,
}

impl Address {
    #[inline(always)]
    #[track_caller]
    pub fn new(to: usize, handler: Handler, state: StateKey) -> Self {
        Self { to, handler, state, site: Location::caller() }
    }
}

/// The rank's flusher thread, once it has started.
pub(crate) type FlusherHandle = Arc<OnceLock<Thread>>;

/// All outgoing lanes of one thread. It lies behind a biased lock, which the flusher also takes.
pub(crate) struct Outbox {
    pub(super) lanes: LaneTable,
    handlers: HandlerTable,
    /// The lanes that may hold something.
    listed: Vec<usize>,
    backlogs: Backlogs,
    fabric: Arc<Fabric>,
    allocator: Allocator,
    /// The thread's index in its rank.
    index: usize,
    flags: Arc<ThreadFlags>,
    metrics: Arc<ThreadMetrics>,
    flusher: FlusherHandle,
}

impl Outbox {
    pub fn new(
        fabric: Arc<Fabric>,
        index: usize,
        flags: Arc<ThreadFlags>,
        metrics: Arc<ThreadMetrics>,
        flusher: FlusherHandle,
    ) -> Self {
        Self {
            lanes: LaneTable::new(fabric.local.shape.threads()),
            handlers: HandlerTable::get(),
            listed: Vec::new(),
            backlogs: Backlogs::new(flags.clone(), metrics.clone()),
            allocator: fabric.local.allocator(index),
            fabric,
            index,
            flags,
            metrics,
            flusher,
        }
    }

    /// Does what the flusher has asked for: flushes in its place, or wakes it since there is work.
    #[inline]
    pub fn on_flush_signal(&mut self, signal: Signal) {
        match signal {
            Signal::None => {}
            Signal::Requested => _ = self.flush(),
            Signal::Parked => self.flusher.get().into_iter().for_each(parking::unpark),
        }
    }

    /// As `on_flush_signal`, just before a call to `to` is appended.
    #[cold]
    #[inline(never)]
    pub(super) fn on_flush_signal_before_call(&mut self, signal: Signal, to: usize) {
        self.on_flush_signal(signal);
        // A sender too slow to fill a frame must still run its own calls now and then.
        if signal == Signal::Requested {
            self.cut_short(to);
        }
    }

    /// Begins a run. Its usual case calls no other function, which makes it cheap to change
    /// handlers at every call. The parts of an `Address` come singly, and so in registers.
    #[inline(never)]
    pub(super) fn open_run(&mut self, to: usize, handler: Handler, state: StateKey, site: Site) {
        handler.note_site(site);
        let lane = &mut self.lanes[to];
        if lane.tag == NO_RUN {
            return self.open_frame(to, handler, state);
        }
        if lane.frame.capacity() - lane.frame.len() < RUN_HEADER_BYTES {
            return self.grow_and_open_run(to, handler, state, site);
        }
        let (start, calls) = (lane.run_start, lane.run_calls);
        let end = lane.frame.len();
        lane.open_run(self.handlers.id_of(handler), handler, state);
        frame::close_run(&mut lane.frame[..end], start as usize, calls);
        self.metrics.sent[to].add(calls.into());
    }

    #[cold]
    #[inline(never)]
    fn grow_and_open_run(&mut self, to: usize, handler: Handler, state: StateKey, site: Site) {
        self.lanes[to].frame.reserve(RUN_HEADER_BYTES);
        self.open_run(to, handler, state, site);
    }

    #[inline(never)]
    fn open_frame(&mut self, to: usize, handler: Handler, state: StateKey) {
        let id = self.handlers.id_of(handler);
        let lane = &mut self.lanes[to];
        let Some(sender) = &mut lane.sender else {
            self.open_sender(to);
            return self.open_frame(to, handler, state);
        };
        sender.prefetch();
        let flags = &*self.flags;
        if !mem::replace(&mut sender.is_listed, true) {
            self.listed.push(to);
            flags.set_unsent(true);
        }
        flags.start_work();
        if lane.frame.capacity() == 0 {
            lane.frame = self.backlogs.pool.take();
        }
        lane.open_run(id, handler, state);
    }

    #[cold]
    fn open_sender(&mut self, to: usize) {
        let mut sender = LaneSender::new(self.fabric.link(self.index, to), &self.allocator);
        (self.lanes[to].full_at, self.lanes[to].sender) = (sender.first_stage(), Some(sender));
    }

    /// Makes the lane's frame count as full after the next call.
    pub fn cut_short(&mut self, to: usize) {
        let lane = &mut self.lanes[to];
        lane.full_at = 0;
        lane.sender.iter_mut().for_each(|sender| sender.skip_stages());
    }

    /// Gives a frame that has filled its room some more. Returns false if it must be sealed.
    #[inline]
    pub fn extend(&mut self, to: usize) -> bool {
        let Lane { frame, full_at, sender, .. } = &mut self.lanes[to];
        let next = sender.as_mut().and_then(|sender| sender.next_stage(frame.len(), *full_at));
        next.map(|next| *full_at = next).is_some()
    }

    /// Ends the lane's open frame, and sends it or queues it. A lane with a frame is listed.
    pub fn seal(&mut self, to: usize, limit: BacklogLimit) {
        let keeps_frames = self.lanes.len() <= MAX_KEPT_FRAMES;
        let lane = &mut self.lanes[to];
        if lane.frame.is_empty() {
            return;
        }
        lane.close_run(&self.metrics.sent[to]);
        let sender = lane.sender.as_deref_mut().expect("`open_run` made it");
        sender.send(&mut lane.frame, Flags::default(), limit, &mut self.backlogs);
        (lane.tag, lane.full_at) = (NO_RUN, sender.first_stage());
        if !keeps_frames || lane.frame.capacity() > 2 * BATCH_BYTES {
            self.backlogs.pool.give(mem::take(&mut lane.frame));
        }
    }

    /// Sends a collective's message, behind the lane's calls, and leaves `message` empty.
    pub fn send_message(&mut self, to: usize, message: &mut Vec<u8>) {
        self.seal(to, BacklogLimit::SpillLimit);
        self.with_sender(to, |sender, totals| {
            sender.send(message, Flags::COLLECTIVE, BacklogLimit::SpillLimit, totals)
        });
    }

    /// Tells `peer` whether its lane to this thread must count as full.
    pub fn throttle_peer(&mut self, peer: usize, throttled: bool) {
        self.with_sender(peer, |sender, totals| sender.throttle_peer(throttled, totals));
    }

    /// Obeys the `throttle_peer` of the thread `to`.
    pub fn set_throttled(&mut self, to: usize, throttled: bool) {
        self.with_sender(to, |sender, totals| sender.set_throttled(throttled, totals));
        self.cut_short(to);
    }

    /// Runs `f` on a lane's sender, and lists the lane if it then has a backlog.
    #[inline]
    fn with_sender(&mut self, to: usize, f: impl FnOnce(&mut LaneSender, &mut Backlogs)) {
        if self.lanes[to].sender.is_none() {
            self.open_sender(to);
        }
        let sender = self.lanes[to].sender.as_deref_mut().expect("it was just made");
        f(sender, &mut self.backlogs);
        if sender.is_blocked() && !mem::replace(&mut sender.is_listed, true) {
            self.listed.push(to);
            self.flags.set_unsent(true);
        }
    }

    /// Sends as much of the lane's backlog as it has room for. Returns true if it sent anything.
    pub fn drain(&mut self, to: usize) -> bool {
        self.lanes[to].sender.as_mut().is_some_and(|sender| sender.drain(&mut self.backlogs))
    }

    /// Drains every lane. Returns true if it sent anything.
    pub fn drain_all(&mut self) -> bool {
        (0..self.listed.len()).fold(false, |moved, nth| self.drain(self.listed[nth]) | moved)
    }

    /// Sends what the lane holds, and returns true if that was anything. Behind a full lane, the open
    /// frame stays open and goes on filling.
    #[inline]
    pub fn flush_lane(&mut self, to: usize) -> bool {
        let drained = self.is_blocked(to) && self.drain(to);
        let seals = !self.lanes[to].frame.is_empty() && !self.is_blocked(to);
        if seals {
            self.seal(to, BacklogLimit::SpillLimit);
        }
        drained | seals
    }

    /// Flushes every lane. Returns true if it sent anything.
    pub fn flush(&mut self) -> bool {
        let (mut moved, mut kept) = (false, 0);
        for nth in 0..self.listed.len() {
            let to = self.listed[nth];
            moved |= self.flush_lane(to);
            if self.is_blocked(to) {
                self.listed[kept] = to;
                kept += 1;
            } else if let Some(sender) = &mut self.lanes[to].sender {
                sender.is_listed = false;
            }
        }
        self.listed.truncate(kept);
        self.flags.set_unsent(kept > 0);
        moved
    }

    /// Whether the lane has a backlog.
    #[inline]
    fn is_blocked(&self, to: usize) -> bool {
        !self.backlogs.is_empty()
            && self.lanes[to].sender.as_deref().is_some_and(LaneSender::is_blocked)
    }

    /// Whether a body must wait before it sends more on the lane.
    #[inline]
    pub fn is_full(&self, to: usize) -> bool {
        self.is_blocked(to) || self.is_throttled(to)
    }

    pub fn is_throttled(&self, to: usize) -> bool {
        self.lanes[to].sender.as_deref().is_some_and(LaneSender::is_throttled)
    }

    /// Whether more than `budget` bytes of replies wait for full lanes, and some of them for this one.
    pub fn is_congested(&self, to: usize, budget: usize) -> bool {
        self.backlogs.reply_bytes() > budget
            && self.lanes[to].sender.as_deref().is_some_and(LaneSender::holds_replies)
    }

    /// Whether a collective's message waits for a full lane.
    pub fn holds_messages(&self) -> bool {
        self.backlogs.holds_messages()
    }

    /// Returns a mark behind everything that has been sent on the lane so far.
    pub fn mark(&self, to: usize) -> u64 {
        let Lane { frame, sender, .. } = &self.lanes[to];
        sender.as_ref().map_or(0, |sender| sender.frames_sealed + u64::from(!frame.is_empty()))
    }

    /// Whether everything before `mark` has left.
    pub fn has_passed(&self, to: usize, mark: u64) -> bool {
        self.lanes[to].sender.as_ref().is_none_or(|sender| sender.frames_departed >= mark)
    }

    /// Returns the lane with the longest backlog, and its bytes, if the backlogs exceed `limit`.
    pub fn overflow(&self, limit: usize) -> Option<(usize, usize)> {
        let lanes = self
            .listed
            .iter()
            .map(|&to| (to, self.lanes[to].sender.as_deref().map_or(0, LaneSender::backlog_bytes)));
        self.backlogs.exceed(limit).then(|| lanes.max_by_key(|&(_, bytes)| bytes))?
    }
}

impl Lane {
    #[inline(always)]
    fn open_run(&mut self, id: usize, handler: Handler, state: StateKey) {
        let start = frame::open_run(&mut self.frame, id, state);
        self.run_start = start.try_into().expect("a frame is sealed long before 4 GiB");
        (self.tag, self.run_calls) = (frame::key(handler.tag(), state), 0);
    }

    #[inline]
    fn close_run(&mut self, sent: &RelaxedCounter) {
        frame::close_run(&mut self.frame, self.run_start as usize, self.run_calls);
        sent.add(self.run_calls.into());
    }
}
