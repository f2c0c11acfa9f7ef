//! The watcher: a thread in each rank that runs none of the program's code, and so can always
//! answer. It checks the links, spreads the news of a broken one, and writes stall reports.
//!
//! Watchers call only each other. No barrier counts their calls, and their phase never changes.

mod census;
mod inquiry;
mod stall_report;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Fault, Result};
use crate::worker::{Awaited, Worker};

const LINK_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After a link has broken, the workers that it hit get this long to tell their own callers.
const BEFORE_TELLING_ALL: Duration = Duration::from_secs(1);
/// And this long in all, before the job is aborted.
pub(crate) const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(3);

/// The watcher's body. `stopping` is Relaxed: the bell's fences order it.
pub(crate) fn keep_watch(w: &Worker, stopping: &AtomicBool) -> Result<()> {
    let stop = || stopping.load(Ordering::Relaxed);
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
    let rdma = w.home().fabric.rdma();
    let mut next_check = rdma.map(|_| Instant::now() + LINK_CHECK_INTERVAL);
    let mut last_report: Option<Instant> = None;
    let mut next_trim = Instant::now();
    loop {
        w.trim_idle_memory(&mut next_trim);
        let is_check_due = || next_check.is_some_and(|due| Instant::now() >= due);
        let mut stalled = false;
        w.wait(Awaited::Time(next_check.map_or(next_trim, |due| due.min(next_trim))), || {
            stalled |= w.home().take_stall();
            stalled
                || inquiry::is_wanted()
                || is_check_due()
                || Instant::now() >= next_trim
                || stop()
        })?;
        if stop() {
            return Ok(());
        }
        if let Some(rdma) = rdma.filter(|_| is_check_due()) {
            rdma.check_links();
            next_check = Some(Instant::now() + LINK_CHECK_INTERVAL);
        }
        if stalled {
            inquiry::request(w, stop)?;
        }
        // Waits that stall together share one report.
        let is_recent = |time: Instant| time.elapsed() < w.home().settings.stall_time / 2;
        if inquiry::take_wanted() && !last_report.is_some_and(is_recent) {
            inquiry::conduct(w, stop)?;
            last_report = Some(Instant::now());
        }
    }
}

thread_local! {
    /// The rank's failure came from another, which has told everyone.
    static WAS_TOLD: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Makes every wait fail on each rank that can still be reached.
fn tell_all(w: &Worker, error: &Error) {
    let hear = |w: &Worker, fault: Fault| {
        WAS_TOLD.set(w.home().station.fail(fault.into()) || WAS_TOLD.get())
    };
    for rank in (0..w.ranks()).filter(|&rank| rank != w.rank()) {
        w.send(watcher_of(w, rank), hear, Fault::from(error));
    }
    w.flush();
}

fn watcher_of(w: &Worker, rank: usize) -> usize {
    w.shape().id(rank, w.shape().watcher_index())
}
