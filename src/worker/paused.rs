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

use std::ops::ControlFlow;

use super::core::Worker;
use crate::lane::{Attachments, HeldFrame, Outbox};
use crate::protocol::credit::MAX_DEFAULT_LANE_BYTES;
use crate::protocol::frame::{Run, StateKey};
use crate::units::Size;

/// The most that the budget for replies can be.
const MAX_REPLY_BYTES: usize = 32 << 20;

/// A function that runs those runs of a sender's frame whose keys are wanted, and breaks if the lane
/// must pause.
pub(super) type Dispatch =
    fn(&Worker, usize, &[u8], &mut dyn FnMut(StateKey) -> bool) -> ControlFlow<()>;

impl Worker {
    /// Whether the replies to `caller` must leave before more are made.
    #[inline]
    pub(crate) fn must_pause(&self, caller: usize) -> bool {
        self.flags().is_blocked() && self.is_congested(caller)
    }

    #[cold]
    fn is_congested(&self, caller: usize) -> bool {
        let budget = MAX_REPLY_BYTES.min(self.shared().settings.spill_limit / 4);
        // A call that waited with a prelude's items, such as the buffers of a GPU pool, could keep
        // another lane waiting for its own for ever.
        self.with_outbox(|outbox| outbox.is_congested(caller, budget))
            && !self.core.paused.is_draining.get()
            && self.core.attachments.prelude.borrow().is_empty()
    }

    /// Leaves for later the last `calls` of the run that is being run, whose bytes are `records`.
    #[cold]
    pub(crate) fn pause_at(&self, run: &Run<'_>, calls: u32, records: &[u8]) {
        self.metrics().run[self.sender()].add((run.count - calls).into());
        self.core.paused.set_remainder(run, calls, records);
    }

    /// Takes a frame that has just paused, or has come on a paused lane: runs what is urgent in it,
    /// and holds the remainder.
    #[cold]
    pub(super) fn hold_frame(&self, from: usize, frame: &[u8], dispatch: Dispatch) {
        let paused = &self.core.paused;
        let remainder = paused.take_remainder();
        let unseen = remainder.as_ref().map_or(0, |remainder| remainder.within(frame).end);
        let (mut has_calls, mut has_prelude) = (remainder.is_some(), false);
        let _never_breaks = dispatch(self, from, &frame[unseen..], &mut |key| {
            has_calls |= key != StateKey::URGENT;
            has_prelude |= key == StateKey::PRELUDE;
            key == StateKey::URGENT
        });
        if !has_calls {
            return self.flags().finish_work();
        }
        let attachments = Attachments::default();
        attachments.swap(&self.core.attachments);
        paused.push_frame(from, HeldFrame::new(frame, remainder, attachments));
        if has_prelude {
            paused.is_draining.set(true);
            while self.resume_frame(from, dispatch) {}
            paused.is_draining.set(false);
        }
        self.update_throttle(from);
        self.check_held_bytes(from);
    }

    /// Goes on with each lane whose replies have left. Returns true if anything ran.
    #[inline(never)]
    pub(super) fn resume_lanes(&self, dispatch: Dispatch) -> bool {
        let paused = &self.core.paused;
        let (mut ran, mut next) = (false, 0);
        while let Some(from) = paused.next_sender(next) {
            while !self.must_pause(from)
                && let Some(key) = paused.pop_task(from)
            {
                self.poll_task(key);
                ran = true;
            }
            ran |= !self.must_pause(from) && self.resume_frame(from, dispatch);
            self.update_throttle(from);
            next = from + 1;
        }
        paused.remove_empty_lanes();
        self.with_outbox(Outbox::flush_replies);
        ran
    }

    /// Runs a lane's oldest frame, until it ends or must pause again. Returns false if there is none.
    fn resume_frame(&self, from: usize, dispatch: Dispatch) -> bool {
        let Some(held) = self.core.paused.take_frame(from) else { return false };
        self.core.attachments.swap(&held.attachments);
        let _sets_remainder = dispatch(self, from, held.runs(), &mut |key| key != StateKey::URGENT);
        self.core.attachments.swap(&held.attachments);
        if self.core.paused.return_frame(from, held) {
            self.flags().finish_work();
        }
        true
    }

    fn update_throttle(&self, from: usize) {
        if let Some(is_throttled) = self.core.paused.update_throttle(from) {
            self.with_outbox(|outbox| outbox.throttle_peer(from, is_throttled));
        }
    }

    /// Closes a lane that grows past the spill limit. If its sender has throttled this thread too,
    /// neither would read again, so the job ends instead.
    fn check_held_bytes(&self, from: usize) {
        let (paused, settings) = (&self.core.paused, &self.shared().settings);
        let lane_bytes = settings.lane_bytes.unwrap_or(MAX_DEFAULT_LANE_BYTES);
        let Some(bytes) = paused.overflow(from, settings.spill_limit, lane_bytes) else { return };
        if from != self.id() && !self.with_outbox(|outbox| outbox.is_throttled(from)) {
            return paused.close(from);
        }
        let message = format!(
            "{} of calls from {} wait until it has taken its replies, and the spill limit is {}. \
             Handlers and tasks never wait for a lane: send from the body, use try_send, or raise \
             RANKWIRE_SPILL_LIMIT.",
            Size(bytes),
            self.shape().name(from),
            Size(settings.spill_limit),
        );
        self.shared().fail(self.id(), message.into());
    }
}
