//! A rank's own threads: the service thread that runs calls, the watcher and the flusher.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::startup::Connected;
use crate::error::{ErrorKind, Result};
use crate::multicast;
use crate::sys::sched;
use crate::watch::{self, GRACE_AFTER_FAILURE};
use crate::worker::{Flusher, Patience, Rank, Seat, Worker};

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
    pub fn start(Connected { rank, placement, .. }: &Connected) -> Result<(Self, Vec<Seat>)> {
        let (workers, spin_time) = (rank.settings.workers, rank.settings.spin_time);
        let mut flusher = Flusher::default();
        let patience = || Patience::new(spin_time, placement.crowded);
        let seats =
            (0..workers).map(|index| Seat::new(rank, index, patience(), &mut flusher)).collect();
        // It must not spin on a worker's CPU.
        let spin_time = if placement.services_are_alone { spin_time } else { Duration::ZERO };
        let service = Seat::new(rank, workers, Patience::new(spin_time, true), &mut flusher);
        let patience = Patience::new(Duration::ZERO, true);
        let watcher = Seat::new(rank, rank.station.shape.watcher_index(), patience, &mut flusher);

        let cpus = &placement.services[0].cpus;
        flusher.start(rank, cpus)?;
        let (stopping, running) = Default::default();
        let mut threads = Self { rank: rank.clone(), stopping, running, _flusher: flusher };
        threads.spawn("rankwire-serve", cpus, service, serve)?;
        threads.spawn("rankwire-watch", cpus, watcher, watch::keep_watch)?;
        Ok((threads, seats))
    }

    fn spawn(
        &mut self,
        name: &str,
        cpus: &[usize],
        seat: Seat,
        body: fn(&Worker, &AtomicBool) -> Result<()>,
    ) -> Result<()> {
        let (rank, stopping) = (self.rank.clone(), self.stopping.clone());
        // A failure there has already failed the job.
        let main = move || drop(seat.occupy(&rank, |w| Ok(body(w, &stopping)?)));
        self.running.push(sched::spawn_prompt(name, cpus, main)?);
        Ok(())
    }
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
        self.rank.station.wake_all();
        for thread in self.running.drain(..) {
            // `occupy` catches every panic.
            let _ = thread.join();
        }
    }
}
