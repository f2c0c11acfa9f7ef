//! The source of a thread in a routed job: its queue, its network lanes, and a share of the router's
//! work.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::receiver::{Receiver, RoutedSink};
use super::router::Router;
use crate::protocol::routing::record::Record;
use crate::transport::link::{IdlePoll, Source};
use crate::transport::net::NetworkSource;
use crate::transport::shm::{QueueOwner, QueueReader};

/// The bytes, about one batch of calls, after which a poll takes no further bundle.
const BYTES_PER_POLL: usize = 8 << 10;

/// All lanes into one thread of a routed job, but for the rings.
pub(in crate::transport) struct RoutedSource {
    queue: QueueReader,
    receiver: Receiver,
    /// True if the thread has polled for the router's work since it last slept.
    has_helped: bool,
}

impl RoutedSource {
    pub fn new(router: &Arc<Router>, index: usize, network: Option<NetworkSource>) -> Self {
        let routing = router.routing();
        let queue = routing.queues.reader(QueueOwner::Thread(routing.place_of(index).slot));
        Self { queue, receiver: Receiver::new(router, network), has_helped: false }
    }

    /// Tells the router thread that it need not be woken.
    #[inline]
    fn note_help(&mut self) {
        // Relaxed, both: see the router thread. The load keeps the line shared.
        if !self.receiver.router.is_helped.load(Ordering::Relaxed) {
            self.receiver.router.is_helped.store(true, Ordering::Relaxed);
        }
        self.has_helped = true;
    }

    /// Does some of the router's work. Returns true if there was any.
    #[inline]
    fn help(&mut self) -> bool {
        let Receiver { router, scratch, .. } = &mut self.receiver;
        let has_routed = router.has_work() && router.serve(scratch, false);
        if has_routed {
            self.note_help();
        }
        has_routed
    }

    /// Does some of the router's work, and takes some bundles. Returns true if anything changed.
    #[inline]
    fn poll_routed(&mut self, sink: &impl RoutedSink) -> bool {
        let has_routed = self.help();
        let Self { queue, receiver, .. } = self;
        if receiver.holds_any() {
            receiver.retry(sink);
        }
        queue.read(|records| {
            let mut rest = records;
            while records.len() - rest.len() < BYTES_PER_POLL
                && let Some(record) = Record::next(&mut rest)
            {
                receiver.take(record, sink);
            }
            records.len() - rest.len()
        });
        let has_taken = receiver.take_change();
        if has_taken {
            sink.flush_replies();
        }
        has_routed | has_taken
    }
}

impl<S: RoutedSink> Source<S> for RoutedSource {
    fn poll(&mut self, sink: &S) -> bool {
        self.receiver.network.as_mut().is_some_and(|network| network.poll(sink))
            | self.poll_routed(sink)
    }

    fn progress(&mut self) {
        self.receiver.network.iter_mut().for_each(Source::<S>::progress);
        self.help();
    }

    fn poll_idle(&mut self, sink: &S, tries: u32) -> IdlePoll {
        self.note_help();
        let network = self.receiver.network.as_mut();
        let found = network.map_or(IdlePoll::Nothing, |network| network.poll_idle(sink, tries));
        if self.poll_routed(sink) { IdlePoll::Work } else { found }
    }

    fn prepare_to_sleep(&mut self) {
        self.receiver.network.iter_mut().for_each(Source::<S>::prepare_to_sleep);
        if std::mem::take(&mut self.has_helped) {
            self.receiver.router.is_helped.store(false, Ordering::Relaxed);
            self.receiver.router.nap().ring();
        }
    }
}
