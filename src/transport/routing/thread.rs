//! The router thread, which does the router's work when no other thread of its rank does, and flushes
//! the hops on time. It never runs the program's code.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::router::{Router, RouterScratch};
use crate::platform::thread::StopFlag;
use crate::platform::{backoff, clock};

/// How long the thread stays away while others do its work. Nothing wakes it meanwhile, which saves
/// each sender a system call. It is also the longest that a thread which turns to computing delays
/// the calls of others. It grows with the time for which the thread has been helped.
const NAPS: RangeInclusive<Duration> = Duration::from_micros(100)..=Duration::from_millis(1);

/// Runs until `stop` is set and the doorbell is rung.
pub(crate) fn run_router_thread(router: &Router, flush_interval: Duration, stop: &StopFlag) {
    let routing = router.routing();
    let doorbell = routing.queues.router_doorbell(routing.position);
    let (mut scratch, mut flush_at, mut helped_since) = (RouterScratch::default(), None, None);
    loop {
        router.nap().arm();
        // Relaxed: a hint. A helper that goes to sleep clears it, and then rings the nap.
        let is_helped = router.is_helped.swap(false, Ordering::Relaxed);
        if !is_helped {
            doorbell.arm();
        }
        if stop.is_set() {
            return;
        }
        let has_worked = router.serve(&mut scratch, true);
        if flush_at.take_if(|time| clock::now() >= *time).is_some() {
            router.flush_late_hops(&mut scratch);
        }
        if router.has_late_hops() {
            flush_at.get_or_insert_with(|| clock::now() + flush_interval);
        }
        let limit = flush_at.map_or(Duration::MAX, |time| time - clock::now());
        match (has_worked, is_helped) {
            (true, _) => {}
            (false, true) => {
                let helped = clock::since(*helped_since.get_or_insert_with(clock::now));
                router.nap().sleep(limit.min(backoff::proportional(helped, NAPS)));
            }
            (false, false) => {
                helped_since = None;
                router.nap().disarm();
                doorbell.sleep(limit);
            }
        }
        doorbell.disarm();
    }
}
