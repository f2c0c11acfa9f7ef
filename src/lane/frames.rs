//! The lanes that have frames of their own: an open one each, and behind a full lane what waits for it.
//!
//! A lane's *key* is its target's id. A routed lane has a direct one beside it, under a second key.

use std::mem;
use std::sync::{Arc, Mutex};

use super::address::{Address, Site};
use super::flags::ThreadFlags;
use super::handler_ref::{Handler, HandlerTable};
use super::sender::{BATCH_BYTES, BacklogLimit, Backlogs, LaneSender};
use super::table::{Lane, LaneTable, NO_RUN, SparseLanes};
use crate::memory::Allocator;
use crate::metrics::ThreadMetrics;
use crate::protocol::frame::{self, RUN_HEADER_BYTES, StateKey};
use crate::protocol::packet::Flags;
use crate::transport::{Fabric, Port};

/// The most callers that a job may have for a lane to keep its frame's memory while it is empty.
const MAX_KEPT_FRAMES: usize = 32;

/// One thread's frames.
pub(super) struct Frames {
    pub lanes: LaneTable,
    pub handlers: HandlerTable,
    /// The lanes that may hold something.
    listed: Vec<usize>,
    backlogs: Backlogs,
    /// The number of threads in the job.
    threads: usize,
    /// True if an empty lane keeps its frame's memory.
    keeps_frames: bool,
    /// The most frames that a lane had sent when it was removed. A new one counts on from there, so
    /// that old marks stay passed.
    removed_frames: u64,
    fabric: Arc<Fabric>,
    allocator: Allocator,
    /// The thread's index in its rank.
    index: usize,
    flags: Arc<ThreadFlags>,
    metrics: Arc<ThreadMetrics>,
}

impl Frames {
    pub fn new(
        fabric: Arc<Fabric>,
        index: usize,
        flags: Arc<ThreadFlags>,
        metrics: Arc<ThreadMetrics>,
    ) -> Self {
        let routing = fabric.router_of(index).map(|router| router.routing());
        let sparse = (routing.filter(|routing| !routing.topology.routes_inside(routing.host)))
            .map(|routing| SparseLanes::with_near(&routing.topology, routing.host));
        Self {
            lanes: LaneTable::new(fabric.local.dense_lanes(), sparse.unwrap_or_default()),
            handlers: HandlerTable::get(),
            listed: Vec::new(),
            backlogs: Backlogs::new(flags.clone(), metrics.clone()),
            threads: fabric.local.shape.threads(),
            keeps_frames: fabric.local.shape.callers() <= MAX_KEPT_FRAMES,
            removed_frames: 0,
            allocator: fabric.local.allocator(index),
            fabric,
            index,
            flags,
            metrics,
        }
    }

    /// The key of the direct lane beside the routed one to `to`.
    pub fn second_key(&self, to: usize) -> usize {
        self.threads + to
    }

    #[inline]
    pub fn has(&self, key: usize) -> bool {
        self.lanes.get(key).is_some()
    }

    #[inline]
    fn sender(&self, key: usize) -> Option<&LaneSender> {
        self.lanes.get(key)?.sender.as_deref()
    }

    /// Adds the routed lane to `to`, which may have a run open.
    pub fn insert_routed(&mut self, to: usize, mut lane: Lane, port: &Arc<Mutex<Port>>) {
        let mut sender =
            LaneSender::new(self.fabric.routed_link(port, self.index, to), &self.allocator);
        (sender.frames_sealed, sender.frames_departed) = (self.removed_frames, self.removed_frames);
        sender.is_listed = true;
        self.listed.push(to);
        self.flags.set_unsent(true);
        (lane.full_at, lane.sender) = (sender.first_stage(), Some(sender));
        self.lanes[to] = lane;
    }

    /// Removes a routed lane, unless it holds anything, is throttled or is cut short. Returns true if
    /// it has.
    pub fn remove_if_idle(&mut self, to: usize) -> bool {
        let Lane { full_at, sender, .. } = &self.lanes[to];
        let sender = sender.as_ref().expect("`insert_routed` made it");
        if sender.is_listed || sender.is_throttled() || *full_at == 0 {
            return false;
        }
        self.removed_frames = self.removed_frames.max(sender.frames_sealed);
        self.lanes.remove(to).into_iter().for_each(|lane| self.backlogs.pool.give(lane.frame));
        true
    }

    /// Notes what the thread's port holds: bytes that wait, and whether a flush has anything to do there.
    pub fn note_port(&mut self, backlog_bytes: usize, has_unflushed: bool) {
        self.backlogs.set_port_bytes(backlog_bytes);
        if backlog_bytes > 0 || has_unflushed {
            self.flags.set_unsent(true);
        }
    }

    #[inline]
    pub fn is_port_blocked(&self) -> bool {
        self.backlogs.port_bytes() > 0
    }

    /// Returns the lane of a call, with the call's run open.
    pub fn open_call(&mut self, address: Address) -> &mut Lane {
        if self.lanes.get(address.to).is_none_or(|lane| lane.tag != address.tag()) {
            self.open_any_run(address.to, address.handler, address.state, address.site);
        }
        &mut self.lanes[address.to]
    }

    /// Begins a run on a lane of a small job. Its usual case calls no other function, which makes it
    /// cheap to change handlers at every call. The parts of an `Address` come singly, and so in registers.
    #[inline(never)]
    pub fn open_run(&mut self, to: usize, handler: Handler, state: StateKey, site: Site) {
        handler.note_site(site);
        let lane = &mut self.lanes.dense_mut()[to];
        if lane.tag == NO_RUN {
            return self.open_frame(to, handler, state);
        }
        if lane.frame.capacity() - lane.frame.len() < RUN_HEADER_BYTES {
            return self.open_any_run(to, handler, state, site);
        }
        let calls = lane.change_run(self.handlers.id_of(handler), handler, state);
        self.metrics.sent.by_thread[to].add(calls.into());
    }

    #[inline(never)]
    fn open_any_run(&mut self, to: usize, handler: Handler, state: StateKey, site: Site) {
        handler.note_site(site);
        let lane = &mut self.lanes[to];
        if lane.tag == NO_RUN {
            return self.open_frame(to, handler, state);
        }
        let calls = lane.change_run(self.handlers.id_of(handler), handler, state);
        self.metrics.sent[to].add(calls.into());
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
        let mut sender =
            LaneSender::new(self.fabric.link(self.index, to % self.threads), &self.allocator);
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
        let Some(lane) = self.lanes.get_mut(to).filter(|lane| !lane.frame.is_empty()) else {
            return;
        };
        frame::close_run(&mut lane.frame, lane.run_start as usize, lane.run_calls);
        self.metrics.sent[to].add(lane.run_calls.into());
        let sender = lane.sender.as_deref_mut().expect("`open_run` made it");
        sender.send(&mut lane.frame, Flags::default(), limit, &mut self.backlogs);
        (lane.tag, lane.full_at) = (NO_RUN, sender.first_stage());
        if !self.keeps_frames || lane.frame.capacity() > 2 * BATCH_BYTES {
            self.backlogs.pool.give(mem::take(&mut lane.frame));
        }
    }

    /// Sends a collective's message, behind the lane's calls, and leaves `message` empty.
    pub fn send_message(&mut self, to: usize, message: &mut Vec<u8>) {
        self.seal(to, BacklogLimit::SpillLimit);
        self.with_sender(to, |sender, totals| {
            sender.send(message, Flags::COLLECTIVE, BacklogLimit::InFlight, totals)
        });
    }

    /// As `send_message`, for a message that holds `parts`. Returns false if the lane is full. At most
    /// one such message waits in its backlog.
    pub fn try_send_parts(&mut self, to: usize, parts: &[&[u8]]) -> bool {
        if self.sender(to).is_some_and(|sender| sender.holds_messages()) {
            return false;
        }
        self.seal(to, BacklogLimit::SpillLimit);
        self.with_sender(to, |sender, totals| sender.try_send_parts(parts, totals))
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
    fn with_sender<R>(
        &mut self,
        to: usize,
        f: impl FnOnce(&mut LaneSender, &mut Backlogs) -> R,
    ) -> R {
        if self.sender(to).is_none() {
            self.open_sender(to);
        }
        let sender = self.lanes[to].sender.as_deref_mut().expect("it was just made");
        let result = f(sender, &mut self.backlogs);
        if sender.is_blocked() && !mem::replace(&mut sender.is_listed, true) {
            self.listed.push(to);
            self.flags.set_unsent(true);
        }
        result
    }

    /// Sends as much of the lane's backlog as it has room for. Returns true if it sent anything.
    pub fn drain(&mut self, to: usize) -> bool {
        let sender = self.lanes.get_mut(to).and_then(|lane| lane.sender.as_mut());
        sender.is_some_and(|sender| sender.drain(&mut self.backlogs))
    }

    /// Drains every lane. Returns true if it sent anything.
    pub fn drain_all(&mut self) -> bool {
        (0..self.listed.len()).fold(false, |moved, nth| self.drain(self.listed[nth]) | moved)
    }

    /// Sends what the lane holds, and returns true if that was anything. Behind a full lane, the open
    /// frame stays open and goes on filling.
    #[inline(always)]
    pub fn flush_lane(&mut self, to: usize) -> bool {
        let drained = self.is_blocked(to) && self.drain(to);
        let seals =
            self.lanes.get(to).is_some_and(|lane| !lane.frame.is_empty()) && !self.is_blocked(to);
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
    pub fn is_blocked(&self, to: usize) -> bool {
        !self.backlogs.is_empty() && self.sender(to).is_some_and(LaneSender::is_blocked)
    }

    pub fn is_throttled(&self, to: usize) -> bool {
        self.sender(to).is_some_and(LaneSender::is_throttled)
    }

    /// Whether more than `budget` bytes of replies wait for full lanes, and some of them for this one.
    pub fn is_congested(&self, to: usize, budget: usize) -> bool {
        self.backlogs.reply_bytes() > budget
            && self.sender(to).is_some_and(LaneSender::holds_replies)
    }

    /// Whether a collective's message waits for a full lane.
    pub fn holds_messages(&self) -> bool {
        self.backlogs.holds_messages()
    }

    /// Returns a mark behind everything that has been sent on the lane so far.
    pub fn mark(&self, to: usize) -> u64 {
        let is_open = || !self.lanes[to].frame.is_empty();
        self.sender(to).map_or(0, |sender| sender.frames_sealed + u64::from(is_open()))
    }

    /// Whether everything before `mark` has left.
    pub fn has_passed(&self, to: usize, mark: u64) -> bool {
        self.sender(to).is_none_or(|sender| sender.frames_departed >= mark)
    }

    /// Returns the target of the longest backlog, and its bytes, if the backlogs exceed `limit`. The
    /// port's counts for `last`.
    pub fn overflow(&self, limit: usize, last: usize) -> Option<(usize, usize)> {
        let backlog =
            |&key| (key % self.threads, self.sender(key).map_or(0, LaneSender::backlog_bytes));
        let backlogs = self.listed.iter().map(backlog).chain([(last, self.backlogs.port_bytes())]);
        self.backlogs.exceed(limit).then(|| backlogs.max_by_key(|&(_, bytes)| bytes))?
    }
}
