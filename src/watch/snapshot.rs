//! Snapshots: what a watcher can tell of its rank's threads without their help.

use std::collections::BTreeMap;
use std::panic::Location;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::observer::{self, Ages};
use crate::lane::Handler;
use crate::metrics::{Awaited, CollectiveInfo, Running, Waiting};
use crate::platform::host::host_name;
use crate::sys::sync::lock;
use crate::worker::Worker;

/// One rank's answer to a stall query.
#[derive(Serialize, Deserialize)]
pub(super) struct RankSnapshot {
    pub host: String,
    pub threads: Vec<ThreadSnapshot>,
    /// The totals for each peer rank: the calls sent to it, and its calls that have run here.
    pub traffic: BTreeMap<usize, CallCounts>,
    /// The totals of a routed job, which counts no lane apart.
    pub routed: CallCounts,
    /// The threads that have routed calls which they have not begun to read, with the bytes.
    pub unread: Vec<(usize, usize)>,
    /// The longest that any thread has been in one wait, collective, handler or loop of polls.
    pub longest: Duration,
    /// How long no call has run here, and no collective has begun.
    pub quiet: Duration,
    pub stall_limit: Option<Duration>,
}

/// The counts of calls sent and of calls run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CallCounts {
    pub sent: u64,
    pub run: u64,
}

/// What one thread is doing.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ThreadSnapshot {
    pub id: usize,
    /// The words that complete the line "worker 3: ...".
    pub description: String,
    /// The id of the handler that `description` names.
    pub handler: Option<usize>,
    /// How long the thread has been doing this, if it can be a stall.
    pub waited: Option<Duration>,
    pub participation: Participation,
}

/// The collective that a thread is in, if any.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Participation {
    Outside,
    Inside { name: String, team: u64, members: TeamMembers },
}

/// The members of a collective's team.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum TeamMembers {
    Everyone,
    Listed(Vec<usize>),
    /// An earlier thread of the same snapshot lists the members.
    ListedAbove,
}

/// Takes a snapshot of this rank. Its ages are those of the observer's last sample.
pub(super) fn take(w: &Worker) -> RankSnapshot {
    let (shape, observation, mut teams) = (w.shape(), observer::last(w), Vec::new());
    let mut traffic = BTreeMap::<_, CallCounts>::new();
    for ((_, peer), counts) in lanes(w) {
        let total = traffic.entry(shape.locate(peer).0).or_default();
        (total.sent, total.run) = (total.sent + counts.sent, total.run + counts.run);
    }
    let callers = || w.shared().metrics[..shape.callers_per_rank()].iter();
    let unread = |index| (shape.id(w.rank(), index), w.shared().local.unread_bytes(index));
    RankSnapshot {
        routed: CallCounts {
            sent: callers().map(|metrics| metrics.sent.others.get()).sum(),
            run: callers().map(|metrics| metrics.run.others.get()).sum(),
        },
        unread: (0..=shape.workers).map(unread).filter(|&(_, bytes)| bytes > 0).collect(),
        host: host_name(),
        threads: (observation.threads.iter().enumerate())
            .filter_map(|(index, &ages)| thread_snapshot(w, index, ages, &mut teams))
            .collect(),
        traffic,
        longest: observation.longest(),
        quiet: observation.quiet,
        stall_limit: w.shared().settings.stall_limit,
    }
}

/// Returns where this rank's program has sent each of `handlers` from. The library's own sites are
/// left out.
pub(super) fn sites(_: &Worker, handlers: Vec<usize>) -> Vec<(usize, String)> {
    let sources = file!().strip_suffix("watch/snapshot.rs").expect("that is this file");
    let site = |id| Handler::site(id).filter(|site| !site.file().starts_with(sources));
    handlers.into_iter().filter_map(|id| Some((id, file_and_line(site(id)?)))).collect()
}

fn file_and_line(site: &Location<'_>) -> String {
    format!("{}:{}", site.file(), site.line())
}

/// Returns the counts of this rank's used lanes. Each has the ids of a thread here and of its peer,
/// and the calls that the thread has sent to the peer and has run for it.
pub(super) fn lanes(w: &Worker) -> impl Iterator<Item = ((usize, usize), CallCounts)> {
    let shape = w.shape();
    let of_thread = move |index: usize| {
        let metrics = &w.shared().metrics[index];
        (0..shape.callers().min(metrics.sent.by_thread.len())).map(move |peer| {
            let counts =
                CallCounts { sent: metrics.sent[peer].get(), run: metrics.run[peer].get() };
            ((shape.id(w.rank(), index), peer), counts)
        })
    };
    (0..shape.callers_per_rank())
        .flat_map(of_thread)
        .filter(|(_, counts)| *counts != CallCounts::default())
}

/// Describes the thread `index`, or returns `None` for a background thread with nothing to do.
/// `teams` holds the teams whose members the snapshot has listed so far.
fn thread_snapshot(
    w: &Worker,
    index: usize,
    ages: Ages,
    teams: &mut Vec<u64>,
) -> Option<ThreadSnapshot> {
    let (shape, metrics) = (w.shape(), &w.shared().metrics[index]);
    let collective =
        lock(&metrics.status.collective).clone().filter(|_| metrics.status.is_in_collective());
    let participation = collective.as_ref().map_or(Participation::Outside, |collective| {
        let members = match &collective.members {
            None => TeamMembers::Everyone,
            Some(_) if teams.contains(&collective.team) => TeamMembers::ListedAbove,
            Some(members) => TeamMembers::Listed(members.to_vec()),
        };
        teams.push(collective.team);
        Participation::Inside { name: collective.name.to_owned(), team: collective.team, members }
    });
    // A handler that has only just begun says less than the wait that it is run from.
    let waiting = *lock(&metrics.status.waiting);
    let is_brief = ages.running.is_none_or(|age| age.is_zero());
    let is_waiting = ages.collective.or(ages.wait).is_some();
    let running = metrics.status.running().filter(|_| !(is_brief && is_waiting));
    let (description, handler, waited) = match (running, &collective, waiting) {
        (Some(Running::Handler { id, caller }), ..) => {
            let description = format!("running {} for {}", Handler::name(id), shape.name(caller));
            (description, Some(id), ages.running)
        }
        (Some(Running::Task), ..) => ("running a local task".to_owned(), None, ages.running),
        (Some(Running::Callback), ..) => ("running a callback".to_owned(), None, ages.running),
        (None, Some(collective), _) => {
            let (description, handler) = describe_collective(collective, waiting);
            (description, handler, ages.collective)
        }
        (None, None, _) if ages.polling.is_some_and(|age| !age.is_zero()) => {
            ("polling, with no call coming or going".to_owned(), None, ages.polling)
        }
        (None, None, Some(waiting)) => {
            let (what, handler) = describe_wait(w, waiting)?;
            (format!("waiting {what}"), handler, ages.wait)
        }
        (None, None, None) if index >= shape.workers => return None,
        (None, None, None) if !metrics.status.is_entered() => {
            ("not in Runtime::run or attach".to_owned(), None, None)
        }
        (None, None, None) => {
            ("in the program's own code, or busy with calls".to_owned(), None, None)
        }
    };
    Some(ThreadSnapshot {
        id: shape.id(w.rank(), index),
        description,
        handler,
        waited,
        participation,
    })
}

/// Returns the words for a worker in a collective, and the id of the handler that the words name.
fn describe_collective(
    collective: &CollectiveInfo,
    waiting: Option<Waiting>,
) -> (String, Option<usize>) {
    let site = collective.site.map_or(String::new(), |site| format!(" at {}", file_and_line(site)));
    let (detail, handler) = match waiting {
        Some(waiting @ Waiting { tasks: 1.., .. }) => {
            let (tasks, handler) = describe_tasks(waiting);
            (format!(", {tasks}"), handler)
        }
        Some(Waiting { awaited: Awaited::Time(_), .. }) => {
            (", for calls to finish".to_owned(), None)
        }
        _ => (String::new(), None),
    };
    (format!("waiting in {}{site}{detail}", collective.name), handler)
}

fn describe_tasks(Waiting { tasks, suspended, .. }: Waiting) -> (String, Option<usize>) {
    let one = suspended.map_or(String::new(), |id| format!(", such as {}", Handler::name(id)));
    (format!("for {tasks} async handlers or tasks{one}"), suspended)
}

/// Returns the words that follow "waiting", and the id of the handler that they name. Returns `None`
/// for an idle service thread.
fn describe_wait(w: &Worker, waiting: Waiting) -> Option<(String, Option<usize>)> {
    let name = |id| w.shape().name(id);
    let what = match waiting.awaited {
        Awaited::Calls if waiting.tasks == 0 => return None,
        Awaited::Calls => return Some(describe_tasks(waiting)),
        Awaited::Reply { from: Some(from), .. } => format!("for a reply from {}", name(from)),
        Awaited::Reply { from: None, .. } => "for a local task or a countdown".to_owned(),
        Awaited::Time(_) => "for a reply, in another executor".to_owned(),
        Awaited::Offload => "for the closure of offload".to_owned(),
        Awaited::Condition => "for the condition of wait_until".to_owned(),
        Awaited::Future { .. } => "for the future of block_on".to_owned(),
        Awaited::Lane(to) => format!("for room on the lane to {}", name(to)),
        Awaited::InFlight => "for earlier calls to many, puts and gets to finish".to_owned(),
        Awaited::Collective(what, Some(peer)) => format!("for {} in {what}", name(peer)),
        Awaited::Collective(what, None) => format!("for the other workers in {what}"),
    };
    Some((what, None))
}
