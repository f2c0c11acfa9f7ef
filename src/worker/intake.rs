//! From packets and blocks to whole frames, and from a frame to its runs.

use std::ops::ControlFlow;
use std::panic::{self, AssertUnwindSafe};

use super::activity::Running;
use super::cargo::Source;
use super::handler::Entry;
use super::loans::Landed;
use super::{Context, Stretch, Worker};
use crate::error::Result;
use crate::memory::Block;
use crate::protocol::frame::{self, Run, StateKey};
use crate::protocol::packet::{self, Flags};
use crate::transport::Sink;

/// What has come of one lane's next frame.
#[derive(Default)]
pub(super) struct Partial {
    blocks: Vec<Result<Block>>,
    bytes: Option<Vec<u8>>,
    /// Its pool buffers are on their way, and the lane waits for them.
    pub is_landing: bool,
    pub landed: Landed,
}

impl Sink for Worker {
    #[inline]
    fn admits(&self, from: usize, flags: Flags, bytes: &[u8]) -> bool {
        if !self.0.partial.borrow().is_empty() && self.is_landing(from) {
            return false;
        }
        if !self.0.paused.is_empty() && self.is_closed(from) {
            return false;
        }
        !flags.has(Flags::EPOCH) || self.admits_epoch(bytes)
    }

    #[inline]
    fn take(&self, from: usize, flags: Flags, bytes: &[u8]) {
        let unusual = Flags(Flags::MORE.0 | Flags::EPOCH.0 | Flags::THROTTLE.0);
        if flags.has(unusual) || !self.0.partial.borrow().is_empty() {
            self.take_unusual(from, flags, bytes);
        } else {
            self.take_frame(from, flags, bytes);
        }
    }

    fn take_block(&self, from: usize, flags: Flags, block: Result<Block>) {
        match block {
            _ if flags.has(Flags::MORE) => {
                self.0.partial.borrow_mut().entry(from).or_default().blocks.push(block)
            }
            Ok(frame) => self.take(from, flags, &frame),
            // Nobody can be told which calls were in it.
            Err(error) => self.0.rank.fail(self.id(), error.into()),
        }
    }
}

impl Worker {
    #[inline(never)]
    fn is_landing(&self, from: usize) -> bool {
        self.0.partial.borrow().get(&from).is_some_and(|partial| partial.is_landing)
    }

    /// Whether a packet that tells its sender's epoch may be taken now.
    ///
    /// A newer epoch means that the sender has left a collective that this worker is still inside.
    /// The lane can wait: all that the collective needs from it came before. A service thread takes
    /// no part in collectives, and adopts the epoch, so that what it relays waits likewise.
    #[inline(never)]
    fn admits_epoch(&self, packet: &[u8]) -> bool {
        let activity = &self.0.seat.activity;
        match packet::split_epoch(packet) {
            Some((_, epoch)) if epoch > activity.epoch() => {
                let is_worker = self.index() < self.workers();
                if !is_worker {
                    activity.set_epoch(epoch);
                }
                !is_worker || self.collectives_have_failed()
            }
            _ => true,
        }
    }

    /// Takes any packet but one that is a whole frame and nothing else.
    #[inline(never)]
    fn take_unusual(&self, from: usize, flags: Flags, mut bytes: &[u8]) {
        if flags.has(Flags::THROTTLE) {
            return self.with_outbox(|outbox| outbox.set_throttled(from, bytes == [1]));
        }
        if flags.has(Flags::EPOCH) {
            match packet::split_epoch(bytes) {
                // A letter may be empty, and a frame of calls never is.
                Some(([], _)) if !flags.has(Flags::COLLECTIVE) => return,
                Some((frame, _)) => bytes = frame,
                None => return self.within(Context::Handler, from, || self.reject_frame()),
            }
        }
        if flags.has(Flags::MORE) || !self.0.partial.borrow().is_empty() {
            self.take_piece(from, flags, bytes);
        } else {
            self.take_frame(from, flags, bytes);
        }
    }

    fn take_piece(&self, from: usize, flags: Flags, bytes: &[u8]) {
        let mut partial = self.0.partial.borrow_mut().remove(&from).unwrap_or_default();
        if flags.has(Flags::MORE) || partial.bytes.is_some() {
            partial
                .bytes
                .get_or_insert_with(|| self.0.mail.borrow_mut().spare.take())
                .extend_from_slice(bytes);
        }
        if flags.has(Flags::MORE) {
            self.0.partial.borrow_mut().insert(from, partial);
            return;
        }
        self.0.attached.set(partial.blocks, partial.landed);
        self.take_frame(from, flags, partial.bytes.as_deref().unwrap_or(bytes));
        self.0.attached.set(Vec::new(), Landed::default());
        partial.bytes.into_iter().for_each(|frame| self.0.mail.borrow_mut().spare.give(frame));
    }

    fn take_frame(&self, from: usize, flags: Flags, frame: &[u8]) {
        if flags.has(Flags::COLLECTIVE) {
            return self.0.mail.borrow_mut().deliver(from, frame);
        }
        let flow = if self.0.paused.is_empty() && self.0.tracer.is_none() {
            self.run_frame(from, frame, |_| true, |entry, run| (entry.run)(self, run))
        } else if self.is_paused(from) {
            ControlFlow::Break(())
        } else {
            self.run_part_of_frame(from, frame, &mut |_| true)
        };
        match flow {
            ControlFlow::Continue(()) => self.0.seat.activity.finish_work(),
            ControlFlow::Break(()) => self.hold_frame(from, frame),
        }
    }

    /// Runs those runs of a frame whose keys are `wanted`. Breaks if the lane must pause.
    #[inline(never)]
    pub(super) fn run_part_of_frame(
        &self,
        from: usize,
        frame: &[u8],
        wanted: &mut dyn FnMut(StateKey) -> bool,
    ) -> ControlFlow<()> {
        self.run_frame(from, frame, wanted, |entry, run| {
            let (id, caller, calls) = (run.handler as u32, from as u32, run.count);
            let _traced = self.trace(Stretch::Handler { id, caller, calls });
            (entry.run)(self, run)
        })
    }

    #[inline(always)]
    fn run_frame(
        &self,
        from: usize,
        mut runs: &[u8],
        mut wanted: impl FnMut(StateKey) -> bool,
        enter: impl Fn(&Entry, &Run<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let activity = &*self.0.seat.activity;
        let (ran, handlers) = (&activity.run[from], self.0.handlers);
        self.run_guarded(Context::Handler, from, || {
            while !runs.is_empty() {
                let Some(run) = frame::next_run(&mut runs) else { return self.reject_frame() };
                let Some(entry) = handlers.entry(run.handler) else {
                    return self.reject_frame();
                };
                if !wanted(run.state) {
                    continue;
                }
                activity.set_running(Some(Running::Handler { id: run.handler, caller: from }));
                if enter(entry, &run).is_break() {
                    return;
                }
                ran.add(run.count.into());
            }
        });
        activity.set_running(None);
        if !self.0.replied.take() {
            return ControlFlow::Continue(());
        }
        self.with_outbox(|outbox| outbox.ship(from));
        self.0.paused.flow()
    }

    /// Nobody can be told which calls were in the frame that is being run, so the job ends.
    #[cold]
    #[inline(never)]
    pub(super) fn reject_frame(&self) {
        let sender = self.shape().name(self.caller());
        let message = format!(
            "a frame from {sender} is damaged. Unsafe code in the program, or a fault of the memory \
             or the network, has overwritten it."
        );
        self.0.rank.fail(self.id(), message.into());
    }

    /// For decoding the frame that is being run.
    #[inline]
    pub(super) fn source(&self) -> Source<'_> {
        Source { allocator: &self.0.seat.allocator, attached: &self.0.attached }
    }

    /// Runs code whose panic has no caller to go to, and so ends the job.
    #[inline]
    pub(super) fn run_guarded(&self, context: Context, caller: usize, f: impl FnOnce()) {
        if let Err(panic) =
            panic::catch_unwind(AssertUnwindSafe(|| self.within(context, caller, f)))
        {
            self.0.rank.crash(self.id(), panic);
        }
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
