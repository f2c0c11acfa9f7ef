//! What a thread has sent that has not left yet: an open frame for each lane, and behind a full
//! lane the frames that wait for it.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::handler::Handler;
use super::seat::Activity;
use crate::protocol::codec::CodecError;
use crate::protocol::frame::{self, StateKey};
use crate::protocol::packet::Flags;
use crate::transport::{Fabric, Link};

/// A frame is full near this size, at which it still stays in the sender's first-level cache.
const BATCH_BYTES: usize = 16 << 10;
const SPARE_BYTES: usize = 4 << 20;

/// Where a call goes, and what runs it.
#[derive(Clone, Copy)]
pub(super) struct Address {
    pub to: usize,
    pub handler: Handler,
    pub state: StateKey,
}

pub(super) struct Outbox {
    /// By the target's id.
    lanes: Box<[Lane]>,
    /// The lanes that may hold something.
    listed: Vec<usize>,
    spare: Spare,
    /// Bytes in all backlogs, and the largest frame among them.
    spilled: usize,
    largest_spilled: usize,
    /// Frames in all backlogs, and the messages of collectives among them.
    waiting: usize,
    letters: usize,
    fabric: Arc<Fabric>,
    index: usize,
    activity: Arc<Activity>,
}

/// What a small call touches: one cache line.
struct Lane {
    /// Those of the open run. The handler is `NONE` if the frame is empty.
    handler: Handler,
    state: StateKey,
    frame: Vec<u8>,
    run_start: usize,
    full_at: usize,
    /// Made on first use.
    route: Option<Box<Route>>,
}

struct Route {
    link: Box<dyn Link>,
    largest_packet: usize,
    backlog: VecDeque<(Vec<u8>, Flags)>,
    /// How much of the first frame of the backlog has left.
    offset: usize,
    /// Frames that have left whole.
    departed: u64,
    listed: bool,
}

impl Outbox {
    pub fn new(fabric: Arc<Fabric>, index: usize, activity: Arc<Activity>) -> Self {
        let lane = |_| Lane {
            handler: Handler::NONE,
            state: StateKey::NONE,
            frame: Vec::new(),
            run_start: 0,
            full_at: 0,
            route: None,
        };
        Self {
            lanes: (0..fabric.station.shape.threads()).map(lane).collect(),
            listed: Vec::new(),
            spare: Spare::default(),
            spilled: 0,
            largest_spilled: 0,
            waiting: 0,
            letters: 0,
            fabric,
            index,
            activity,
        }
    }

    /// Adds a call to its lane's frame, or nothing if `encode` fails or panics. Returns whether
    /// the frame is now full, and so must be sealed.
    #[inline(always)]
    pub fn append(
        &mut self,
        address: Address,
        encode: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
    ) -> Result<bool, CodecError> {
        struct Rollback<'a>(&'a mut Vec<u8>, usize);
        impl Drop for Rollback<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.truncate(self.1);
            }
        }

        let mut lane = &mut self.lanes[address.to];
        if lane.handler != address.handler || lane.state != address.state {
            lane = self.open_run(address.to, address.handler, address.state);
        }
        let start = lane.frame.len();
        let rollback = Rollback(&mut lane.frame, start);
        encode(rollback.0)?;
        mem::forget(rollback);
        if lane.frame.len() == start {
            lane.frame.push(0);
        }
        Ok(lane.frame.len() >= lane.full_at)
    }

    #[inline(never)]
    fn open_run(&mut self, to: usize, handler: Handler, state: StateKey) -> &mut Lane {
        let id = handler.id();
        let lane = &mut self.lanes[to];
        if lane.frame.is_empty() {
            self.list(to);
            self.activity.start_work();
            self.lanes[to].frame = self.spare.take();
        } else {
            frame::close(&mut lane.frame, lane.run_start);
        }
        let lane = &mut self.lanes[to];
        lane.run_start = frame::open_run(&mut lane.frame, id, state);
        (lane.handler, lane.state) = (handler, state);
        lane
    }

    #[inline]
    fn list(&mut self, to: usize) {
        if !mem::replace(&mut self.route(to).listed, true) {
            self.listed.push(to);
            self.activity.set_unsent(true);
        }
    }

    #[inline]
    fn route(&mut self, to: usize) -> &mut Route {
        let Lane { route, full_at, .. } = &mut self.lanes[to];
        route.get_or_insert_with(|| {
            let link = self.fabric.link(self.index, to);
            let largest_packet = link.largest_packet();
            *full_at = batch_bytes(largest_packet);
            Box::new(Route {
                link,
                largest_packet,
                backlog: VecDeque::new(),
                offset: 0,
                departed: 0,
                listed: false,
            })
        })
    }

    /// Makes the lane's frame count as full after the next call.
    pub fn cut_short(&mut self, to: usize) {
        self.lanes[to].full_at = 0;
    }

    /// Ends the lane's open frame, and sends it or queues it.
    pub fn seal(&mut self, to: usize) {
        let lane = &mut self.lanes[to];
        if !lane.frame.is_empty() {
            frame::close(&mut lane.frame, lane.run_start);
            lane.handler = Handler::NONE;
            lane.full_at = lane.route.as_ref().map_or(0, |route| batch_bytes(route.largest_packet));
            let frame = mem::take(&mut lane.frame);
            self.dispatch(to, frame, Flags::default());
        }
    }

    /// Sends a collective's message, behind the lane's calls.
    pub fn post(&mut self, to: usize, letter: &[u8]) {
        self.seal(to);
        let mut frame = self.spare.take();
        frame.extend_from_slice(letter);
        self.dispatch(to, frame, Flags::COLLECTIVE);
    }

    #[inline]
    fn dispatch(&mut self, to: usize, frame: Vec<u8>, flags: Flags) {
        let flags = flags.with(Flags::ODD_PHASE, self.activity.odd_phase());
        let route = self.route(to);
        if route.backlog.is_empty()
            && frame.len() <= route.largest_packet
            && route.link.push(flags, &frame)
        {
            route.departed += 1;
            return self.spare.give(frame);
        }
        let len = frame.len();
        route.backlog.push_back((frame, flags));
        self.spilled += len;
        self.waiting += 1;
        self.largest_spilled = self.largest_spilled.max(len);
        self.letters += usize::from(flags.has(Flags::COLLECTIVE));
        self.activity.set_blocked(true);
        self.list(to);
        self.drain(to);
    }

    /// Sends as much of the lane's backlog as it has room for. Returns whether any left.
    pub fn drain(&mut self, to: usize) -> bool {
        let Some(route) = &mut self.lanes[to].route else { return false };
        let mut moved = false;
        while let Some(&(ref frame, flags)) = route.backlog.front() {
            let end = frame.len().min(route.offset + route.largest_packet);
            if !route
                .link
                .push(flags.with(Flags::MORE, end < frame.len()), &frame[route.offset..end])
            {
                break;
            }
            (moved, route.offset) = (true, end);
            if let Some((frame, _)) = route.backlog.pop_front_if(|(frame, _)| end == frame.len()) {
                (route.offset, route.departed) = (0, route.departed + 1);
                self.spilled -= frame.len();
                self.waiting -= 1;
                self.letters -= usize::from(flags.has(Flags::COLLECTIVE));
                self.spare.give(frame);
                if self.waiting == 0 {
                    self.largest_spilled = 0;
                    self.activity.set_blocked(false);
                }
            }
        }
        moved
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
            self.seal(to);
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
            } else {
                self.route(to).listed = false;
            }
        }
        self.listed.truncate(kept);
        self.activity.set_unsent(kept > 0);
        moved
    }

    #[inline]
    pub fn is_blocked(&self, to: usize) -> bool {
        self.lanes[to].route.as_ref().is_some_and(|route| !route.backlog.is_empty())
    }

    pub fn holds_letters(&self) -> bool {
        self.letters > 0
    }

    /// A mark behind everything that has been sent on the lane so far.
    pub fn mark(&self, to: usize) -> u64 {
        let Lane { frame, route, .. } = &self.lanes[to];
        route.as_ref().map_or(0, |route| {
            route.departed + route.backlog.len() as u64 + u64::from(!frame.is_empty())
        })
    }

    pub fn has_passed(&self, to: usize, mark: u64) -> bool {
        self.lanes[to].route.as_ref().is_none_or(|route| route.departed >= mark)
    }

    /// If the backlogs exceed `limit`, the lane with the longest one and its bytes. The largest
    /// frame does not count, so that a single call or reply may have any size.
    pub fn overflow(&self, limit: usize) -> Option<(usize, usize)> {
        if self.spilled.saturating_sub(self.largest_spilled) <= limit {
            return None;
        }
        let bytes = |route: &Route| route.backlog.iter().map(|(frame, _)| frame.len()).sum();
        let lanes =
            self.listed.iter().map(|&to| (to, self.lanes[to].route.as_deref().map_or(0, bytes)));
        lanes.max_by_key(|&(_, bytes)| bytes)
    }
}

/// A little under a packet, so that the call that fills a frame mostly fits in the same one.
fn batch_bytes(largest_packet: usize) -> usize {
    largest_packet.min(BATCH_BYTES) / 16 * 15
}

/// Emptied buffers. The last one given is the first taken, while it is still in the cache.
#[derive(Default)]
pub(super) struct Spare {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spare {
    #[inline]
    pub fn take(&mut self) -> Vec<u8> {
        let Some(buffer) = self.buffers.pop() else { return Vec::with_capacity(256) };
        self.bytes -= buffer.capacity();
        buffer
    }

    #[inline]
    pub fn give(&mut self, mut buffer: Vec<u8>) {
        if self.bytes + buffer.capacity() <= SPARE_BYTES {
            self.bytes += buffer.capacity();
            buffer.clear();
            self.buffers.push(buffer);
        }
    }
}
