//! A rank's own threads: the service thread that runs calls, and the flusher.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::startup::Connected;
use crate::error::{ErrorKind, Result};
use crate::multicast;
use crate::sys::sched;
use crate::worker::{Flusher, Patience, Rank, Seat, Worker};

/// How long the workers get to hear of a broken link, before the service thread aborts the job.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// Dropping it stops the threads.
pub(super) struct Threads {
    rank: Arc<Rank>,
    /// Relaxed: the bell's fences order it.
    stopping: Arc<AtomicBool>,
    service: Option<JoinHandle<()>>,
    _flusher: Flusher,
}

impl Threads {
    /// Also returns the workers' seats.
    pub fn start(Connected { rank, placement }: &Connected) -> Result<(Self, Vec<Seat>)> {
        let (workers, spin_time) = (rank.settings.workers, rank.settings.spin_time);
        let mut flusher = Flusher::default();
        let patience = || Patience::new(spin_time, placement.crowded);
        let seats =
            (0..workers).map(|index| Seat::new(rank, index, patience(), &mut flusher)).collect();
        // It must not spin on a worker's CPU.
        let spin_time = if placement.services_are_alone { spin_time } else { Duration::ZERO };
        let patience = Patience::new(spin_time, true);
        let seat = Seat::new(rank, workers, patience, &mut flusher);

        let cpus = &placement.services[0].cpus;
        flusher.start(rank, cpus)?;
        let stopping = Arc::new(AtomicBool::new(false));
        let service = sched::spawn_prompt("rankwire-serve", cpus, {
            let (rank, stopping) = (rank.clone(), stopping.clone());
            // A failure here has already failed the job.
            move || drop(seat.occupy(&rank, |w| Ok(serve(w, &stopping)?)))
        })?;
        Ok((
            Self { rank: rank.clone(), stopping, service: Some(service), _flusher: flusher },
            seats,
        ))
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
        if let Some(service) = self.service.take() {
            // `occupy` catches every panic.
            let _ = service.join();
        }
    }
}
