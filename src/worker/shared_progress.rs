//! Who serves the shared worker: a client that waits, or else the rank's background thread for clients.
//!
//! That thread normally sleeps on the worker's doorbell. Each reply would then cost its sender a system
//! call, and wake a thread that is not needed. So a client that polls sets `is_polled`, and the thread
//! then sleeps for a tick with the doorbell unarmed. A client that stops polling before its wait is over
//! clears the flag, and wakes the thread.
//!
//! A client's polls can make a ring stop ringing the doorbell, but only after a packet on it has rung
//! once. So the thread always looks again, and makes the ring idle before it sleeps on the doorbell.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::core::Worker;
use super::rank::Rank;
use super::shared::SharedWorker;
use crate::error::Result;
use crate::exec::{IdleBackoff, IdlePolicy};
use crate::metrics::{Awaited, Waiting};
use crate::platform::{clock, parking, thread};
use crate::sync::doorbell::{self, Doorbell, Found, Waiter};
use crate::sys::stack;
use crate::sys::sync::lock;

/// The time between the background thread's looks while clients poll.
const TICK: Duration = Duration::from_micros(500);
/// How often in each stall time that thread wakes to publish what clients wait for.
const LOOKS_PER_STALL_TIME: u32 = 8;

impl SharedWorker {
    /// Readies the rank for clients. `w` is in its body.
    pub fn start(self: &Arc<Self>, w: &Worker) -> Result<()> {
        let (mut guard, rank) = (self.lock()?, &w.core.rank);
        if guard.state.thread.is_none() {
            let (shared, own, failed) = (self.clone(), rank.clone(), rank.clone());
            let id = guard.worker().id();
            let thread = thread::spawn_low_latency(
                "rankwire-client",
                &self.settings.cpus,
                stack::min_bytes(),
                move || shared.run_thread(&own),
                move |why| failed.fail(id, why.into()),
            )?;
            guard.state.thread = Some(lock(&self.background).add(thread));
            // See `hold`.
            guard.worker().flags().start_work();
            // Worker 0 may have read that count for a barrier already. This makes it read again.
            w.flags().start_work();
            w.flags().finish_work();
            rank.has_clients.store(true, Ordering::Relaxed);
        }
        rank.raise_clients_epoch(w.flags().epoch());
        Ok(())
    }

    /// Holds new calls back, or lets them go. While they may come, that counts as unfinished work, so
    /// no barrier can end.
    pub fn hold(&self, is_held: bool) {
        let Ok(mut guard) = self.lock() else { return };
        match (mem::replace(&mut guard.state.is_held, is_held), is_held) {
            (false, true) => guard.worker().flags().finish_work(),
            (true, false) => guard.worker().flags().start_work(),
            _ => {}
        }
    }

    /// Sends every batch, and takes what has come.
    pub fn progress(&self) -> Result<()> {
        let guard = self.lock()?;
        guard.worker().flush_all();
        guard.worker().serve();
        Ok(())
    }

    /// Takes the error of a one-way call that its target could not run.
    pub fn take_deferred(&self) -> Result<()> {
        self.lock().map_or(Ok(()), |guard| guard.worker().take_deferred())
    }

    /// Sends every batch, and leaves the rest to the background thread, since the caller will not poll.
    pub fn hand_over(&self) -> Result<()> {
        let mut guard = self.lock()?;
        guard.worker().flush_all();
        if mem::take(&mut guard.state.is_polled) {
            guard.state.wake_thread();
        }
        Ok(())
    }

    /// Blocks until `receiver` has its value, or gives `None` if its sender is dropped. The calling
    /// thread serves the worker for the spin time, and then sleeps.
    pub fn wait<T>(&self, receiver: &mut oneshot::AsyncReceiver<T>) -> Result<Option<T>> {
        let policy = IdlePolicy::new(self.spin_time, self.settings.is_oversubscribed);
        let (mut idle, mut is_flushed) = (IdleBackoff::default(), false);
        while !receiver.has_message() && !receiver.is_closed() {
            if idle.is_sleepy {
                self.hand_over()?;
                return Ok(parking::block_on(receiver).ok());
            }
            let has_worked = self.try_lock()?.is_some_and(|mut guard| {
                guard.state.is_polled = true;
                let w = guard.worker();
                if !mem::replace(&mut is_flushed, true) {
                    w.flush_all();
                }
                // Taking the lock costs more than a round.
                (0..idle.add_polls(&policy)).any(|_| w.serve())
                    // A packet that is taken here rings no doorbell. If it announces a block for another
                    // client, the round asks to be woken when that has been read.
                    || w.poll_networks_idly(&mut idle).then(|| w.serve()).is_some()
            });
            if !has_worked {
                idle.pause(&policy);
            }
        }
        match Pin::new(receiver).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(outcome) => Ok(outcome.ok()),
            Poll::Pending => unreachable!("its sender has finished"),
        }
    }

    /// The background thread's main function. It returns once the worker has gone.
    fn run_thread(&self, rank: &Rank) {
        let policy = IdlePolicy::new(self.settings.thread_spin_time, true);
        let index = rank.local.shape.shared_index();
        loop {
            let (idle, sleeps) = Default::default();
            let mut wait =
                BackgroundWait { shared: self, rank, index, policy: &policy, idle, sleeps };
            let outcome = doorbell::wait(&mut wait);
            wait.restart();
            if outcome.is_err() {
                return;
            }
            parking::park_timeout(TICK);
        }
    }

    /// What some client is waiting for.
    fn awaited(&self) -> Option<Awaited> {
        let guard = self.lock().ok()?;
        let held = guard.state.is_held.then_some(Awaited::Collective("a barrier", None));
        let room = guard.state.waiters.first().map(|&(to, _)| held.unwrap_or(Awaited::Lane(to)));
        room.or_else(|| {
            let from = guard.worker().replies().some_source()?;
            Some(Awaited::Reply { from: Some(from), has_value: true })
        })
    }
}

/// The background thread's wait. It ends when a client has polled, or with an error when the job has.
struct BackgroundWait<'a> {
    shared: &'a SharedWorker,
    rank: &'a Rank,
    index: usize,
    policy: &'a IdlePolicy,
    idle: IdleBackoff,
    /// The sleeps since the last work. From the second on, the watcher is shown what clients wait for.
    sleeps: u32,
}

impl BackgroundWait<'_> {
    /// Ends the idle period.
    fn restart(&mut self) {
        self.idle = IdleBackoff::default();
        if mem::take(&mut self.sleeps) > 1 {
            *lock(&self.rank.metrics[self.index].status.waiting) = None;
        }
    }

    fn publish(&self) {
        let awaited = self.shared.awaited();
        let mut waiting = lock(&self.rank.metrics[self.index].status.waiting);
        let since = waiting.map_or_else(clock::now, |waiting| waiting.since);
        *waiting = awaited.map(|awaited| Waiting { awaited, since, tasks: 0, suspended: None });
    }
}

impl Waiter for BackgroundWait<'_> {
    type Output = Result<()>;

    fn doorbell(&self) -> Doorbell<'_> {
        self.rank.local.doorbell(self.index)
    }

    fn look(&mut self, is_last: bool) -> Found<Result<()>> {
        let mut guard = match self.shared.lock() {
            Ok(guard) => guard,
            Err(error) => return Found::Done(Err(error)),
        };
        let is_polled = mem::take(&mut guard.state.is_polled);
        let w = guard.worker();
        if is_last && !is_polled {
            w.prepare_inbox_to_sleep();
        }
        // A flush leaves a frame open behind a backlog, and the flusher may have backed off since.
        let was_blocked = w.has_backlog();
        let has_worked = w.serve() | (was_blocked && w.flush_all())
            || !is_last && w.poll_networks_idly(&mut self.idle);
        if is_polled {
            Found::Done(Ok(()))
        } else if has_worked {
            self.restart();
            Found::Work
        } else {
            Found::Nothing
        }
    }

    fn pause(&mut self) -> bool {
        self.idle.pause(self.policy);
        self.idle.is_sleepy
    }

    fn sleep(&mut self) {
        self.sleeps = self.sleeps.saturating_add(1);
        if self.sleeps > 1 {
            self.publish();
        }
        self.doorbell().sleep(self.rank.settings.stall_period() / LOOKS_PER_STALL_TIME);
    }
}
