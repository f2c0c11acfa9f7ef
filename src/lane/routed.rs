//! The outbox of a routed job: the choice between a host's batch and a lane's own frame.

use super::address::Address;
use super::batches::{Batches, Fullness, LargeCall};
use super::frames::Frames;
use super::sender::BacklogLimit;
use super::table::{Lane, NO_RUN};
use crate::sys::sync::lock;
use crate::transport::Port;

/// The most lanes that get frames of their own between two flushes.
const MAX_NEW_FRAMES: usize = 128;
/// The bit of a mark that makes it a count of a batch's seals, and not of a lane's frames.
const OF_BATCH: u64 = 1 << 63;

/// Both parts of a routed thread's outbox.
pub(super) struct Routed<'a> {
    pub frames: &'a mut Frames,
    pub batches: &'a mut Batches,
}

impl<'a> Routed<'a> {
    /// Returns the lane that a call to a thread of `host` must be appended to, with its run open.
    pub fn open_call(mut self, host: u16, address: Address) -> &'a mut Lane {
        let (to, is_cut_short) = (address.to, self.batches.is_cut_short);
        let lane = if self.may_batch(address) {
            address.handler.note_site(address.site);
            let handlers = self.frames.handlers;
            self.batches.open_call(to, address.tag(), |lane| {
                lane.open_run(handlers.id_of(address.handler), address.handler, address.state)
            })
        } else {
            if self.batches.new_frames >= MAX_NEW_FRAMES {
                self.flush(false);
            }
            self.give_frame(host, to);
            self.frames.open_call(address)
        };
        if is_cut_short {
            lane.full_at = 0;
        }
        lane
    }

    /// Whether a call may join a batch. Behind a blocked port it may not: there it would pass a later
    /// refusal, and a reply would escape the budget for replies.
    fn may_batch(&self, Address { to, is_plain, .. }: Address) -> bool {
        is_plain
            && !self.frames.has(to)
            && !self.frames.is_port_blocked()
            && !self.batches.is_refused(to)
    }

    /// Makes the calls to `to` go in frames of their own, behind those that are in the batch.
    pub fn give_frame(&mut self, host: u16, to: usize) {
        if !self.frames.has(to) {
            self.seal_batch(host, false);
            if !self.frames.has(to) {
                self.insert(host, to, Lane::empty());
            }
            self.publish();
        }
    }

    fn insert(&mut self, host: u16, to: usize, lane: Lane) {
        self.frames.insert_routed(to, lane, &self.batches.port);
        self.batches.count_own_frame(host, 1);
        self.batches.with_frames.push(to);
        self.batches.new_frames += 1;
    }

    /// Returns true if the batch held anything.
    fn seal_batch(&mut self, host: u16, is_urgent: bool) -> bool {
        let is_open = self.batches.get(host).is_some_and(|batch| batch.lane.tag != NO_RUN);
        if let Some(LargeCall { to, lane }) = self.batches.seal(host, is_urgent) {
            self.insert(host, to, lane);
        }
        is_open
    }

    /// As [`Frames::extend`]. A batch that can have no more room is sealed here.
    #[inline(never)]
    pub fn extend(&mut self, host: u16, to: usize) -> bool {
        let has_room = !std::mem::take(&mut self.batches.is_cut_short);
        if self.frames.has(to) {
            return has_room && self.frames.extend(to);
        }
        match self.batches.extend(host) {
            Fullness::HasRoom => return has_room,
            fullness => self.seal_batch(host, fullness == Fullness::Full),
        };
        self.publish();
        has_room && self.frames.has(to) && self.frames.extend(to)
    }

    #[inline(never)]
    pub fn seal(&mut self, host: u16, to: usize, limit: BacklogLimit) {
        if self.frames.has(to) {
            self.frames.seal(to, limit);
            self.with_port(|port| port.flush_host(host));
        }
        self.publish();
    }

    /// Sends the batch for `host`, and the frame of the lane to `to` there.
    #[inline(never)]
    pub fn flush_lane(&mut self, host: u16, to: usize) {
        self.seal_batch(host, true);
        self.frames.flush_lane(to);
        self.with_port(|port| port.flush_host(host));
        self.publish();
    }

    /// Notes that there are replies to `to`. They leave with `flush_replies`, so that those to the
    /// senders of one bundle share a message.
    #[inline(never)]
    pub fn note_replies(&mut self, host: u16, to: usize) {
        if self.frames.flush_lane(to) {
            self.publish();
        }
        if self.batches.replied.last() != Some(&host) {
            self.batches.replied.push(host);
        }
    }

    pub fn flush_replies(&mut self) {
        while let Some(host) = self.batches.replied.pop() {
            self.seal_batch(host, true);
            self.with_port(|port| port.flush_host(host));
        }
        self.publish();
    }

    /// Sends what waits for room, in the port and behind full lanes. Returns true if it sent anything.
    #[inline(never)]
    pub fn drain_all(&mut self) -> bool {
        let (in_port, in_frames) = (self.with_port(Port::drain), self.frames.drain_all());
        if in_frames {
            self.with_port(Port::flush);
        }
        self.publish();
        in_port | in_frames
    }

    /// Sends every batch and frame, and takes the idle lanes' frames away. Unless it `is_urgent`, the
    /// gateways may keep it all for one flush interval. Returns true if it sent anything.
    #[inline(never)]
    pub fn flush(&mut self, is_urgent: bool) -> bool {
        let mut moved = self.with_port(Port::drain);
        while let Some(host) = self.batches.pop_listed() {
            moved |= self.seal_batch(host, is_urgent);
        }
        moved |= self.frames.flush();
        if is_urgent {
            self.with_port(Port::flush);
        }
        self.publish();
        let mut with_frames = std::mem::take(&mut self.batches.with_frames);
        for to in with_frames.extract_if(.., |to| self.frames.remove_if_idle(*to)) {
            let host = self.batches.host_of(to).expect("the lane is routed");
            self.batches.count_own_frame(host, -1);
        }
        (self.batches.with_frames, self.batches.new_frames) = (with_frames, 0);
        self.batches.replied.clear();
        moved
    }

    /// The timed flush. It leaves the gateways time to combine.
    pub fn flush_on_time(&mut self) -> bool {
        self.with_port(Port::forget_unflushed);
        self.flush(false)
    }

    /// Brings the thread's flags up to date with its port.
    pub fn publish(&mut self) {
        let (bytes, has_unflushed) =
            self.with_port(|port| (port.backlog_bytes(), port.has_unflushed()));
        self.frames.note_port(bytes, has_unflushed);
        self.batches.may_port_hold = bytes > 0 || has_unflushed;
    }

    /// Runs `f` on the port, unless that is known to hold nothing. Lanes with frames use it unseen.
    #[inline]
    fn with_port<R: Default>(&self, f: impl FnOnce(&mut Port) -> R) -> R {
        let may_hold = self.batches.may_port_hold || !self.batches.with_frames.is_empty();
        if may_hold { f(&mut lock(&self.batches.port)) } else { R::default() }
    }
}

/// Returns a mark behind every call to `host` that is in a batch.
pub(super) fn batch_mark(batches: &Batches, host: u16) -> u64 {
    OF_BATCH
        | batches.get(host).map_or(0, |batch| batch.seals + u64::from(batch.lane.tag != NO_RUN))
}

/// Whether a mark of a batch has been passed. Returns `None` for the mark of a lane's frames.
pub(super) fn has_batch_passed(batches: &Batches, host: u16, mark: u64) -> Option<bool> {
    let seals = batches.get(host).map_or(0, |batch| batch.seals);
    (mark & OF_BATCH != 0).then_some(seals >= mark & !OF_BATCH)
}
