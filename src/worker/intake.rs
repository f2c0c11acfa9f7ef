//! From packets and blocks to whole frames, and from a frame to its runs.

use std::panic::{self, AssertUnwindSafe};

use super::cargo::Source;
use super::handler::Entry;
use super::loans::Landed;
use super::{Context, Stretch, Worker};
use crate::error::Result;
use crate::memory::Block;
use crate::protocol::frame::{self, Run};
use crate::protocol::packet::Flags;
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
    fn admits(&self, from: usize, flags: Flags) -> bool {
        if !self.0.partial.borrow().is_empty() && self.is_landing(from) {
            return false;
        }
        let activity = &self.0.seat.activity;
        if flags.has(Flags::ODD_PHASE) != activity.odd_phase() {
            // The sender has left a barrier. A worker is still inside it, and must leave first. A
            // service thread takes no part in barriers, and learns of them this way.
            if self.index() < self.workers() {
                return false;
            }
            activity.set_odd_phase(flags.has(Flags::ODD_PHASE));
        }
        true
    }

    #[inline]
    fn take(&self, from: usize, flags: Flags, bytes: &[u8]) {
        if flags.has(Flags::MORE) || !self.0.partial.borrow().is_empty() {
            self.take_piece(from, flags, bytes);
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

    #[inline(never)]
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

    fn take_frame(&self, from: usize, flags: Flags, mut runs: &[u8]) {
        if flags.has(Flags::COLLECTIVE) {
            return self.0.mail.borrow_mut().deliver(from, runs);
        }
        let activity = &*self.0.seat.activity;
        let (ran, handlers, is_traced) =
            (&activity.run[from], self.0.handlers, self.0.tracer.is_some());
        self.run_guarded(Context::Handler, from, || {
            while !runs.is_empty() {
                let Some(run) = frame::next_run(&mut runs) else { return self.reject_frame() };
                let Some(entry) = handlers.entry(run.handler) else {
                    return self.reject_frame();
                };
                activity.set_running(Some((run.handler, from)));
                if is_traced {
                    self.run_traced(entry, &run, from);
                } else {
                    (entry.run)(self, &run);
                }
                ran.add(run.count.into());
            }
        });
        if self.0.replied.take() {
            self.with_outbox(|outbox| outbox.ship(from));
        }
        activity.set_running(None);
        activity.finish_work();
    }

    #[cold]
    #[inline(never)]
    fn run_traced(&self, entry: &Entry, run: &Run<'_>, from: usize) {
        let (id, caller, calls) = (run.handler as u32, from as u32, run.count);
        let _traced = self.trace(Stretch::Handler { id, caller, calls });
        (entry.run)(self, run);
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
    use crate::protocol::frame::{MOST_HANDLERS, StateKey};

    #[test]
    fn a_damaged_frame_ends_the_job_and_names_its_sender() {
        let mut unknown_handler = Vec::new();
        frame::open_run(&mut unknown_handler, MOST_HANDLERS - 1, StateKey::NONE);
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
