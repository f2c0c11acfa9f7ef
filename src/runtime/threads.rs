//! A rank's own threads: the service thread that runs calls, the watcher and the flusher.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::startup::Connected;
use crate::error::{ErrorKind, Result};
use crate::multicast;
use crate::sys::stack;
use crate::watch::{self, GRACE_AFTER_FAILURE};
use crate::worker::{Flusher, Patience, Rank, Seat, StateCleanup, Worker};

/// Dropping it stops the threads.
pub(super) struct Threads {
    rank: Arc<Rank>,
    /// Relaxed: the bell's fences order it.
    stopping: Arc<AtomicBool>,
    running: Vec<JoinHandle<()>>,
    _flusher: Flusher,
}

impl Threads {
    /// Also returns the workers' seats.
    pub fn start(connected: &Connected, cleanup: &Arc<StateCleanup>) -> Result<(Self, Vec<Seat>)> {
        let Connected { rank, placement, stack_bytes, helpers, .. } = connected;
        let (workers, spin_time) = (rank.settings.workers, rank.settings.spin_time);
        let mut flusher = Flusher::default();
        let patience = || Patience::new(spin_time, placement.crowded);
        let seats =
            (0..workers).map(|index| Seat::new(rank, index, patience(), &mut flusher)).collect();
        // It must not spin on a worker's CPU.
        let spin_time = if placement.services_are_alone { spin_time } else { Duration::ZERO };
        let service = Seat::new(rank, workers, Patience::new(spin_time, true), &mut flusher);
        let patience = Patience::new(Duration::ZERO, true);
        let watcher = Seat::new(rank, rank.local.shape.watcher_index(), patience, &mut flusher);

        let cpus = &placement.services[0].cpus;
        flusher.start(rank, cpus, fail_job(rank))?;
        let (stopping, running) = Default::default();
        let mut threads = Self { rank: rank.clone(), stopping, running, _flusher: flusher };
        let (helpers, cleanup) = (helpers.clone(), cleanup.clone());
        let serving = threads.occupy(service, serve);
        threads.spawn("rankwire-serve", cpus, *stack_bytes, move || {
            let _helpers = helpers.enter();
            serving();
            cleanup.drop_own_states();
        })?;
        let watching = threads.occupy(watcher, watch::keep_watch);
        threads.spawn("rankwire-watch", cpus, stack::min_bytes(), watching)?;
        Ok((threads, seats))
    }

    /// Returns a function that runs `body` in `seat`.
    fn occupy(
        &self,
        seat: Seat,
        body: fn(&Worker, &AtomicBool) -> Result<()>,
    ) -> impl FnOnce() + use<> {
        let (rank, stopping) = (self.rank.clone(), self.stopping.clone());
        // A failure there has already failed the job.
        move || drop(seat.occupy(&rank, |w| Ok(body(w, &stopping)?)))
    }

    fn spawn(
        &mut self,
        name: &'static str,
        cpus: &[usize],
        stack_bytes: usize,
        main: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let thread = crate::platform::thread::spawn_low_latency(
            name,
            cpus,
            stack_bytes,
            main,
            fail_job(&self.rank),
        )?;
        self.running.push(thread);
        Ok(())
    }
}

/// Returns a function that fails the job in the name of the rank's service thread.
fn fail_job(rank: &Arc<Rank>) -> impl FnOnce(String) + use<> {
    let (rank, shape) = (rank.clone(), rank.local.shape);
    move |why| rank.fail(shape.id(rank.local.rank, shape.workers), why.into())
}

fn serve(w: &Worker, stopping: &AtomicBool) -> Result<()> {
    w.serve_until(|| stopping.load(Ordering::Relaxed)).inspect_err(|error| {
        if error.kind() == ErrorKind::Transport {
            multicast::report_failure(w, error);
            std::thread::sleep(GRACE_AFTER_FAILURE);
        }
    })
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.rank.local.wake_all();
        for thread in self.running.drain(..) {
            // A panic there has failed the job.
            let _ = thread.join();
        }
    }
}
