//! The flusher: the thread that sends batches whose senders have gone off to compute.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::rank::Rank;
use crate::error::Result;
use crate::lane::{FlusherHandle, Outbox};
use crate::platform::thread::{self, StopFlag, ThreadGroup};
use crate::platform::{backoff, clock, parking};
use crate::sync::biased_lock::RemoteSide;
use crate::sys::stack;

/// The ticks with nothing to send after which an outbox is left alone, until its owner next sends.
const QUIET_TICKS: u32 = 20;
/// The longest pause between two looks at such an outbox that still has a backlog. A connection that is
/// being made, or a gateway that is behind, may take that long to have room.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A rank's flusher. Dropping it stops the thread.
#[derive(Default)]
pub(crate) struct Flusher {
    /// The outboxes by thread index, until the thread starts.
    outboxes: Vec<RemoteSide<Outbox>>,
    handle: FlusherHandle,
    thread: ThreadGroup,
}

impl Flusher {
    pub(super) fn handle(&self) -> FlusherHandle {
        self.handle.clone()
    }

    /// Adds the outbox of the thread with the next index.
    pub(super) fn add(&mut self, outbox: RemoteSide<Outbox>) {
        self.outboxes.push(outbox);
    }

    /// Starts the thread. If it panics, it calls `fail_job`.
    pub fn start(
        &mut self,
        rank: &Arc<Rank>,
        cpus: &[usize],
        fail_job: impl FnOnce(String) + Send + 'static,
    ) -> Result<()> {
        let (rank, outboxes) = (rank.clone(), std::mem::take(&mut self.outboxes));
        let stop = self.thread.stop_flag();
        let main = move || run(&rank, &outboxes, &stop);
        let thread =
            thread::spawn_low_latency("rankwire-flush", cpus, stack::min_bytes(), main, fail_job)?;
        self.handle.get_or_init(|| self.thread.add(thread));
        Ok(())
    }
}

/// What the flusher knows of one outbox.
#[derive(Clone, Copy)]
struct Watch {
    quiet_ticks: u32,
    /// When it was last parked, and when its backlog is tried again.
    parked_at: Instant,
    retry_at: Instant,
}

fn run(rank: &Rank, outboxes: &[RemoteSide<Outbox>], stop: &StopFlag) {
    let (interval, start) = (rank.settings.flush_interval, clock::now());
    let mut watches =
        vec![Watch { quiet_ticks: 0, parked_at: start, retry_at: start }; outboxes.len()];
    let mut next_tick = None;
    while !stop.is_set() {
        let now = clock::now();
        let due = if outboxes.iter().all(RemoteSide::is_parked) {
            let with_backlogs =
                watches.iter().zip(&rank.flags).filter(|(_, flags)| flags.has_unsent());
            with_backlogs.map(|(watch, _)| watch.retry_at).min()
        } else {
            Some(*next_tick.get_or_insert(now + interval))
        };
        match due {
            None => parking::park(),
            Some(due) if now < due => parking::park_timeout(due - now),
            Some(_) => {
                next_tick = None;
                for (index, (outbox, watch)) in outboxes.iter().zip(&mut watches).enumerate() {
                    tick(rank, index, outbox, watch, now);
                }
            }
        }
    }
}

/// Flushes the outbox of the thread `index`, if it may hold anything, and parks it if it has been quiet.
fn tick(rank: &Rank, index: usize, outbox: &RemoteSide<Outbox>, watch: &mut Watch, now: Instant) {
    let (was_parked, has_unsent) = (outbox.is_parked(), rank.flags[index].has_unsent());
    watch.quiet_ticks = if was_parked { 0 } else { watch.quiet_ticks + 1 };
    let parks = was_parked || watch.quiet_ticks >= QUIET_TICKS;
    let enters = if was_parked { has_unsent && now >= watch.retry_at } else { parks || has_unsent };
    if !enters {
        return;
    }
    let moved = outbox.try_enter(parks, Outbox::flush_on_time);
    if !was_parked || moved != Some(false) {
        watch.parked_at = now;
    }
    let interval = rank.settings.flush_interval;
    let pauses = interval..=MAX_RETRY_PAUSE.max(interval);
    watch.retry_at = now + backoff::proportional(now - watch.parked_at, pauses);
    match moved {
        Some(false) => {}
        // The owner is sending, and will flush when it sees the request.
        None => watch.quiet_ticks = 0,
        // The owner may be waiting for the very backlog that just left.
        Some(true) => {
            watch.quiet_ticks = 0;
            rank.local.doorbell(index).ring();
        }
    }
}
