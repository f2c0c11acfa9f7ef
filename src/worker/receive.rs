//! Receiving: from packets and blocks to whole frames, and from a frame to its runs' trampolines.

use std::cell::Cell;
use std::ops::ControlFlow;

use super::core::{Context, Worker};
use super::registry::call_trampoline;
use crate::error::Result;
use crate::exec::IdleBackoff;
use crate::lane::{HandlerEntry, Outbox, PreludeItems};
use crate::memory::{Block, closed_region_error};
use crate::metrics::{Running, SpanKind};
use crate::protocol::frame::{self, Run, StateKey};
use crate::protocol::packet::{self, Flags};
use crate::protocol::topic::Topic;
use crate::transport::{IdlePoll, Inbox, RoutedSink, Sink, Source};
use crate::units::Size;

/// A count of damaged frames. A worker that has one among its run's extensions goes on after such a
/// frame, as the fuzzer's must.
#[derive(Default)]
pub(crate) struct DamagedFrames(pub Cell<u32>);

impl Sink for Worker {
    #[inline]
    fn admits(&self, from: usize, flags: Flags, bytes: &[u8]) -> bool {
        let core = &*self.core;
        let is_stopped = !core.reassembly.is_empty() && core.reassembly.awaits_prelude(from)
            || !core.paused.is_empty() && core.paused.is_closed(from);
        if is_stopped && !self.is_beside_routed_lane(from, flags) {
            return false;
        }
        !flags.has(Flags::EPOCH) || self.admits_epoch_of(bytes)
    }

    #[inline]
    fn take(&self, from: usize, flags: Flags, bytes: &[u8]) {
        let unusual = Flags(Flags::MORE.0 | Flags::EPOCH.0 | Flags::THROTTLE.0);
        if flags.has(unusual) || !self.core.reassembly.is_empty() {
            self.take_unusual(from, flags, bytes);
        } else {
            self.take_frame(from, flags, bytes);
        }
    }

    fn take_block(&self, from: usize, flags: Flags, block: Result<Block>) {
        match block {
            _ if flags.has(Flags::MORE) => self.core.reassembly.add_block(from, block),
            Ok(frame) => self.take(from, flags, &frame),
            // Nobody can be told which calls were in it.
            Err(error) => self.shared().fail(self.id(), error.into()),
        }
    }

    fn take_answer(&self, owner: usize, token: u32, result: Option<&[u8]>) {
        let replies = self.replies();
        match result {
            Some(bytes) if replies.answer(token, bytes, None) => {}
            None if replies.expects(token) => {
                let region = format_args!("the Region that thread {owner} exposed");
                replies.fail(token, closed_region_error(region));
            }
            _ => return self.within(Context::Handler, owner, || self.reject_frame()),
        }
        self.flags().finish_work();
    }
}

impl RoutedSink for Worker {
    /// A newer epoch means that the sender has left a collective that this worker is still inside.
    /// The lane can wait: all that the collective needs from it came before. A service thread takes
    /// no part in collectives, and adopts the epoch, so that what it relays waits likewise.
    #[inline]
    fn admits_epoch(&self, epoch: u64) -> bool {
        if epoch <= self.flags().epoch() {
            return true;
        }
        let is_worker = self.index() < self.workers();
        if !is_worker {
            self.flags().raise_epoch(epoch);
        }
        !is_worker || self.core.mailbox.borrow().failure().is_some()
    }

    #[inline]
    fn finish_calls(&self, calls: u64) {
        self.flags().finish_calls(calls);
    }

    fn throttle(&self, from: usize, is_throttled: bool) {
        self.with_outbox(|outbox| outbox.throttle_peer(from, is_throttled));
    }

    fn flush_replies(&self) {
        self.with_outbox(Outbox::flush_replies);
    }

    #[cold]
    fn may_set_aside(&self, from: usize, bytes: usize) -> bool {
        let limit = self.shared().settings.spill_limit;
        if bytes > limit && self.shared().local.failure().is_none() {
            let message = format!(
                "{} of calls from {} wait behind one whose GPU buffers have no room, and the spill limit \
                 is {}. Handlers and tasks never wait for a lane: send from the body, use try_send, or \
                 raise RANKWIRE_SPILL_LIMIT.",
                Size(bytes),
                self.shape().name(from),
                Size(limit),
            );
            self.shared().fail(self.id(), message.into());
        }
        bytes <= limit && !self.core.paused.is_closed(from)
    }
}

/// The key under which a packet is put together with the others of its frame. A collective's message
/// has its own, since it may pass routed calls.
fn reassembly_key(from: usize, flags: Flags) -> usize {
    if flags.has(Flags::COLLECTIVE) { !from } else { from }
}

impl Worker {
    /// Takes some of the packets that have come, from every source. Returns true if anything changed.
    #[inline]
    pub(super) fn poll_inbox(&self) -> bool {
        let Inbox { rings, networks } = &mut *self.core.slot.inbox.borrow_mut();
        rings.poll(self) | networks.as_mut().is_some_and(|networks| networks.poll(self))
    }

    /// Polls the networks in their pollers' place.
    #[inline]
    pub(super) fn progress_networks(&self) {
        if let Some(networks) = &mut self.core.slot.inbox.borrow_mut().networks {
            networks.progress();
        }
    }

    /// Polls the networks between two rounds that have found nothing. Returns true if that has found
    /// work.
    #[inline]
    pub(super) fn poll_networks_idly(&self, idle: &mut IdleBackoff) -> bool {
        let Inbox { rings, networks } = &mut *self.core.slot.inbox.borrow_mut();
        let Some(networks) = networks else { return false };
        let policy = &self.core.slot.idle_policy;
        // Several looks in a row find a message sooner, but would delay one from this host.
        let tries = if rings.polls_any() { 1 } else { idle.add_polls(policy) };
        let found = networks.poll_idle(self, tries);
        if found == IdlePoll::Useful {
            idle.stay_awake(policy);
        }
        found == IdlePoll::Work
    }

    /// Makes every new packet ring the doorbell, until `poll_inbox` reports a change.
    pub(super) fn prepare_inbox_to_sleep(&self) {
        let Inbox { rings, networks } = &mut *self.core.slot.inbox.borrow_mut();
        Source::<Self>::prepare_to_sleep(rings);
        networks.iter_mut().for_each(|networks| networks.prepare_to_sleep());
    }

    /// Whether a packet that carries its sender's epoch may be taken now.
    #[inline(never)]
    fn admits_epoch_of(&self, packet: &[u8]) -> bool {
        packet::split_epoch(packet).is_none_or(|(_, epoch)| self.admits_epoch(epoch))
    }

    /// Whether a packet has come on the direct lane beside a routed one, which no call stops.
    #[cold]
    fn is_beside_routed_lane(&self, from: usize, flags: Flags) -> bool {
        flags != Flags::default() && self.shared().local.routes(from)
    }

    /// Takes any packet but one that is a whole frame and nothing else.
    #[inline(never)]
    fn take_unusual(&self, from: usize, flags: Flags, mut bytes: &[u8]) {
        if flags.has(Flags::THROTTLE) {
            return self.with_outbox(|outbox| outbox.set_throttled(from, bytes == [1]));
        }
        if flags.has(Flags::EPOCH) {
            match packet::split_epoch(bytes) {
                Some(([], _)) => return,
                Some((frame, _)) => bytes = frame,
                None => return self.within(Context::Handler, from, || self.reject_frame()),
            }
        }
        if flags.has(Flags::MORE) {
            self.core.reassembly.add_piece(
                reassembly_key(from, flags),
                bytes,
                &mut self.core.pool.borrow_mut(),
            );
        } else if self.core.reassembly.is_empty() {
            self.take_frame(from, flags, bytes);
        } else {
            self.take_last_piece(from, flags, bytes);
        }
    }

    fn take_last_piece(&self, from: usize, flags: Flags, bytes: &[u8]) {
        let frame = self.core.reassembly.finish(reassembly_key(from, flags), bytes);
        self.core.attachments.set(frame.blocks, frame.prelude);
        self.take_frame(from, flags, frame.bytes.as_deref().unwrap_or(bytes));
        self.core.attachments.set(Vec::new(), PreludeItems::new());
        frame.bytes.into_iter().for_each(|bytes| self.core.pool.borrow_mut().give(bytes));
    }

    fn take_frame(&self, from: usize, flags: Flags, frame: &[u8]) {
        let core = &*self.core;
        if flags.has(Flags::COLLECTIVE) {
            if Topic::Piece.carries(frame) && core.piece_receiver.offer(from, frame) {
                return;
            }
            let mut message = core.pool.borrow_mut().take();
            message.extend_from_slice(frame);
            return core.mailbox.borrow_mut().deliver(from, message);
        }
        let flow = if core.paused.is_empty() && core.tracer.is_none() {
            self.dispatch(from, frame, |_| true, |entry, run| call_trampoline(entry, self, run))
        } else if core.paused.holds_frames(from) {
            ControlFlow::Break(())
        } else {
            self.dispatch_some(from, frame, &mut |_| true)
        };
        match flow {
            ControlFlow::Continue(()) => self.flags().finish_work(),
            ControlFlow::Break(()) => self.hold_frame(from, frame, Self::dispatch_some),
        }
    }

    /// As `dispatch`, with a span for each run.
    #[inline(never)]
    pub(super) fn dispatch_some(
        &self,
        from: usize,
        frame: &[u8],
        wanted: &mut dyn FnMut(StateKey) -> bool,
    ) -> ControlFlow<()> {
        self.dispatch(from, frame, wanted, |entry, run| {
            let (id, calls) = (run.handler as u32, run.count);
            let caller = self.shape().caller_of(from) as u32;
            let _span = self.trace(SpanKind::Handler { id, caller, calls });
            call_trampoline(entry, self, run)
        })
    }

    /// Passes the runs whose keys are `wanted` to `enter`, and then sends their replies. Breaks if
    /// the lane must pause.
    #[inline(always)]
    fn dispatch(
        &self,
        from: usize,
        mut runs: &[u8],
        mut wanted: impl FnMut(StateKey) -> bool,
        enter: impl Fn(&HandlerEntry, &Run<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let metrics = self.metrics();
        let (ran, handlers) = (&metrics.run[from], self.core.handlers);
        self.run_guarded(Context::Handler, from, || {
            while !runs.is_empty() {
                let Some(run) = frame::next_run(&mut runs) else { return self.reject_frame() };
                let Some(entry) = handlers.entry(run.handler) else {
                    return self.reject_frame();
                };
                if !wanted(run.state) {
                    continue;
                }
                metrics
                    .status
                    .set_running(Some(Running::Handler { id: run.handler, caller: from }));
                if enter(entry, &run).is_break() {
                    return;
                }
                ran.add(run.count.into());
            }
        });
        metrics.status.set_running(None);
        if !self.core.has_replied.take() {
            return ControlFlow::Continue(());
        }
        self.with_outbox(|outbox| outbox.note_replies(from));
        if self.core.paused.has_remainder() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    /// Says that the frame that is being run makes replies. They leave as soon as it ends.
    #[inline(always)]
    pub(crate) fn note_replies(&self) {
        self.core.has_replied.set(true);
    }

    /// Ends the job because the frame that is being run is damaged, so that nobody can be told
    /// which calls were in it.
    #[cold]
    #[inline(never)]
    pub(crate) fn reject_frame(&self) {
        if let Some(DamagedFrames(count)) = self.run_extensions().get() {
            return count.update(|count| count + 1);
        }
        let sender = self.shape().name(self.sender());
        let message = format!(
            "a frame from {sender} is damaged. Unsafe code in the program, or a fault of the memory \
             or the network, has overwritten it."
        );
        self.shared().fail(self.id(), message.into());
    }

    /// Stops reading the lane from `from` until `finish_prelude`. The handler of a prelude calls it,
    /// as the last of its frame, when the next call needs items that have yet to be fetched.
    #[allow(dead_code, reason = "only some features send preludes")]
    pub(crate) fn begin_prelude(&self, from: usize) {
        self.core.reassembly.begin_prelude(from);
        // The end of a throttle could not be read now, and the body may hold what the items wait for.
        if !self.shared().local.routes(from) {
            self.with_outbox(|outbox| outbox.set_throttled(from, false));
        }
    }

    /// Reads the lane from `from` again, and gives `items` to its next call.
    #[allow(dead_code, reason = "only some features send preludes")]
    pub(crate) fn finish_prelude(&self, from: usize, items: PreludeItems) {
        self.core.reassembly.finish_prelude(from, items);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::frame::MAX_HANDLERS;

    #[test]
    fn a_damaged_frame_ends_the_job_and_names_its_sender() {
        let mut unknown_handler = Vec::new();
        frame::open_run(&mut unknown_handler, MAX_HANDLERS - 1, StateKey::NONE);
        for frame in [&unknown_handler[..], &unknown_handler[..9]] {
            let outcome = crate::run(crate::Config::new().standalone(), |w| {
                w.take_frame(0, Flags::default(), frame);
                Ok(())
            });
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains("a frame from worker 0 (rank 0) is damaged"), "{message}");
        }
    }
}
