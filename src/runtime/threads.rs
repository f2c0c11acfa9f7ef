//! A rank's background threads: the service thread, the watcher, the flusher, the clients' thread,
//! and in a routed job the router thread.

use std::sync::Arc;
use std::time::Duration;

use super::startup::Connected;
use crate::error::{ErrorKind, Result};
use crate::exec::IdlePolicy;
use crate::platform::parking;
use crate::platform::thread::{self, StopFlag, ThreadGroup};
use crate::sys::stack;
use crate::transport::run_router_thread;
use crate::watch::{self, GRACE_AFTER_FAILURE};
use crate::worker::{
    Flusher, Rank, SharedSettings, SharedWorker, StateCleanup, Worker, WorkerSlot,
};
use crate::{collective, multicast};

/// The running background threads. Dropping this stops them.
pub(super) struct BackgroundThreads {
    rank: Arc<Rank>,
    /// All but the flusher and the clients' thread.
    group: ThreadGroup,
    _flusher: Flusher,
}

impl BackgroundThreads {
    /// Starts the threads. It also makes the workers' slots, which the flusher must know first.
    pub fn start(
        connected: &Connected,
        cleanup: &Arc<StateCleanup>,
    ) -> Result<(Self, Vec<WorkerSlot>)> {
        let Connected { rank, placement, stack_bytes, helpers, .. } = connected;
        let (workers, spin_time) = (rank.settings.workers, rank.settings.spin_time);
        let mut flusher = Flusher::default();
        let idle_policy = || IdlePolicy::new(spin_time, placement.oversubscribed);
        let slots = (0..workers)
            .map(|index| WorkerSlot::new(rank, index, idle_policy(), &mut flusher))
            .collect();
        // The service thread must not spin on a worker's CPU.
        let spin_time = if placement.pollers_have_own_cpus { spin_time } else { Duration::ZERO };
        let service =
            WorkerSlot::new(rank, workers, IdlePolicy::new(spin_time, true), &mut flusher);
        let shape = rank.local.shape;
        let shared = WorkerSlot::new(
            rank,
            shape.shared_index(),
            IdlePolicy::new(spin_time, true),
            &mut flusher,
        );
        let idle_policy = IdlePolicy::new(Duration::ZERO, true);
        let watcher = WorkerSlot::new(rank, shape.watcher_index(), idle_policy, &mut flusher);

        let cpus = &placement.pollers[0].cpus;
        flusher.start(rank, cpus, fail_job(rank))?;
        let mut threads =
            Self { rank: rank.clone(), group: ThreadGroup::default(), _flusher: flusher };
        let settings = SharedSettings {
            cpus: cpus.clone(),
            thread_spin_time: spin_time,
            is_oversubscribed: placement.oversubscribed,
        };
        SharedWorker::install(rank, shared, settings);
        let (helpers, cleanup) = (helpers.clone(), cleanup.clone());
        let serving = threads.main_function(service, serve);
        threads.spawn("rankwire-serve", cpus, *stack_bytes, move || {
            let _helpers = helpers.enter();
            serving();
            cleanup.drop_own_states();
        })?;
        let watching = threads.main_function(watcher, watch::run_watcher);
        threads.spawn("rankwire-watch", cpus, stack::min_bytes(), watching)?;
        if let Some(router) = rank.fabric.router.clone() {
            let (interval, stop) = (rank.settings.flush_interval, threads.group.stop_flag());
            let routing = move || run_router_thread(&router, interval, &stop);
            threads.spawn("rankwire-route", cpus, stack::min_bytes(), routing)?;
        }
        Ok((threads, slots))
    }

    /// Returns a thread's main function, which runs `body` as the worker of `slot`.
    fn main_function(
        &self,
        slot: WorkerSlot,
        body: fn(&Worker, &StopFlag) -> Result<()>,
    ) -> impl FnOnce() + use<> {
        let (rank, stop) = (self.rank.clone(), self.group.stop_flag());
        // A failure of `body` has already failed the job.
        move || drop(slot.enter(&rank, |w| Ok(body(w, &stop)?)))
    }

    fn spawn(
        &mut self,
        name: &'static str,
        cpus: &[usize],
        stack_bytes: usize,
        main: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let thread =
            thread::spawn_low_latency(name, cpus, stack_bytes, main, fail_job(&self.rank))?;
        self.group.add(thread);
        Ok(())
    }
}

/// Returns a function that fails the job in the name of the rank's service thread.
fn fail_job(rank: &Arc<Rank>) -> impl FnOnce(String) + use<> {
    let (rank, shape) = (rank.clone(), rank.local.shape);
    move |why| rank.fail(shape.id(rank.local.rank, shape.workers), why.into())
}

/// The service thread's body. It has nobody to return an error to, so one ends the job.
/// After a link has failed, it gives the workers time to report that.
fn serve(w: &Worker, stop: &StopFlag) -> Result<()> {
    collective::serve_nonblocking(w, || stop.is_set()).inspect_err(|error| {
        if error.kind() == ErrorKind::Transport {
            multicast::report_failure(w, error);
            parking::sleep(GRACE_AFTER_FAILURE);
        }
    })
}

impl Drop for BackgroundThreads {
    fn drop(&mut self) {
        SharedWorker::of(&self.rank).stop();
        self.group.stop(|| self.rank.local.wake_all());
    }
}
