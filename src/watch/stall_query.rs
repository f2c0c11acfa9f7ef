//! The stall query, which gathers a report: the lowest rank that answers asks all for snapshots.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::snapshot::{self, CallCounts, RankSnapshot};
use super::stall_report::{self, JobSnapshot, MAX_LINES};
use crate::call::Reply;
use crate::error::Result;
use crate::log::report;
use crate::metrics::Awaited;
use crate::platform::clock;
use crate::worker::Worker;

/// How long a watcher waits for the others' replies.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// A run extension of the watcher. It is true if some watcher has asked this one to run a query.
#[derive(Default)]
struct QueryRequested(Cell<bool>);

fn requested(w: &Worker) -> &Cell<bool> {
    &w.run_extensions().get_or_default::<QueryRequested>().0
}

/// Returns true if this watcher has been asked to run a query.
pub(super) fn is_requested(w: &Worker) -> bool {
    requested(w).get()
}

/// As [`is_requested`], and clears the request.
pub(super) fn take_request(w: &Worker) -> bool {
    requested(w).take()
}

/// Returns the thread id of the watcher of `rank`.
pub(super) fn watcher_of(w: &Worker, rank: usize) -> usize {
    w.shape().id(rank, w.shape().watcher_index())
}

/// Asks the watcher of a lower rank to run a query, or this one if none of those tried answers.
pub(super) fn request(w: &Worker, stop: &dyn Fn() -> bool) -> Result<()> {
    // A whole host may be gone, so the ranks tried lie ever farther apart.
    let candidates = [0].into_iter().chain((0..usize::BITS).map(|bit| 1 << bit));
    for rank in candidates.take_while(|&rank| rank < w.rank()) {
        let asked = w.call(watcher_of(w, rank), |w, ()| requested(w).set(true), ());
        if wait_for_replies(w, vec![asked], stop)?[0].is_some() || stop() {
            return Ok(());
        }
    }
    requested(w).set(true);
    Ok(())
}

/// What the watcher that writes the reports remembers between them.
#[derive(Default)]
pub(super) struct Coordinator {
    last_query: Option<Instant>,
    /// When the last report was logged, and how long the longest wait had lasted then.
    last_report: Option<(Instant, Duration)>,
}

impl Coordinator {
    /// Examines the job, and logs a report if one is due. If the job has passed its stall limit, it
    /// returns the report instead.
    pub fn run_query(&mut self, w: &Worker, stop: &dyn Fn() -> bool) -> Result<Option<String>> {
        let settings = &w.shared().settings;
        // Waits that stall together share one query.
        if self.last_query.is_some_and(|time| clock::since(time) < settings.stall_period() / 2) {
            return Ok(None);
        }
        let ask = |rank| w.call(watcher_of(w, rank), |w, ()| snapshot::take(w), ());
        let ranks = wait_for_replies(w, (0..w.ranks()).map(ask).collect(), stop)?;
        self.last_query = Some(clock::now());

        let answered = || ranks.iter().flatten();
        let longest = answered().map(|snapshot| snapshot.longest).max().unwrap_or_default();
        let quiet = answered().map(|snapshot| snapshot.quiet).min().unwrap_or_default();
        let limit = answered().filter_map(|snapshot| snapshot.stall_limit).min();
        let must_abort = limit.is_some_and(|limit| longest.min(quiet) >= limit);
        let calls_flow = quiet < settings.stall_period() / 2;
        if !must_abort && !self.is_due(longest, calls_flow, settings.stall_time) {
            return Ok(None);
        }
        let (lanes, sites) = (unbalanced_lanes(w, &ranks, stop)?, sites(w, &ranks, stop)?);
        if stop() {
            return Ok(None);
        }
        let job = JobSnapshot { longest, quiet, calls_flow, ranks, lanes, sites };
        let report = stall_report::write(w.shape(), &job);
        if must_abort {
            return Ok(Some(report));
        }
        report!(warn, "{report}");
        self.last_report = Some((clock::now(), longest));
        Ok(None)
    }

    /// Returns true if a report should be logged. A job in which nothing moves is reported once in
    /// each stall time. While calls flow, the same wait is reported again only when it has lasted
    /// twice as long.
    fn is_due(&self, longest: Duration, calls_flow: bool, stall_time: Duration) -> bool {
        let is_due_again = |(time, before): (Instant, Duration)| {
            let is_same_wait = longest > clock::since(time);
            clock::since(time) >= stall_time / 4 * 3
                && !(calls_flow && is_same_wait && longest < 2 * before)
        };
        longest >= stall_time && self.last_report.is_none_or(is_due_again)
    }
}

/// Asks all ranks where each handler that a snapshot names was sent from. Only the sender's knows.
fn sites(
    w: &Worker,
    ranks: &[Option<RankSnapshot>],
    stop: &dyn Fn() -> bool,
) -> Result<BTreeMap<usize, String>> {
    let threads = ranks.iter().flatten().flat_map(|snapshot| &snapshot.threads);
    let handlers: BTreeSet<_> = threads.filter_map(|thread| thread.handler).collect();
    let handlers = Vec::from_iter(handlers);
    let asked = (0..ranks.len()).filter(|&rank| ranks[rank].is_some() && !handlers.is_empty());
    let ask = |rank| w.call(watcher_of(w, rank), snapshot::sites, handlers.clone());
    Ok(wait_for_replies(w, asked.map(ask).collect(), stop)?
        .into_iter()
        .flatten()
        .flatten()
        .collect())
}

/// Fetches the counts of the lanes between ranks whose totals differ, by sender and target.
fn unbalanced_lanes(
    w: &Worker,
    ranks: &[Option<RankSnapshot>],
    stop: &dyn Fn() -> bool,
) -> Result<BTreeMap<(usize, usize), CallCounts>> {
    // The counts of single lanes would be too many, so they are fetched only where totals differ.
    let pairs = unbalanced_pairs(ranks);
    let ask = |&(rank, peer): &(usize, usize)| {
        let with_rank = |w: &Worker, rank: usize| -> Vec<_> {
            snapshot::lanes(w).filter(|&((_, peer), _)| w.shape().locate(peer).0 == rank).collect()
        };
        w.call(watcher_of(w, rank), with_rank, peer)
    };
    let ends = wait_for_replies(w, pairs.iter().map(ask).collect(), stop)?;
    let mut lanes = BTreeMap::<_, CallCounts>::new();
    if ends.iter().all(Option::is_some) {
        for ((thread, peer), counts) in ends.into_iter().flatten().flatten() {
            lanes.entry((thread, peer)).or_default().sent = counts.sent;
            lanes.entry((peer, thread)).or_default().run = counts.run;
        }
    }
    Ok(lanes)
}

/// Returns some pairs of ranks of which one has sent more than the other has run, each in both orders.
fn unbalanced_pairs(ranks: &[Option<RankSnapshot>]) -> BTreeSet<(usize, usize)> {
    let answered =
        ranks.iter().enumerate().filter_map(|(rank, snapshot)| Some((rank, snapshot.as_ref()?)));
    let sent = answered.flat_map(|(from, snapshot)| {
        snapshot.traffic.iter().map(move |(&to, counts)| (from, to, counts.sent))
    });
    let is_unbalanced = |&(from, to, sent): &(usize, usize, u64)| {
        let run = |target: &RankSnapshot| target.traffic.get(&from).map_or(0, |counts| counts.run);
        ranks[to].as_ref().is_some_and(|target| run(target) < sent)
    };
    sent.filter(is_unbalanced).take(MAX_LINES).flat_map(|(a, b, _)| [(a, b), (b, a)]).collect()
}

/// Waits for `replies`, and returns their values, with `None` for each that failed or came too late.
fn wait_for_replies<R: 'static>(
    w: &Worker,
    replies: Vec<Reply<R>>,
    stop: &dyn Fn() -> bool,
) -> Result<Vec<Option<R>>> {
    let limit = clock::now() + REPLY_TIMEOUT;
    w.wait(Awaited::Time(limit), || {
        replies.iter().all(Reply::is_ready) || clock::now() >= limit || stop()
    })?;
    Ok(replies.into_iter().map(|reply| reply.is_ready().then(|| reply.wait().ok())?).collect())
}
