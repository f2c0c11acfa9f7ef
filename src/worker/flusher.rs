//! The thread that sends batches whose senders have gone off to compute.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::Rank;
use super::outbox::Outbox;
use crate::error::Result;
use crate::sync::biased_lock::RemoteSide;
use crate::sys::stack;

/// After this many ticks with nothing to send, an outbox is left alone until its owner next sends.
const QUIET_TICKS: u32 = 20;

#[derive(Default)]
pub(crate) struct Flusher {
    /// By thread index, until the thread starts.
    outboxes: Vec<RemoteSide<Outbox>>,
    /// Relaxed: unparking orders it.
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Flusher {
    pub(super) fn watch(&mut self, outbox: RemoteSide<Outbox>) {
        self.outboxes.push(outbox);
    }

    /// Starts the thread. If it panics, it calls `fail_job`.
    pub fn start(
        &mut self,
        rank: &Arc<Rank>,
        cpus: &[usize],
        fail_job: impl FnOnce(String) + Send + 'static,
    ) -> Result<()> {
        let (outboxes, stopping) = (std::mem::take(&mut self.outboxes), self.stopping.clone());
        let main = {
            let rank = rank.clone();
            move || run(&rank, &outboxes, &stopping)
        };
        let thread = crate::platform::thread::spawn_low_latency(
            "rankwire-flush",
            cpus,
            stack::min_bytes(),
            main,
            fail_job,
        )?;
        rank.flusher.get_or_init(|| thread.thread().clone());
        self.thread = Some(thread);
        Ok(())
    }
}

impl Drop for Flusher {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic there has failed the job.
            let _ = thread.join();
        }
    }
}

fn run(rank: &Rank, outboxes: &[RemoteSide<Outbox>], stopping: &AtomicBool) {
    let mut quiet_ticks = vec![0; outboxes.len()];
    let mut next_tick = None;
    while !stopping.load(Ordering::Relaxed) {
        if outboxes.iter().all(RemoteSide::is_parked) {
            thread::park();
            continue;
        }
        let now = Instant::now();
        let due = *next_tick.get_or_insert(now + rank.settings.flush_interval);
        if now < due {
            thread::park_timeout(due - now);
            continue;
        }
        next_tick = None;
        for (index, (outbox, quiet)) in outboxes.iter().zip(&mut quiet_ticks).enumerate() {
            if outbox.is_parked() {
                *quiet = 0;
                continue;
            }
            *quiet += 1;
            let desert = *quiet >= QUIET_TICKS;
            if desert || rank.activities[index].has_unsent() {
                match outbox.try_enter(desert, Outbox::flush) {
                    Some(false) => {}
                    // The owner is sending, and will flush when it hears the knock.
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
