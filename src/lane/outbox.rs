//! What a thread has sent that has not left yet: a frame for each lane, or in a routed job mostly a
//! batch for each host.

use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use super::address::{Address, Site};
use super::batches::Batches;
use super::flags::ThreadFlags;
use super::frames::Frames;
use super::handler_ref::Handler;
use super::routed::{self, Routed};
use super::sender::BacklogLimit;
use super::table::Lane;
use crate::metrics::ThreadMetrics;
use crate::platform::parking;
use crate::protocol::codec::CodecError;
use crate::protocol::frame::StateKey;
use crate::sync::biased_lock::Signal;
use crate::transport::Fabric;

/// The rank's flusher thread, once it has started.
pub(crate) type FlusherHandle = Arc<OnceLock<Thread>>;

/// All outgoing lanes of one thread. It lies behind a biased lock, which the flusher also takes.
pub(crate) struct Outbox {
    pub(super) frames: Frames,
    /// `None` unless the job is routed.
    batches: Option<Box<Batches>>,
    /// The number of threads that this one can call.
    lane_count: usize,
    /// The number of threads that may wait for this one's replies.
    callers: usize,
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
        let new_batches = |router| Batches::new(router, index, flags.clone(), metrics.clone());
        let batches = fabric.router_of(index).map(new_batches);
        let shape = fabric.local.shape;
        let (lane_count, callers) = (shape.lane_count(index), shape.callers());
        Self {
            frames: Frames::new(fabric, index, flags, metrics),
            batches,
            lane_count,
            callers,
            flusher,
        }
    }

    #[inline]
    fn routed(&mut self) -> Option<Routed<'_>> {
        Some(Routed { batches: self.batches.as_deref_mut()?, frames: &mut self.frames })
    }

    /// The host of the thread `to`, if the lane to it is routed.
    #[inline]
    fn host_of(&self, to: usize) -> Option<u16> {
        self.batches.as_ref()?.host_of(to)
    }

    #[inline]
    fn routed_to(&mut self, to: usize) -> Option<(u16, Routed<'_>)> {
        self.host_of(to).zip(self.routed())
    }

    /// The key of the direct lane to `to`. Beside a routed lane, it has only messages and throttles.
    #[inline]
    fn direct_key(&self, to: usize) -> usize {
        if self.host_of(to).is_some() { self.frames.second_key(to) } else { to }
    }

    /// The number of threads that this one may send anything to. Their ids are the lowest.
    pub(super) fn target_count(&self) -> usize {
        self.lane_count.max(self.callers)
    }

    /// Whether a call with this key may go to `to`. A shared worker must run none of the program's
    /// handlers, so it gets only answers, whose key no `State` has.
    #[inline(always)]
    pub(super) fn may_call(&self, to: usize, state: StateKey) -> bool {
        to < self.lane_count || state == StateKey::URGENT && to < self.callers
    }

    /// Does what the flusher has asked for: flushes in its place, or wakes it since there is work.
    #[inline]
    pub fn on_flush_signal(&mut self, signal: Signal) {
        match signal {
            Signal::None => {}
            Signal::Requested => _ = self.flush_on_time(),
            Signal::Parked => self.flusher.get().into_iter().for_each(parking::unpark),
        }
    }

    /// As `on_flush_signal`, just before a call to `to` is appended.
    #[cold]
    #[inline(never)]
    pub(super) fn on_flush_signal_before_call(&mut self, signal: Signal, to: usize) {
        self.on_flush_signal(signal);
        // A sender too slow to fill a frame must still run its own calls now and then.
        if signal == Signal::Requested && to < self.lane_count {
            match self.routed_to(to) {
                Some((_, routed)) if !routed.frames.has(to) => routed.batches.is_cut_short = true,
                _ => self.frames.cut_short(to),
            }
        }
    }

    /// Returns the lane that a call must be appended to in a routed job, if the call's run is open there.
    #[inline(never)]
    pub(super) fn continue_routed_run<const IS_PLAIN: bool>(
        &mut self,
        to: usize,
        tag: u64,
    ) -> Option<&mut Lane> {
        let batches = self.batches.as_deref_mut()?;
        match batches.place_of(to)? {
            Ok(place) if IS_PLAIN => batches.continue_run(place, tag),
            Ok(_) => None,
            Err(slot) => self.frames.lanes.near(slot).filter(|lane| lane.tag == tag),
        }
    }

    /// Returns the lane that any call must be appended to in a routed job, with its run open. The parts
    /// of an `Address` come singly, and so in registers.
    #[inline(never)]
    pub(super) fn open_routed_call(
        &mut self,
        to: usize,
        handler: Handler,
        state: StateKey,
        site: Site,
        is_plain: bool,
    ) -> Result<&mut Lane, CodecError> {
        let address = Address { to, handler, state, site, is_plain };
        match self.host_of(to) {
            Some(host) => Ok(self.routed().expect("it has batches").open_call(host, address)),
            None if self.may_call(to, state) => Ok(self.frames.open_call(address)),
            None => Err(CodecError::new("there is no such thread")),
        }
    }

    /// Makes the lane's next call the last of a frame, and the first too if it has none open.
    pub fn cut_short(&mut self, to: usize) {
        self.give_frame(to);
        self.frames.cut_short(to);
    }

    fn give_frame(&mut self, to: usize) {
        if let Some((host, mut routed)) = self.routed_to(to) {
            routed.give_frame(host, to);
        }
    }

    /// Gives a frame that has filled its room some more. Returns false if it must be sealed.
    #[inline]
    pub fn extend(&mut self, to: usize) -> bool {
        match self.routed_to(to) {
            Some((host, mut routed)) => routed.extend(host, to),
            None => self.frames.extend(to),
        }
    }

    /// Ends the lane's open frame, and sends it or queues it.
    #[inline]
    pub fn seal(&mut self, to: usize, limit: BacklogLimit) {
        match self.routed_to(to) {
            Some((host, mut routed)) => routed.seal(host, to, limit),
            None => self.frames.seal(to, limit),
        }
    }

    /// Sends a collective's message, and leaves `message` empty. It follows the lane's calls, unless
    /// they are routed.
    #[inline]
    pub fn send_message(&mut self, to: usize, message: &mut Vec<u8>) {
        self.frames.send_message(self.direct_key(to), message);
    }

    /// As `send_message`, for a message that holds `parts`. Returns false if the lane is full.
    pub fn try_send_parts(&mut self, to: usize, parts: &[&[u8]]) -> bool {
        self.frames.try_send_parts(self.direct_key(to), parts)
    }

    /// Tells `peer` whether its lane to this thread must count as full.
    pub fn throttle_peer(&mut self, peer: usize, throttled: bool) {
        self.frames.throttle_peer(self.direct_key(peer), throttled);
    }

    /// Obeys the `throttle_peer` of the thread `to`.
    pub fn set_throttled(&mut self, to: usize, throttled: bool) {
        self.give_frame(to);
        self.frames.set_throttled(to, throttled);
    }

    /// Sends as much of the lane's backlog as it has room for.
    pub fn drain(&mut self, to: usize) {
        match self.routed_to(to) {
            Some((_, mut routed)) => routed.drain_all(),
            None => self.frames.drain(to),
        };
    }

    /// Drains every lane. Returns true if it sent anything.
    pub fn drain_all(&mut self) -> bool {
        match self.routed() {
            Some(mut routed) => routed.drain_all(),
            None => self.frames.drain_all(),
        }
    }

    /// Sends what the lane holds. Behind a full lane, the open frame stays open and goes on filling.
    #[inline]
    pub fn flush_lane(&mut self, to: usize) {
        match self.routed_to(to) {
            Some((host, mut routed)) => routed.flush_lane(host, to),
            None => _ = self.frames.flush_lane(to),
        }
    }

    /// As `flush_lane`, for replies. On a routed lane they wait for `flush_replies`.
    #[inline(always)]
    pub fn note_replies(&mut self, to: usize) {
        match self.routed_to(to) {
            Some((host, mut routed)) => routed.note_replies(host, to),
            None => _ = self.frames.flush_lane(to),
        }
    }

    pub fn flush_replies(&mut self) {
        if let Some(mut routed) = self.routed().filter(|routed| !routed.batches.replied.is_empty())
        {
            routed.flush_replies();
        }
    }

    /// Flushes every lane. Returns true if it sent anything.
    #[inline]
    pub fn flush(&mut self) -> bool {
        match self.routed() {
            Some(mut routed) => routed.flush(true),
            None => self.frames.flush(),
        }
    }

    /// As `flush`, because the flush interval has passed.
    pub fn flush_on_time(&mut self) -> bool {
        match self.routed() {
            Some(mut routed) => routed.flush_on_time(),
            None => self.frames.flush(),
        }
    }

    /// Whether a body must wait before it sends more on the lane.
    #[inline]
    pub fn is_full(&self, to: usize) -> bool {
        self.frames.is_blocked(to) || self.is_throttled(to) || self.waits_in_port(to)
    }

    /// Whether the calls to `to` may be behind records that the port could not hand over.
    #[inline]
    fn waits_in_port(&self, to: usize) -> bool {
        self.frames.is_port_blocked() && self.host_of(to).is_some()
    }

    pub fn is_throttled(&self, to: usize) -> bool {
        self.frames.is_throttled(to)
    }

    /// Whether more than `budget` bytes of replies wait for full lanes, and some of them for this one.
    pub fn is_congested(&self, to: usize, budget: usize) -> bool {
        self.frames.is_congested(to, budget)
    }

    /// Whether a collective's message waits for a full lane.
    pub fn holds_messages(&self) -> bool {
        self.frames.holds_messages()
    }

    /// Returns a mark behind everything that has been sent on the lane so far.
    pub fn mark(&self, to: usize) -> u64 {
        match self.batches.as_deref().zip(self.host_of(to)) {
            Some((batches, host)) if !self.frames.has(to) => routed::batch_mark(batches, host),
            _ => self.frames.mark(to),
        }
    }

    /// Whether everything before `mark` has left.
    pub fn has_passed(&self, to: usize, mark: u64) -> bool {
        let routed = self.batches.as_deref().zip(self.host_of(to));
        let of_batch =
            routed.and_then(|(batches, host)| routed::has_batch_passed(batches, host, mark));
        of_batch.unwrap_or_else(|| self.frames.has_passed(to, mark)) && !self.waits_in_port(to)
    }

    /// Returns the lane with the longest backlog, and its bytes, if the backlogs exceed `limit`. What
    /// waits in the port counts for the lane to `last`.
    pub fn overflow(&self, limit: usize, last: usize) -> Option<(usize, usize)> {
        self.frames.overflow(limit, last)
    }
}
