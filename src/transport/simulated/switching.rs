//! The ends of a simulated thread's lanes, which pass a switch point at each send and each poll.
//!
//! They wrap the real ends, behind virtual calls that are there anyway, so a real job has no check on
//! these paths.

use std::ops::Range;

use crate::memory::Block;
use crate::platform::{parking, simulation};
use crate::protocol::packet::Flags;
use crate::transport::link::{IdlePoll, Link, Sink, Source, ZeroCopy};

/// A link whose thread may lose its turn after each packet, and whenever the lane is full.
pub(in crate::transport) struct SwitchingLink(pub Box<dyn Link>);

/// Sends `item` with `push`, which gives it back if the lane is full. Once the simulation has failed,
/// nothing is sent, since a thread that unwinds may leave its lanes in disorder.
fn send<T>(item: T, push: impl FnOnce(T) -> Result<(), T>) -> Result<(), T> {
    let me = simulation::current().expect("a simulated link stays in its simulation");
    let pushed = if me.has_failed() { Err(item) } else { push(item) };
    pushed.inspect(|()| me.switch_after_send()).inspect_err(|_| simulation::switch_point())
}

impl Link for SwitchingLink {
    fn max_packet_bytes(&self) -> usize {
        self.0.max_packet_bytes()
    }

    fn prefetch_part(&mut self, part: Range<usize>, len: usize) {
        self.0.prefetch_part(part, len);
    }

    fn set_epoch(&mut self, epoch: u64) -> bool {
        self.0.set_epoch(epoch)
    }

    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool {
        send(bytes, |bytes| self.0.push(flags, bytes).then_some(()).ok_or(bytes)).is_ok()
    }

    fn push_parts(&mut self, flags: Flags, parts: &[&[u8]]) -> Option<bool> {
        let push = |_| match self.0.push_parts(flags, parts) {
            Some(true) => Ok(()),
            refusal => Err(refusal),
        };
        send(Some(false), push).err().unwrap_or(Some(true))
    }

    fn zero_copy(&self) -> ZeroCopy {
        self.0.zero_copy()
    }

    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block> {
        send(block, |block| self.0.push_block(flags, block))
    }
}

/// A thread's network lanes, if it has any. The thread may lose its turn at each poll.
pub(in crate::transport) struct SwitchingSource<S>(pub Option<Box<dyn Source<S>>>);

impl<S: Sink> Source<S> for SwitchingSource<S> {
    fn poll(&mut self, sink: &S) -> bool {
        let changed = self.0.as_mut().is_some_and(|source| source.poll(sink));
        simulation::switch_point();
        changed
    }

    fn progress(&mut self) {
        parking::yield_now();
        self.0.iter_mut().for_each(|source| source.progress());
    }

    fn poll_idle(&mut self, sink: &S, tries: u32) -> IdlePoll {
        parking::yield_now();
        self.0.as_mut().map_or(IdlePoll::Nothing, |source| source.poll_idle(sink, tries))
    }

    fn prepare_to_sleep(&mut self) {
        self.0.iter_mut().for_each(|source| source.prepare_to_sleep());
    }
}
