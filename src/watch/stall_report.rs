//! The words of a stall report.

use std::collections::BTreeMap;
use std::time::Duration;

use super::census::{Attendance, Census, Counts, Members, Status};
use crate::protocol::shape::Shape;

/// In each part of the report.
pub(super) const MAX_LINES: usize = 24;

/// What an inquiry has found.
pub(super) struct Findings {
    /// The longest that any thread has been in one wait, collective, handler or loop of polls.
    pub longest: Duration,
    /// How long no call has run anywhere.
    pub quiet: Duration,
    pub calls_flow: bool,
    /// `None` for each that did not answer.
    pub ranks: Vec<Option<Census>>,
    /// By sender and target.
    pub lanes: BTreeMap<(usize, usize), Counts>,
    /// Where handlers were sent from, by their ids.
    pub sites: BTreeMap<usize, String>,
}

pub(super) fn write(shape: Shape, findings: &Findings) -> String {
    let Findings { longest, quiet, ranks, .. } = findings;
    let threads: Vec<_> = ranks.iter().flatten().flat_map(|census| &census.threads).collect();
    let parts = [
        silent(ranks),
        absent(shape, &threads),
        doings(shape, findings, &threads),
        uneven(shape, &findings.lanes),
    ];
    let mut report = if findings.calls_flow {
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

fn silent(ranks: &[Option<Census>]) -> Vec<String> {
    let silent: Vec<_> = (0..ranks.len()).filter(|&rank| ranks[rank].is_none()).collect();
    let line =
        || format!("no answer from {}: stopped, swapping, or cut off", list("rank", &silent));
    (!silent.is_empty()).then(line).into_iter().collect()
}

/// For each collective that workers wait in, the members that are not in it.
fn absent(shape: Shape, threads: &[&Status]) -> Vec<String> {
    let mut meetings = BTreeMap::new();
    for thread in threads {
        match &thread.attendance {
            Attendance::Inside { members: Members::ListedAbove, .. } => {}
            Attendance::Inside { name, team, members } => {
                meetings.insert((name, team), members);
            }
            _ => {}
        }
    }
    let line = |((name, team), members): ((&String, &u64), &Members)| {
        let is_absent = |thread: &&&Status| {
            let is_member = match members {
                Members::Listed(members) => members.contains(&thread.id),
                _ => thread.id < shape.size(),
            };
            is_member
                && match &thread.attendance {
                    Attendance::InNoCollective => true,
                    Attendance::Inside { name: theirs, team: on, .. } => {
                        (theirs, on) != (name, team)
                    }
                }
        };
        let absent: Vec<_> = threads.iter().filter(is_absent).map(|thread| thread.id).collect();
        let on = match members {
            Members::Listed(members) => format!(" on the team of {}", list("worker", members)),
            _ => String::new(),
        };
        (!absent.is_empty()).then(|| format!("not entered {name}{on}: {}", list("worker", &absent)))
    };
    meetings.into_iter().filter_map(line).collect()
}

/// Threads that do the same share a line. The rarest come first, as they are the likely cause.
fn doings(shape: Shape, findings: &Findings, threads: &[&Status]) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<&Status>>::new();
    for thread in threads {
        groups.entry((thread.id >= shape.size(), &thread.doing)).or_default().push(thread);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    let only_waits = |thread: &Status| thread.waited.is_some() && thread.handler.is_none();
    groups.sort_by_key(|(_, group)| (group.len(), only_waits(group[0]), group[0].id));
    let line = |((are_services, doing), group): ((bool, &String), Vec<&Status>)| {
        let rank_of = |thread: &&Status| shape.locate(thread.id).0;
        let who = match &group[..] {
            [only] => {
                let host = findings.ranks[rank_of(only)].as_ref().map_or("", |census| &census.host);
                format!("{} on {host}", shape.name(only.id))
            }
            _ if are_services => {
                let ranks: Vec<_> = group.iter().map(rank_of).collect();
                format!("the service threads of {}", list("rank", &ranks))
            }
            _ => list("worker", &group.iter().map(|thread| thread.id).collect::<Vec<_>>()),
        };
        let site = group[0].handler.and_then(|id| findings.sites.get(&id));
        let site = site.map_or(String::new(), |site| format!(", sent at {site}"));
        match group.iter().filter_map(|thread| thread.waited).max() {
            Some(waited) => format!("{who}: {doing}{site} ({waited:.1?})"),
            None => format!("{who}: {doing}{site}"),
        }
    };
    groups.into_iter().map(line).collect()
}

fn uneven(shape: Shape, lanes: &BTreeMap<(usize, usize), Counts>) -> Vec<String> {
    let line = |(&(from, to), &Counts { sent, run }): (&(usize, usize), &Counts)| {
        let (from, to) = (shape.name(from), shape.name(to));
        (run < sent).then(|| format!("lane from {from} to {to}: {sent} calls sent, {run} run"))
    };
    lanes.iter().filter_map(line).collect()
}

/// Such as "workers 0-2, 7".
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

    fn in_barrier(id: usize) -> Status {
        let attendance =
            Attendance::Inside { name: "barrier".to_owned(), team: 0, members: Members::Everyone };
        let waited = Some(Duration::from_secs(60 + id as u64 % 2));
        Status { id, doing: "waiting in barrier".to_owned(), handler: None, waited, attendance }
    }

    fn report(ranks: usize, status: impl Fn(usize) -> Status) -> String {
        let minute = Duration::from_secs(60);
        let census = |rank: usize| Census {
            host: format!("node{rank}"),
            threads: vec![status(2 * rank), status(2 * rank + 1)],
            traffic: BTreeMap::new(),
            longest: minute,
            quiet: minute,
            stall_limit: None,
        };
        let answers: Vec<_> = (0..ranks).map(|rank| (rank != 3).then(|| census(rank))).collect();
        let lanes = [((0, 2), Counts { sent: 9, run: 4 }), ((2, 0), Counts { sent: 1, run: 1 })];
        let findings = Findings {
            longest: minute,
            quiet: minute,
            calls_flow: false,
            ranks: answers,
            lanes: lanes.into(),
            sites: BTreeMap::new(),
        };
        write(Shape { ranks, workers: 2 }, &findings)
    }

    fn elsewhere(id: usize, doing: String) -> Status {
        Status { id, doing, handler: None, waited: None, attendance: Attendance::InNoCollective }
    }

    #[test]
    fn the_odd_one_out_comes_first() {
        let status =
            |id| if id == 2 { elsewhere(id, "computing".to_owned()) } else { in_barrier(id) };
        let expected = "stall report: a wait has made no progress for 60.0s
  no answer from rank 3: stopped, swapping, or cut off
  not entered barrier: worker 2
  worker 2 (rank 1) on node1: computing
  workers 0-1, 3-5: waiting in barrier (61.0s)
  lane from worker 0 (rank 0) to worker 2 (rank 1): 9 calls sent, 4 run";
        assert_eq!(report(4, status), expected);
    }

    #[test]
    fn a_large_job_gets_a_short_report() {
        let status =
            |id| if id % 2 == 0 { elsewhere(id, format!("step {id}")) } else { in_barrier(id) };
        let report = report(5000, status);
        assert!(report.len() < 3000 && report.contains("(4999 in all)"), "{report}");
    }
}
