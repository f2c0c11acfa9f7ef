//! Gathering a stall report: the lowest rank that answers asks all the others.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::census::{self, Census, Counts};
use super::stall_report::{self, MOST_LINES};
use super::watcher_of;
use crate::error::Result;
use crate::log::report;
use crate::worker::{Awaited, Reply, Worker};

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

pub(super) fn conduct(w: &Worker, stop: &dyn Fn() -> bool) -> Result<()> {
    let ask = |rank| w.call(watcher_of(w, rank), |w, ()| census::take(w), ());
    let ranks = answers(w, (0..w.ranks()).map(ask).collect(), stop)?;

    // The counts of single lanes would be too many, so they are fetched only where totals differ.
    let pairs = uneven_pairs(&ranks);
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
    if !stop() {
        let stall_time = w.home().settings.stall_time;
        report!(warn, "{}", stall_report::write(w.shape(), stall_time, &ranks, &lanes));
    }
    Ok(())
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
    sent.filter(is_uneven).take(MOST_LINES).flat_map(|(a, b, _)| [(a, b), (b, a)]).collect()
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
