//! The words of a stall report.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::snapshot::{CallCounts, Participation, RankSnapshot, TeamMembers, ThreadSnapshot};
use crate::protocol::shape::Shape;
use crate::units::Size;

/// The most lines in each part of a report, and the most ranges in a list.
pub(super) const MAX_LINES: usize = 24;

/// What a stall query has found.
pub(super) struct JobSnapshot {
    /// The longest that any thread has been in one wait, collective, handler or loop of polls.
    pub longest: Duration,
    /// How long no call has run anywhere.
    pub quiet: Duration,
    /// True if some call has run lately.
    pub calls_flow: bool,
    /// Each rank's snapshot, or `None` if it did not answer.
    pub ranks: Vec<Option<RankSnapshot>>,
    /// The counts of the lanes that may have calls outstanding, by sender and target.
    pub lanes: BTreeMap<(usize, usize), CallCounts>,
    /// Where handlers were sent from, by their ids.
    pub sites: BTreeMap<usize, String>,
}

/// Returns the text of a report.
pub(super) fn write(shape: Shape, job: &JobSnapshot) -> String {
    let JobSnapshot { longest, quiet, ranks, .. } = job;
    let threads: Vec<_> = ranks.iter().flatten().flat_map(|snapshot| &snapshot.threads).collect();
    let parts = [
        silent_rank_lines(ranks),
        absent_member_lines(shape, &threads),
        thread_lines(shape, job, &threads),
        lane_lines(shape, &job.lanes),
        routed_lines(shape, ranks),
    ];
    let mut report = if job.calls_flow {
        format!(
            "stall report: a wait has lasted {longest:.1?}. Calls still flow, so it may be rightful"
        )
    } else {
        format!("stall report: a wait has made no progress for {:.1?}", longest.min(quiet))
    };
    for mut lines in parts {
        if lines.len() > MAX_LINES {
            let more = lines.drain(MAX_LINES..).len();
            lines.push(format!("and {more} more such lines"));
        }
        lines.iter().for_each(|line| report.extend(["\n  ", line]));
    }
    report
}

/// Returns a line that lists the ranks that did not answer, if there are any.
fn silent_rank_lines(ranks: &[Option<RankSnapshot>]) -> Vec<String> {
    let silent: Vec<_> = (0..ranks.len()).filter(|&rank| ranks[rank].is_none()).collect();
    let line =
        || format!("no answer from {}: stopped, swapping, or cut off", list("rank", &silent));
    (!silent.is_empty()).then(line).into_iter().collect()
}

/// Returns a line for each collective that workers wait in, with the members that are not in it.
fn absent_member_lines(shape: Shape, threads: &[&ThreadSnapshot]) -> Vec<String> {
    let mut collectives = BTreeMap::new();
    for thread in threads {
        match &thread.participation {
            Participation::Inside { members: TeamMembers::ListedAbove, .. } => {}
            Participation::Inside { name, team, members } => {
                collectives.insert((name, team), members);
            }
            _ => {}
        }
    }
    let by_id =
        BTreeMap::from_iter(threads.iter().map(|thread| (thread.id, &thread.participation)));
    let line = |((name, team), members): ((&String, &u64), &TeamMembers)| {
        let is_absent = |id: &usize| match by_id.get(id) {
            None => false,
            Some(Participation::Outside) => true,
            Some(Participation::Inside { name: theirs, team: on, .. }) => {
                (theirs, on) != (name, team)
            }
        };
        let mut absent: Vec<_> = match members {
            TeamMembers::Listed(members) => members.iter().copied().filter(is_absent).collect(),
            _ => (0..shape.size()).filter(is_absent).collect(),
        };
        absent.sort_unstable();
        let on = match members {
            TeamMembers::Listed(members) => format!(" on the team of {}", list("worker", members)),
            _ => String::new(),
        };
        (!absent.is_empty()).then(|| format!("not entered {name}{on}: {}", list("worker", &absent)))
    };
    collectives.into_iter().filter_map(line).collect()
}

/// Returns lines that say what the threads do. Threads that do the same share a line. The rarest
/// come first, as they are the likely cause.
fn thread_lines(shape: Shape, job: &JobSnapshot, threads: &[&ThreadSnapshot]) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<&ThreadSnapshot>>::new();
    for thread in threads {
        // Workers are of the kind 0, and each later index is a kind of its own.
        let kind = shape.locate(thread.id).1.saturating_sub(shape.workers - 1);
        groups.entry((kind, &thread.description)).or_default().push(thread);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    let only_waits = |thread: &ThreadSnapshot| thread.waited.is_some() && thread.handler.is_none();
    groups.sort_by_key(|(_, group)| (group.len(), only_waits(group[0]), group[0].id));
    let line = |((_, description), group): ((usize, &String), Vec<&ThreadSnapshot>)| {
        let rank_of = |thread: &&ThreadSnapshot| shape.locate(thread.id).0;
        let who = match &group[..] {
            [only] => {
                let host = job.ranks[rank_of(only)].as_ref().map_or("", |snapshot| &snapshot.host);
                format!("{} on {host}", shape.name(only.id))
            }
            [first, ..] if first.id >= shape.size() => {
                let ranks: Vec<_> = group.iter().map(rank_of).collect();
                let who =
                    if first.id < shape.callable() { "the service threads" } else { "clients" };
                format!("{who} of {}", list("rank", &ranks))
            }
            _ => list("worker", &group.iter().map(|thread| thread.id).collect::<Vec<_>>()),
        };
        let site = group[0].handler.and_then(|id| job.sites.get(&id));
        let site = site.map_or(String::new(), |site| format!(", sent at {site}"));
        match group.iter().filter_map(|thread| thread.waited).max() {
            Some(waited) => format!("{who}: {description}{site} ({waited:.1?})"),
            None => format!("{who}: {description}{site}"),
        }
    };
    groups.into_iter().map(line).collect()
}

/// Returns a line for each lane on which more calls were sent than have run.
fn lane_lines(shape: Shape, lanes: &BTreeMap<(usize, usize), CallCounts>) -> Vec<String> {
    let line = |(&(from, to), &CallCounts { sent, run }): (&(usize, usize), &CallCounts)| {
        let (from, to) = (shape.name(from), shape.name(to));
        (run < sent).then(|| format!("lane from {from} to {to}: {sent} calls sent, {run} run"))
    };
    lanes.iter().filter_map(line).collect()
}

/// Returns lines on the calls of a routed job that have not run: their total, and where most wait.
fn routed_lines(shape: Shape, ranks: &[Option<RankSnapshot>]) -> Vec<String> {
    let answered = || ranks.iter().flatten();
    let (sent, run) = answered().fold((0, 0), |(sent, run), RankSnapshot { routed, .. }| {
        (sent + routed.sent, run + routed.run)
    });
    let total = (run < sent && ranks.iter().all(Option::is_some))
        .then(|| format!("routed lanes: {sent} calls sent, {run} run"));
    let mut unread = Vec::from_iter(answered().flat_map(|snapshot| &snapshot.unread));
    unread.sort_by_key(|&&(id, bytes)| (Reverse(bytes), id));
    let line = |&(id, bytes)| format!("{} has {} of calls to read", shape.name(id), Size(bytes));
    total.into_iter().chain(unread.into_iter().map(line)).collect()
}

/// Formats `numbers` as ranges, such as "workers 0-2, 7".
fn list(noun: &str, numbers: &[usize]) -> String {
    let mut ranges = numbers.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    let shown: Vec<_> = ranges.by_ref().take(MAX_LINES).collect();
    let plural = if numbers.len() == 1 { "" } else { "s" };
    let rest = ranges.next().map_or(String::new(), |_| format!(", ... ({} in all)", numbers.len()));
    format!("{noun}{plural} {}{rest}", shown.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_barrier(id: usize) -> ThreadSnapshot {
        let participation = Participation::Inside {
            name: "barrier".to_owned(),
            team: 0,
            members: TeamMembers::Everyone,
        };
        let waited = Some(Duration::from_secs(60 + id as u64 % 2));
        ThreadSnapshot {
            id,
            description: "waiting in barrier".to_owned(),
            handler: None,
            waited,
            participation,
        }
    }

    fn report(ranks: usize, thread: impl Fn(usize) -> ThreadSnapshot) -> String {
        let minute = Duration::from_secs(60);
        let snapshot = |rank: usize| RankSnapshot {
            host: format!("node{rank}"),
            threads: vec![thread(2 * rank), thread(2 * rank + 1)],
            traffic: BTreeMap::new(),
            routed: CallCounts::default(),
            unread: Vec::from_iter((rank == 1).then_some((2, 2048))),
            longest: minute,
            quiet: minute,
            stall_limit: None,
        };
        let snapshots: Vec<_> =
            (0..ranks).map(|rank| (rank != 3).then(|| snapshot(rank))).collect();
        let lanes =
            [((0, 2), CallCounts { sent: 9, run: 4 }), ((2, 0), CallCounts { sent: 1, run: 1 })];
        let job = JobSnapshot {
            longest: minute,
            quiet: minute,
            calls_flow: false,
            ranks: snapshots,
            lanes: lanes.into(),
            sites: BTreeMap::new(),
        };
        write(Shape { ranks, workers: 2 }, &job)
    }

    fn elsewhere(id: usize, description: String) -> ThreadSnapshot {
        ThreadSnapshot {
            id,
            description,
            handler: None,
            waited: None,
            participation: Participation::Outside,
        }
    }

    #[test]
    fn the_outlier_comes_first() {
        let thread =
            |id| if id == 2 { elsewhere(id, "computing".to_owned()) } else { in_barrier(id) };
        let expected = "stall report: a wait has made no progress for 60.0s
  no answer from rank 3: stopped, swapping, or cut off
  not entered barrier: worker 2
  worker 2 (rank 1) on node1: computing
  workers 0-1, 3-5: waiting in barrier (61.0s)
  lane from worker 0 (rank 0) to worker 2 (rank 1): 9 calls sent, 4 run
  worker 2 (rank 1) has 2 KiB of calls to read";
        assert_eq!(report(4, thread), expected);
    }

    #[test]
    fn a_large_job_gets_a_short_report() {
        let thread =
            |id| if id % 2 == 0 { elsewhere(id, format!("step {id}")) } else { in_barrier(id) };
        let report = report(5000, thread);
        assert!(report.len() < 3000 && report.contains("(4999 in all)"), "{report}");
    }
}
