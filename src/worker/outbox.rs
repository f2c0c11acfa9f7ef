//! What a thread has sent that has not left yet: an open frame for each lane, and behind a full
//! lane what waits for it.

use std::mem;
use std::panic::Location;
use std::sync::Arc;

use super::activity::{Activity, Counter};
use super::cargo::Output;
use super::express::Lanes;
use super::handler::{Handler, Table};
use super::route::{BATCH_BYTES, Backlogs, Bound, Route};
use crate::memory::Allocator;
use crate::protocol::codec::CodecError;
use crate::protocol::frame::{self, RUN_HEADER_BYTES, StateKey};
use crate::protocol::packet::Flags;
use crate::transport::Fabric;

/// In a job of up to so many threads, a lane keeps its frame's memory while it is empty.
const MAX_KEPT_FRAMES: usize = 32;

/// It has the last slot for its state, which only the keys that name no state have.
const NO_RUN: u64 = StateKey::MAX_SLOTS as u64;

/// The line of the program that makes a call, for stall reports.
type Site = &'static Location<'static>;

/// Where a call goes, and what runs it.
#[derive(Clone, Copy)]
pub(super) struct Address {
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

pub(super) struct Outbox {
    /// By the target's id.
    lanes: Lanes,
    handlers: Table,
    /// The lanes that may hold something.
    listed: Vec<usize>,
    pub backlogs: Backlogs,
    fabric: Arc<Fabric>,
    allocator: Allocator,
    index: usize,
    activity: Arc<Activity>,
}

/// What a small call touches: one cache line.
#[repr(align(64))]
pub(super) struct Lane {
    /// That of the open run, or `NO_RUN` if the frame is empty.
    tag: u64,
    run_start: u32,
    run_calls: u32,
    frame: Vec<u8>,
    full_at: usize,
    /// Made on first use.
    route: Option<Box<Route>>,
}

const _: () = assert!(size_of::<Lane>() == 64);

impl Outbox {
    pub fn new(fabric: Arc<Fabric>, index: usize, activity: Arc<Activity>) -> Self {
        let lane = |_| Lane {
            tag: NO_RUN,
            run_start: 0,
            run_calls: 0,
            frame: Vec::new(),
            full_at: 0,
            route: None,
        };
        Self {
            lanes: (0..fabric.local.shape.threads()).map(lane).collect(),
            handlers: Table::get(),
            listed: Vec::new(),
            backlogs: Backlogs::new(activity.clone()),
            allocator: fabric.local.allocator(index),
            fabric,
            index,
            activity,
        }
    }

    pub fn lanes(&self) -> &Lanes {
        &self.lanes
    }

    /// Begins a run. It is kept to the case that calls nothing, which makes it cheap to change
    /// handlers at every call. The parts of an `Address` come singly, and so in registers.
    #[inline(never)]
    pub fn open_run(&mut self, to: usize, handler: Handler, state: StateKey, site: Site) {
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
        self.activity.sent[to].add(calls.into());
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
        let Some(route) = &mut lane.route else {
            self.open_route(to);
            return self.open_frame(to, handler, state);
        };
        route.prefetch();
        let activity = &*self.activity;
        if !mem::replace(&mut route.listed, true) {
            self.listed.push(to);
            activity.set_unsent(true);
        }
        activity.start_work();
        if lane.frame.capacity() == 0 {
            lane.frame = self.backlogs.spare.take();
        }
        lane.open_run(id, handler, state);
    }

    #[cold]
    fn open_route(&mut self, to: usize) {
        let mut route = Route::new(self.fabric.link(self.index, to), &self.allocator);
        (self.lanes[to].full_at, self.lanes[to].route) = (route.first_stage(), Some(route));
    }

    /// Makes the lane's frame count as full after the next call.
    pub fn cut_short(&mut self, to: usize) {
        let lane = &mut self.lanes[to];
        lane.full_at = 0;
        lane.route.iter_mut().for_each(|route| route.skip_stages());
    }

    /// Gives a frame that has filled its room some more. Returns false if it must be sealed.
    #[inline]
    pub fn extend(&mut self, to: usize) -> bool {
        let Lane { frame, full_at, route, .. } = &mut self.lanes[to];
        let next = route.as_mut().and_then(|route| route.next_stage(frame.len(), *full_at));
        next.map(|next| *full_at = next).is_some()
    }

    /// Ends the lane's open frame, and sends it or queues it. A lane with a frame is listed.
    pub fn seal(&mut self, to: usize, bound: Bound) {
        let keeps_frames = self.lanes.len() <= MAX_KEPT_FRAMES;
        let lane = &mut self.lanes[to];
        if lane.frame.is_empty() {
            return;
        }
        lane.close_run(&self.activity.sent[to]);
        let route = lane.route.as_deref_mut().expect("`open_run` made it");
        route.send(&mut lane.frame, Flags::default(), bound, &mut self.backlogs);
        (lane.tag, lane.full_at) = (NO_RUN, route.first_stage());
        if !keeps_frames || lane.frame.capacity() > 2 * BATCH_BYTES {
            self.backlogs.spare.give(mem::take(&mut lane.frame));
        }
    }

    /// Sends a collective's message, behind the lane's calls, and leaves `letter` empty.
    pub fn post(&mut self, to: usize, letter: &mut Vec<u8>) {
        self.seal(to, Bound::SpillLimit);
        self.with_route(to, |route, totals| {
            route.send(letter, Flags::COLLECTIVE, Bound::SpillLimit, totals)
        });
    }

    /// Tells `peer` whether its lane to this thread must count as full.
    pub fn throttle_peer(&mut self, peer: usize, throttled: bool) {
        self.with_route(peer, |route, totals| route.throttle_peer(throttled, totals));
    }

    /// Obeys the `throttle_peer` of the thread `to`.
    pub fn set_throttled(&mut self, to: usize, throttled: bool) {
        self.with_route(to, |route, totals| route.set_throttled(throttled, totals));
        self.cut_short(to);
    }

    /// Runs `f` on a lane's route, and lists the lane if it then has a backlog.
    #[inline]
    fn with_route(&mut self, to: usize, f: impl FnOnce(&mut Route, &mut Backlogs)) {
        if self.lanes[to].route.is_none() {
            self.open_route(to);
        }
        let route = self.lanes[to].route.as_deref_mut().expect("it was just made");
        f(route, &mut self.backlogs);
        if route.is_blocked() && !mem::replace(&mut route.listed, true) {
            self.listed.push(to);
            self.activity.set_unsent(true);
        }
    }

    /// Sends as much of the lane's backlog as it has room for. Returns whether any left.
    pub fn drain(&mut self, to: usize) -> bool {
        self.lanes[to].route.as_mut().is_some_and(|route| route.drain(&mut self.backlogs))
    }

    pub fn drain_all(&mut self) -> bool {
        (0..self.listed.len()).fold(false, |moved, nth| self.drain(self.listed[nth]) | moved)
    }

    /// Sends what the lane holds. Behind a full lane, the open frame stays open and goes on filling.
    #[inline]
    pub fn ship(&mut self, to: usize) -> bool {
        let drained = self.is_blocked(to) && self.drain(to);
        let seals = !self.lanes[to].frame.is_empty() && !self.is_blocked(to);
        if seals {
            self.seal(to, Bound::SpillLimit);
        }
        drained | seals
    }

    /// Ships every lane. Returns whether anything moved.
    pub fn flush(&mut self) -> bool {
        let (mut moved, mut kept) = (false, 0);
        for nth in 0..self.listed.len() {
            let to = self.listed[nth];
            moved |= self.ship(to);
            if self.is_blocked(to) {
                self.listed[kept] = to;
                kept += 1;
            } else if let Some(route) = &mut self.lanes[to].route {
                route.listed = false;
            }
        }
        self.listed.truncate(kept);
        self.activity.set_unsent(kept > 0);
        moved
    }

    #[inline]
    pub fn is_blocked(&self, to: usize) -> bool {
        !self.backlogs.is_empty() && self.lanes[to].route.as_deref().is_some_and(Route::is_blocked)
    }

    /// Whether a body must wait before it sends more on the lane.
    #[inline]
    pub fn is_full(&self, to: usize) -> bool {
        self.is_blocked(to) || self.is_throttled(to)
    }

    pub fn is_throttled(&self, to: usize) -> bool {
        self.lanes[to].route.as_deref().is_some_and(Route::is_throttled)
    }

    /// Whether more than `budget` bytes of replies wait for full lanes, and some of them for this one.
    pub fn is_congested(&self, to: usize, budget: usize) -> bool {
        self.backlogs.reply_bytes() > budget
            && self.lanes[to].route.as_deref().is_some_and(Route::holds_replies)
    }

    /// A mark behind everything that has been sent on the lane so far.
    pub fn mark(&self, to: usize) -> u64 {
        let Lane { frame, route, .. } = &self.lanes[to];
        route.as_ref().map_or(0, |route| route.frames_sent + u64::from(!frame.is_empty()))
    }

    pub fn has_passed(&self, to: usize, mark: u64) -> bool {
        self.lanes[to].route.as_ref().is_none_or(|route| route.frames_departed >= mark)
    }

    /// If the backlogs exceed `limit`, the lane with the longest one and its bytes.
    pub fn overflow(&self, limit: usize) -> Option<(usize, usize)> {
        let lanes = self
            .listed
            .iter()
            .map(|&to| (to, self.lanes[to].route.as_deref().map_or(0, Route::backlog_bytes)));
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
    fn close_run(&mut self, sent: &Counter) {
        frame::close_run(&mut self.frame, self.run_start as usize, self.run_calls);
        sent.add(self.run_calls.into());
    }

    /// Whether a call to `address` belongs to the open run.
    #[inline(always)]
    pub fn continues(&self, address: Address) -> bool {
        self.tag == frame::key(address.handler.tag(), address.state)
    }

    /// Adds a call to the open run, or nothing if `encode` fails or panics. Returns whether the
    /// frame is now full, and so must be sealed.
    #[inline(always)]
    pub fn append(
        &mut self,
        encode: impl FnOnce(&mut Output<'_>) -> Result<(), CodecError>,
    ) -> Result<bool, CodecError> {
        /// A block that was attached meanwhile stays, and the target drops it.
        struct Rollback<'a>(&'a mut Vec<u8>, usize);
        impl Drop for Rollback<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.truncate(self.1);
            }
        }

        let (start, calls) = (self.frame.len(), self.run_calls);
        let rollback = Rollback(&mut self.frame, start);
        let hold = self.route.as_mut().and_then(|route| route.hold.as_deref_mut());
        encode(&mut Output {
            bytes: rollback.0,
            hold: hold.map(|hold| (hold, &mut self.full_at)),
        })?;
        mem::forget(rollback);
        let end = self.frame.len();
        self.run_calls = calls + 1;
        if end <= start {
            // Calls with empty arguments fill a frame too.
            self.full_at = self.full_at.saturating_sub(1);
        }
        Ok(end >= self.full_at)
    }
}
