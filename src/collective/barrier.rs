//! The quiescent barrier: waves of counts until two in a row are equal and balanced.

use std::panic::Location;
use std::time::{Duration, Instant};

use super::Team;
use super::exchange::{Exchange, Operation, conclude};
use super::guard::{CollectiveGuard, history};
use super::reduction::Reduce;
use crate::error::Result;
use crate::metrics::Awaited;
use crate::protocol::quiescence::{Tally, Verdict};
use crate::rma::retire_abandoned_regions;
use crate::worker::Worker;

const MAX_PAUSE: Duration = Duration::from_millis(100);

impl Worker {
    /// Returns when every worker has entered, and all calls, replies, callbacks, async handlers and
    /// local tasks have finished, on service threads too, with all that they started in turn.
    ///
    /// As with every collective of the whole job, a call that is sent after it does not run on a
    /// worker that is still inside it. The end of a body is a barrier. No other collective implies one.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        quiesce(self, Operation::Barrier, 0)?;
        conclude(self, ())
    }
}

#[track_caller]
pub(crate) fn quiesce(w: &Worker, operation: Operation, detail: u64) -> Result<()> {
    let (everyone, site) = (Team::everyone(w), Location::caller());
    everyone.check_entry(w)?;
    retire_abandoned_regions(w);
    let _guard = CollectiveGuard::enter(w, || everyone.meeting(operation, site));
    let mut standstill = None;
    loop {
        // A wave is pointless while this worker still has work.
        w.serve_arrived();
        w.wait(Awaited::Tasks, || !w.has_tasks())?;
        let mut wave = Reduce::trusted(w.shared().tally(w.index()), None, Tally::plus);
        Exchange::new(w, &everyone, operation, detail).run(&mut wave)?;
        let total = wave.value.expect("without a root, every member keeps a value");

        let mut detector = history(w).detector.get();
        let verdict = detector.judge(total);
        history(w).detector.set(detector);
        match verdict {
            Verdict::Quiet => {
                w.shared().local.memory.collect_remote_frees();
                return Ok(());
            }
            Verdict::Moving => standstill = None,
            Verdict::Waiting => pause(w, standstill.get_or_insert_with(Instant::now).elapsed())?,
        }
    }
}

/// Slows the waves down while some long handler runs.
fn pause(w: &Worker, waited: Duration) -> Result<()> {
    let until = Instant::now() + (waited / 8).min(MAX_PAUSE);
    w.wait(Awaited::Time(until), || Instant::now() >= until)
}
