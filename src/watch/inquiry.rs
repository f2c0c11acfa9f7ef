//! Gathering a stall report: the lowest rank that answers asks all the others.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::census::{self, Census, Counts};
use super::stall_report::{self, Findings, MAX_LINES};
use super::{observer, watcher_of};
use crate::call::Reply;
use crate::error::Result;
use crate::log::report;
use crate::metrics::Awaited;
use crate::worker::Worker;

const ANSWER_TIME: Duration = Duration::from_secs(3);

thread_local! {
    static WANTED: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_wanted() -> bool {
    WANTED.get()
}

pub(super) fn take_wanted() -> bool {
    WANTED.take()
}

/// Finds a watcher to write the report.
pub(super) fn request(w: &Worker, stop: &dyn Fn() -> bool) -> Result<()> {
    // A whole host may be gone, so the ranks tried lie ever farther apart.
    let candidates = [0].into_iter().chain((0..usize::BITS).map(|bit| 1 << bit));
    for rank in candidates.take_while(|&rank| rank < w.rank()) {
        let asked = w.call(watcher_of(w, rank), |_, ()| WANTED.set(true), ());
        if answers(w, vec![asked], stop)?[0].is_some() || stop() {
            return Ok(());
        }
    }
    WANTED.set(true);
    Ok(())
}

/// What the watcher that writes the reports remembers between them.
#[derive(Default)]
pub(super) struct Conductor {
    last_inquiry: Option<Instant>,
    /// When the last report was logged, and how long the longest wait had lasted then.
    last_report: Option<(Instant, Duration)>,
}

impl Conductor {
    /// Examines the job, and logs a report if one is due. If the job has passed its stall limit, it
    /// returns the report instead.
    pub fn conduct(&mut self, w: &Worker, stop: &dyn Fn() -> bool) -> Result<Option<String>> {
        let settings = &w.shared().settings;
        // Waits that stall together share one inquiry.
        if self.last_inquiry.is_some_and(|time| time.elapsed() < observer::period(settings) / 2) {
            return Ok(None);
        }
        let ask = |rank| w.call(watcher_of(w, rank), |w, ()| census::take(w), ());
        let ranks = answers(w, (0..w.ranks()).map(ask).collect(), stop)?;
        self.last_inquiry = Some(Instant::now());

        let answered = || ranks.iter().flatten();
        let longest = answered().map(|census| census.longest).max().unwrap_or_default();
        let quiet = answered().map(|census| census.quiet).min().unwrap_or_default();
        let limit = answered().filter_map(|census| census.stall_limit).min();
        let must_abort = limit.is_some_and(|limit| longest.min(quiet) >= limit);
        let calls_flow = quiet < observer::period(settings) / 2;
        if !must_abort && !self.is_due(longest, calls_flow, settings.stall_time) {
            return Ok(None);
        }
        let (lanes, sites) = (uneven_lanes(w, &ranks, stop)?, sites(w, &ranks, stop)?);
        if stop() {
            return Ok(None);
        }
        let findings = Findings { longest, quiet, calls_flow, ranks, lanes, sites };
        let report = stall_report::write(w.shape(), &findings);
        if must_abort {
            return Ok(Some(report));
        }
        report!(warn, "{report}");
        self.last_report = Some((Instant::now(), longest));
        Ok(None)
    }

    /// A job in which nothing moves is reported once in each stall time. While calls flow, the same
    /// wait is reported again only when it has lasted twice as long.
    fn is_due(&self, longest: Duration, calls_flow: bool, stall_time: Duration) -> bool {
        let is_due_again = |(time, before): (Instant, Duration)| {
            let is_same_wait = longest > time.elapsed();
            time.elapsed() >= stall_time / 4 * 3
                && !(calls_flow && is_same_wait && longest < 2 * before)
        };
        longest >= stall_time && self.last_report.is_none_or(is_due_again)
    }
}

/// Where each handler that a census names was sent from. Only the sender's rank knows.
fn sites(
    w: &Worker,
    ranks: &[Option<Census>],
    stop: &dyn Fn() -> bool,
) -> Result<BTreeMap<usize, String>> {
    let threads = ranks.iter().flatten().flat_map(|census| &census.threads);
    let handlers: BTreeSet<_> = threads.filter_map(|thread| thread.handler).collect();
    let handlers = Vec::from_iter(handlers);
    let asked = (0..ranks.len()).filter(|&rank| ranks[rank].is_some() && !handlers.is_empty());
    let ask = |rank| w.call(watcher_of(w, rank), census::sites, handlers.clone());
    Ok(answers(w, asked.map(ask).collect(), stop)?.into_iter().flatten().flatten().collect())
}

/// The counts of the lanes between ranks whose totals differ, by sender and target.
fn uneven_lanes(
    w: &Worker,
    ranks: &[Option<Census>],
    stop: &dyn Fn() -> bool,
) -> Result<BTreeMap<(usize, usize), Counts>> {
    // The counts of single lanes would be too many, so they are fetched only where totals differ.
    let pairs = uneven_pairs(ranks);
    let ask = |&(rank, peer): &(usize, usize)| {
        let with_rank = |w: &Worker, rank: usize| -> Vec<_> {
            census::lanes(w).filter(|&((_, peer), _)| w.shape().locate(peer).0 == rank).collect()
        };
        w.call(watcher_of(w, rank), with_rank, peer)
    };
    let ends = answers(w, pairs.iter().map(ask).collect(), stop)?;
    let mut lanes = BTreeMap::<_, Counts>::new();
    if ends.iter().all(Option::is_some) {
        for ((thread, peer), counts) in ends.into_iter().flatten().flatten() {
            lanes.entry((thread, peer)).or_default().sent = counts.sent;
            lanes.entry((peer, thread)).or_default().run = counts.run;
        }
    }
    Ok(lanes)
}

/// Some pairs of ranks of which one has sent more than the other has run, each in both orders.
fn uneven_pairs(ranks: &[Option<Census>]) -> BTreeSet<(usize, usize)> {
    let answered =
        ranks.iter().enumerate().filter_map(|(rank, census)| Some((rank, census.as_ref()?)));
    let sent = answered.flat_map(|(from, census)| {
        census.traffic.iter().map(move |(&to, counts)| (from, to, counts.sent))
    });
    let is_uneven = |&(from, to, sent): &(usize, usize, u64)| {
        let run = |target: &Census| target.traffic.get(&from).map_or(0, |counts| counts.run);
        ranks[to].as_ref().is_some_and(|target| run(target) < sent)
    };
    sent.filter(is_uneven).take(MAX_LINES).flat_map(|(a, b, _)| [(a, b), (b, a)]).collect()
}

/// `None` for each reply that did not come in time.
fn answers<R: 'static>(
    w: &Worker,
    replies: Vec<Reply<R>>,
    stop: &dyn Fn() -> bool,
) -> Result<Vec<Option<R>>> {
    let limit = Instant::now() + ANSWER_TIME;
    w.wait(Awaited::Time(limit), || {
        replies.iter().all(Reply::is_ready) || Instant::now() >= limit || stop()
    })?;
    Ok(replies.into_iter().map(|reply| reply.is_ready().then(|| reply.wait().ok())?).collect())
}
