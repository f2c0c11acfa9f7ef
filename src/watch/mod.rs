//! The watcher: a thread in each rank that runs none of the program's code, and so can always
//! answer. It checks the links, spreads the news of a broken one, finds and reports stalls,
//! and trims idle memory.
//!
//! Watchers call only each other. No barrier counts their calls, and their epoch never changes.

mod census;
mod inquiry;
mod observer;
mod stall_report;

use std::thread;
use std::time::{Duration, Instant};

use inquiry::Conductor;

use crate::error::{Error, ErrorKind, Result, WireError};
use crate::metrics::Awaited;
use crate::platform::thread::StopFlag;
use crate::worker::{Worker, exit_with};

/// How long memory stays free before it may go back to the system, unless the stall time is shorter.
const IDLE_TIME: Duration = Duration::from_secs(10);
const LINK_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After a link has broken, the workers that it hit get this long to tell their own callers.
const BEFORE_TELLING_ALL: Duration = Duration::from_secs(1);
/// And this long in all, before the job is aborted.
pub(crate) const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// The watcher's body.
pub(crate) fn keep_watch(w: &Worker, stopping: &StopFlag) -> Result<()> {
    let stop = || stopping.is_set();
    watch_until(w, &stop).inspect_err(|error| {
        if error.kind() == ErrorKind::Transport {
            thread::sleep(BEFORE_TELLING_ALL);
            if !WAS_TOLD.get() {
                tell_all(w, error);
            }
            thread::sleep(GRACE_AFTER_FAILURE - BEFORE_TELLING_ALL);
        }
    })
}

fn watch_until(w: &Worker, stop: &dyn Fn() -> bool) -> Result<()> {
    let rdma = w.shared().fabric.rdma();
    let mut next_check = rdma.map(|_| Instant::now() + LINK_CHECK_INTERVAL);
    let mut conductor = Conductor::default();
    let [mut next_look, mut next_trim] = [Instant::now(); 2];
    loop {
        trim_idle_memory(w, &mut next_trim);
        let due = next_look.min(next_trim).min(next_check.unwrap_or(next_look));
        w.wait(Awaited::Time(due), || inquiry::is_wanted() || Instant::now() >= due || stop())?;
        if stop() {
            return Ok(());
        }
        if let Some(rdma) = rdma.filter(|_| next_check.is_some_and(|due| Instant::now() >= due)) {
            rdma.check_links();
            next_check = Some(Instant::now() + LINK_CHECK_INTERVAL);
        }
        if Instant::now() >= next_look {
            next_look = Instant::now() + observer::interval(&w.shared().settings);
            if observer::wants_inquiry(w) {
                inquiry::request(w, stop)?;
            }
        }
        if inquiry::take_wanted()
            && let Some(report) = conductor.conduct(w, stop)?
        {
            return Err(abort(w, &report));
        }
    }
}

/// Gives the rank's idle memory back to the system if `due` has come, and moves `due` on.
fn trim_idle_memory(w: &Worker, due: &mut Instant) {
    let rank = w.shared();
    if Instant::now() >= *due {
        rank.local.memory.trim_idle();
        rank.fabric.trim();
        *due = Instant::now() + IDLE_TIME.min(rank.settings.stall_time);
    }
}

/// Ends a job that has passed its stall limit.
///
/// A job of one rank returns the error once its threads have come back. If one of them stays in the
/// program's code, the process ends instead.
fn abort(w: &Worker, report: &str) -> Error {
    let message =
        format!("the job has stalled for longer than RANKWIRE_STALL_LIMIT. The last {report}");
    let (error, start) = (Error::new(ErrorKind::Failed, message), Instant::now());
    w.shared().stop(&error);
    while w.shared().metrics[..=w.workers()].iter().any(|activity| activity.status.is_entered()) {
        if start.elapsed() >= GRACE_AFTER_FAILURE {
            exit_with(&error);
        }
        thread::sleep(Duration::from_millis(10));
    }
    error
}

thread_local! {
    /// The rank's failure came from another, which has told everyone.
    static WAS_TOLD: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Makes every wait fail on each rank that can still be reached.
fn tell_all(w: &Worker, error: &Error) {
    let hear = |w: &Worker, fault: WireError| {
        WAS_TOLD.set(w.shared().local.fail(fault.into()) || WAS_TOLD.get())
    };
    for rank in (0..w.ranks()).filter(|&rank| rank != w.rank()) {
        w.send(watcher_of(w, rank), hear, WireError::from(error));
    }
    w.flush();
}

fn watcher_of(w: &Worker, rank: usize) -> usize {
    w.shape().id(rank, w.shape().watcher_index())
}
