//! The ends of a simulated thread's lanes, which pass a switch point at each send and each poll.
//!
//! They wrap the real ends, behind virtual calls that are there anyway, so a real job has no check on
//! these paths.

use std::ops::Range;
use std::{panic, thread};

use crate::memory::Block;
use crate::platform::simulation::{self, SwitchPoint};
use crate::protocol::packet::Flags;
use crate::transport::link::{Link, Sink, Source, ZeroCopy};

/// A link whose thread may lose its turn after each packet.
pub(crate) struct SwitchingLink<F> {
    pub link: Box<dyn Link>,
    /// Returns true while the thread runs a handler. It then keeps its turn, since a handler may
    /// rightly send while it holds a lock that the rank's threads share.
    pub is_in_handler: F,
}

impl<F: Fn() -> bool> SwitchingLink<F> {
    fn switch(&self) {
        let switch = || simulation::current().inspect(|me| me.switch(SwitchPoint::Send));
        if (self.is_in_handler)() {
            simulation::without_switches(switch)
        } else {
            switch()
        };
    }
}

impl<F: Fn() -> bool + Send> Link for SwitchingLink<F> {
    fn max_packet_bytes(&self) -> usize {
        self.link.max_packet_bytes()
    }

    fn prefetch_part(&mut self, part: Range<usize>, len: usize) {
        self.link.prefetch_part(part, len);
    }

    fn push(&mut self, flags: Flags, bytes: &[u8]) -> bool {
        self.link.push(flags, bytes).then(|| self.switch()).is_some()
    }

    fn zero_copy(&self) -> ZeroCopy {
        self.link.zero_copy()
    }

    fn push_block(&mut self, flags: Flags, block: Block) -> Result<(), Block> {
        self.link.push_block(flags, block).map(|()| self.switch())
    }
}

/// A thread's network lanes, if it has any. The thread may lose its turn at each poll.
pub(in crate::transport) struct SwitchingSource<S>(pub Option<Box<dyn Source<S>>>);

impl<S: Sink> Source<S> for SwitchingSource<S> {
    fn poll(&mut self, sink: &S) -> bool {
        let me = simulation::current().expect("a simulated worker stays in its simulation");
        let changed = self.0.as_mut().is_some_and(|source| source.poll(sink));
        me.switch(SwitchPoint::Step);
        // This stands for the abort of a real job, which ends every thread wherever it is.
        if me.has_failed() && !thread::panicking() {
            panic::resume_unwind(Box::new("the simulation has failed"));
        }
        changed
    }

    fn progress(&self) {
        simulation::current().inspect(|me| me.switch(SwitchPoint::Idle));
    }

    fn prepare_to_sleep(&mut self) {
        self.0.iter_mut().for_each(|source| source.prepare_to_sleep());
    }
}
