//! The barrier, which waits for quiescence, and `Team::sync`, which does not.
//!
//! The barrier uses Mattern's four-counter method: it sums the counts of started and finished work
//! in waves, until two in a row are equal and balanced. A wave goes host by host where that saves
//! network messages, and is otherwise a reduction like any other.

use std::panic::Location;
use std::time::Duration;

use super::channel::Channel;
use super::client_gate::ClientGate;
use super::guard::{CollectiveGuard, check_deferred};
use super::history::history;
use super::operation::Operation;
use super::reduction::Reduce;
use super::rounds::Rounds;
use super::team::Team;
use super::wave::sum_by_host;
use crate::error::Result;
use crate::metrics::Awaited;
use crate::platform::{backoff, clock};
use crate::protocol::quiescence::{Tally, Verdict};
use crate::rma::retire_abandoned_regions;
use crate::worker::Worker;

/// The longest pause between two waves.
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// The pause for a worker's own tasks is at least that after a wait of this time, since most end soon.
const TASKS_HEAD_START: Duration = Duration::from_millis(8);

impl Worker {
    /// Returns when every worker has entered, and all calls, replies, callbacks, async handlers and
    /// local tasks have finished, on service threads too, with all that they started in turn. That
    /// includes each call through a [`Client`](crate::Client) that was made before the last worker of its
    /// rank entered.
    ///
    /// As with every collective of the whole job, a call that is sent after it does not run on a
    /// worker that is still inside it. The end of a body is a barrier. No other collective implies one.
    ///
    /// The workers of a host combine first, so only one of them uses the network.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        quiesce(self, Operation::Barrier, 0)?;
        check_deferred(self, ())
    }
}

impl Team {
    /// Waits until every member has entered. Unlike [`Worker::barrier`], it waits for no calls.
    #[track_caller]
    pub fn sync(&self, w: &Worker) -> Result<()> {
        Rounds::new(Channel::new(w, self, Operation::Sync), 0).block_on(&mut ())?;
        check_deferred(w, ())
    }
}

/// Waits until all workers have entered `operation` with the same `detail`, and no work is left.
#[track_caller]
pub(crate) fn quiesce(w: &Worker, operation: Operation, detail: u64) -> Result<()> {
    let (everyone, site) = (Team::everyone(w), Location::caller());
    everyone.check_entry(w)?;
    retire_abandoned_regions(w);
    // It is dropped last, so that the calls that it lets go belong to the next epoch.
    let mut gate = None;
    let _guard = CollectiveGuard::enter(w, || everyone.enter(operation, site));
    let (history, mut waiting_since, mut has_tasks_since) = (history(w), None, None);
    loop {
        w.serve_arrived();
        // A wave cannot end the barrier while this worker has tasks. But it moves the clients' gates, and
        // the tasks may come from a client, or wait for one.
        if w.has_tasks() {
            let waited = clock::since(*has_tasks_since.get_or_insert_with(clock::now));
            pause(w, waited.max(TASKS_HEAD_START), || !w.has_tasks())?;
        }
        let own = w.shared().tally(w.index());
        let total = if history.has_waves_by_host {
            sum_by_host(w, operation, detail, own)?
        } else {
            let mut wave = Reduce::trusted(own, Tally::plus);
            let mut rounds = Rounds::new(Channel::new(w, &everyone, operation), detail);
            rounds.channel.finish(|_| rounds.run(&mut wave))?;
            wave.value.expect("without a root, every member keeps a value")
        };

        let mut detector = history.detector.get();
        let verdict = detector.judge(total);
        history.detector.set(detector);
        if w.index() == 0 && w.shared().has_clients() {
            gate.get_or_insert_with(|| ClientGate::new(w)).after_wave(verdict);
        }
        match verdict {
            Verdict::Quiet => {
                w.shared().local.memory.collect_remote_frees();
                return Ok(());
            }
            Verdict::Moving => waiting_since = None,
            Verdict::Waiting => {
                pause(w, clock::since(*waiting_since.get_or_insert_with(clock::now)), || false)?
            }
        }
    }
}

/// Slows the waves down while some long handler or task runs, unless `done` returns true.
fn pause(w: &Worker, waited: Duration, done: impl Fn() -> bool) -> Result<()> {
    let until = clock::now() + backoff::proportional(waited, Duration::ZERO..=MAX_PAUSE);
    w.wait(Awaited::Time(until), || done() || clock::now() >= until)
}
