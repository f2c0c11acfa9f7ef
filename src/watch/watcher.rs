//! The watcher's main loop, and how it ends a job that has failed or stalled.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::observer;
use super::stall_query::{self, Coordinator, watcher_of};
use crate::error::{Error, ErrorKind, Result, WireError};
use crate::metrics::Awaited;
use crate::platform::thread::StopFlag;
use crate::platform::{clock, parking};
use crate::worker::{Worker, exit_with};

/// How long memory stays free before it may go back to the system, unless the stall time is shorter.
const IDLE_TIME: Duration = Duration::from_secs(10);
const LINK_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the workers that a broken link hit get to tell their callers, before all ranks are told.
const FAILURE_BROADCAST_DELAY: Duration = Duration::from_secs(1);
/// How long the workers get to return after a failure, before the job is aborted.
pub(crate) const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// Runs the watcher until `stopping` is set or the job fails.
pub(crate) fn run_watcher(w: &Worker, stopping: &StopFlag) -> Result<()> {
    let stop = || stopping.is_set();
    watch_until(w, &stop).inspect_err(|error| {
        if error.kind() == ErrorKind::Transport {
            parking::sleep(FAILURE_BROADCAST_DELAY);
            if !failed_remotely(w).get() {
                broadcast_failure(w, error);
            }
            parking::sleep(GRACE_AFTER_FAILURE - FAILURE_BROADCAST_DELAY);
        }
    })
}

fn watch_until(w: &Worker, stop: &dyn Fn() -> bool) -> Result<()> {
    let rdma = w.shared().fabric.rdma();
    let mut next_check = rdma.map(|_| clock::now() + LINK_CHECK_INTERVAL);
    let mut coordinator = Coordinator::default();
    let [mut next_sample, mut next_trim] = [clock::now(); 2];
    loop {
        trim_idle_memory(w, &mut next_trim);
        let due = next_sample.min(next_trim).min(next_check.unwrap_or(next_sample));
        w.wait(Awaited::Time(due), || {
            stall_query::is_requested(w) || clock::now() >= due || stop()
        })?;
        if stop() {
            return Ok(());
        }
        if let Some(rdma) = rdma.filter(|_| next_check.is_some_and(|due| clock::now() >= due)) {
            rdma.check_links();
            next_check = Some(clock::now() + LINK_CHECK_INTERVAL);
        }
        if clock::now() >= next_sample {
            next_sample = clock::now() + observer::interval(&w.shared().settings);
            if observer::needs_stall_query(w) {
                stall_query::request(w, stop)?;
            }
        }
        if stall_query::take_request(w)
            && let Some(report) = coordinator.run_query(w, stop)?
        {
            return Err(abort(w, &report));
        }
    }
}

/// Gives the rank's idle memory back to the system if `due` has come, and moves `due` on.
fn trim_idle_memory(w: &Worker, due: &mut Instant) {
    let rank = w.shared();
    if clock::now() >= *due {
        rank.local.memory.trim_idle();
        rank.fabric.trim();
        *due = clock::now() + IDLE_TIME.min(rank.settings.stall_time);
    }
}

/// Ends a job that has passed its stall limit.
///
/// A job of one rank returns the error once its threads have come back. If one of them stays in the
/// program's code, the process ends instead.
fn abort(w: &Worker, report: &str) -> Error {
    let message =
        format!("the job has stalled for longer than RANKWIRE_STALL_LIMIT. The last {report}");
    let (error, start) = (Error::new(ErrorKind::Failed, message), clock::now());
    w.shared().stop(&error);
    let threads = &w.shared().metrics[..=w.workers()];
    while !w.shared().aborts() && threads.iter().any(|metrics| metrics.status.is_entered()) {
        if clock::since(start) >= GRACE_AFTER_FAILURE {
            exit_with(&error);
        }
        parking::sleep(Duration::from_millis(10));
    }
    error
}

/// A run extension of the watcher. It is true if the rank's failure came from another rank, which
/// has told all the others.
#[derive(Default)]
struct FailedRemotely(Cell<bool>);

fn failed_remotely(w: &Worker) -> &Cell<bool> {
    &w.run_extensions().get_or_default::<FailedRemotely>().0
}

/// Makes every wait fail on each rank that can still be reached.
fn broadcast_failure(w: &Worker, error: &Error) {
    let on_failure = |w: &Worker, error: WireError| {
        if w.shared().local.fail(error.into()) {
            failed_remotely(w).set(true);
        }
    };
    for rank in (0..w.ranks()).filter(|&rank| rank != w.rank()) {
        w.send(watcher_of(w, rank), on_failure, WireError::from(error));
    }
    w.flush();
}
