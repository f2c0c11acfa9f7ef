//! The flusher: the thread that sends batches whose senders have gone off to compute.

use std::sync::Arc;

use super::rank::Rank;
use crate::error::Result;
use crate::lane::{FlusherHandle, Outbox};
use crate::platform::thread::{self, StopFlag, ThreadGroup};
use crate::platform::{clock, parking};
use crate::sync::biased_lock::RemoteSide;
use crate::sys::stack;

/// The ticks with nothing to send after which an outbox is left alone, until its owner next sends.
const QUIET_TICKS: u32 = 20;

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

fn run(rank: &Rank, outboxes: &[RemoteSide<Outbox>], stop: &StopFlag) {
    let mut quiet_ticks = vec![0; outboxes.len()];
    let mut next_tick = None;
    while !stop.is_set() {
        if outboxes.iter().all(RemoteSide::is_parked) {
            parking::park();
            continue;
        }
        let now = clock::now();
        let due = *next_tick.get_or_insert(now + rank.settings.flush_interval);
        if now < due {
            parking::park_timeout(due - now);
            continue;
        }
        next_tick = None;
        for (index, (outbox, quiet)) in outboxes.iter().zip(&mut quiet_ticks).enumerate() {
            if outbox.is_parked() {
                *quiet = 0;
                continue;
            }
            *quiet += 1;
            let parks = *quiet >= QUIET_TICKS;
            if parks || rank.flags[index].has_unsent() {
                match outbox.try_enter(parks, Outbox::flush_on_time) {
                    Some(false) => {}
                    // The owner is sending, and will flush when it sees the request.
                    None => *quiet = 0,
                    // The owner may be waiting for the very backlog that just left.
                    Some(true) => {
                        *quiet = 0;
                        rank.local.doorbell(index).ring();
                    }
                }
            }
        }
    }
}
