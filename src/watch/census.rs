//! What a watcher can tell of its rank's threads without their help.

use std::collections::BTreeMap;
use std::panic::Location;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::observer::{self, Ages};
use crate::lane::Handler;
use crate::metrics::{Awaited, CollectiveInfo, Running, Waiting};
use crate::sys::process::host_name;
use crate::sys::sync::lock;
use crate::worker::Worker;

#[derive(Serialize, Deserialize)]
pub(super) struct Census {
    pub host: String,
    pub threads: Vec<Status>,
    /// By rank: all the calls sent to it, and all its calls that have run here.
    pub traffic: BTreeMap<usize, Counts>,
    /// The longest that any thread has been in one wait, collective, handler or loop of polls.
    pub longest: Duration,
    /// How long no call has run here, and no collective has begun.
    pub quiet: Duration,
    pub stall_limit: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Counts {
    pub sent: u64,
    pub run: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Status {
    pub id: usize,
    /// It completes "worker 3: ...".
    pub doing: String,
    /// The id of the handler that `doing` names.
    pub handler: Option<usize>,
    pub waited: Option<Duration>,
    pub attendance: Attendance,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Attendance {
    InNoCollective,
    /// Only the team's first member in the rank that is inside lists the members.
    Inside {
        name: String,
        team: u64,
        members: Members,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Members {
    Everyone,
    Listed(Vec<usize>),
    ListedAbove,
}

pub(super) fn take(w: &Worker) -> Census {
    let (shape, seen, mut teams) = (w.shape(), observer::last(), Vec::new());
    let mut traffic = BTreeMap::<_, Counts>::new();
    for ((_, peer), counts) in lanes(w) {
        let total = traffic.entry(shape.locate(peer).0).or_default();
        (total.sent, total.run) = (total.sent + counts.sent, total.run + counts.run);
    }
    Census {
        host: host_name(),
        threads: (seen.threads.iter().enumerate())
            .filter_map(|(index, &ages)| status(w, index, ages, &mut teams))
            .collect(),
        traffic,
        longest: seen.longest(),
        quiet: seen.quiet,
        stall_limit: w.shared().settings.stall_limit,
    }
}

/// Where the program, in this rank, has sent each of these handlers from.
pub(super) fn sites(_: &Worker, handlers: Vec<usize>) -> Vec<(usize, String)> {
    let sources = file!().strip_suffix("watch/census.rs").expect("that is this file");
    let site = |id| Handler::site(id).filter(|site| !site.file().starts_with(sources));
    handlers.into_iter().filter_map(|id| Some((id, file_and_line(site(id)?)))).collect()
}

fn file_and_line(site: &Location<'_>) -> String {
    format!("{}:{}", site.file(), site.line())
}

/// For each of the rank's threads and each thread that it has dealt with: the two ids, and what the
/// first has sent to the second and has run for it.
pub(super) fn lanes(w: &Worker) -> impl Iterator<Item = ((usize, usize), Counts)> {
    let shape = w.shape();
    let of_thread = move |index: usize| {
        let activity = &w.shared().metrics[index];
        (0..shape.callable()).map(move |peer| {
            let counts = Counts { sent: activity.sent[peer].get(), run: activity.run[peer].get() };
            ((shape.id(w.rank(), index), peer), counts)
        })
    };
    (0..=shape.workers).flat_map(of_thread).filter(|(_, counts)| *counts != Counts::default())
}

/// `None` for a service thread with nothing to do.
fn status(w: &Worker, index: usize, ages: Ages, teams: &mut Vec<u64>) -> Option<Status> {
    let (shape, activity) = (w.shape(), &w.shared().metrics[index]);
    let meeting =
        lock(&activity.status.collective).clone().filter(|_| activity.status.is_in_collective());
    let attendance = meeting.as_ref().map_or(Attendance::InNoCollective, |meeting| {
        let members = match &meeting.members {
            None => Members::Everyone,
            Some(_) if teams.contains(&meeting.team) => Members::ListedAbove,
            Some(members) => Members::Listed(members.to_vec()),
        };
        teams.push(meeting.team);
        Attendance::Inside { name: meeting.name.to_owned(), team: meeting.team, members }
    });
    // A handler that has only just begun says less than the wait that it is run from.
    let waiting = *lock(&activity.status.waiting);
    let is_brief = ages.running.is_none_or(|age| age.is_zero());
    let is_waiting = ages.collective.or(ages.wait).is_some();
    let running = activity.status.running().filter(|_| !(is_brief && is_waiting));
    let (doing, handler, waited) = match (running, &meeting, waiting) {
        (Some(Running::Handler { id, caller }), ..) => {
            let doing = format!("running {} for {}", Handler::name(id), shape.name(caller));
            (doing, Some(id), ages.running)
        }
        (Some(Running::Task), ..) => ("running a local task".to_owned(), None, ages.running),
        (Some(Running::Callback), ..) => ("running a callback".to_owned(), None, ages.running),
        (None, Some(meeting), _) => {
            let (doing, handler) = describe_collective(meeting, waiting);
            (doing, handler, ages.collective)
        }
        (None, None, _) if ages.polling.is_some_and(|age| !age.is_zero()) => {
            ("polling, with no call coming or going".to_owned(), None, ages.polling)
        }
        (None, None, Some(waiting)) => {
            let (what, handler) = describe_wait(w, waiting)?;
            (format!("waiting {what}"), handler, ages.wait)
        }
        (None, None, None) if index == shape.workers => return None,
        (None, None, None) if !activity.status.is_entered() => {
            ("not in Runtime::run or attach".to_owned(), None, None)
        }
        (None, None, None) => {
            ("in the program's own code, or busy with calls".to_owned(), None, None)
        }
    };
    Some(Status { id: shape.id(w.rank(), index), doing, handler, waited, attendance })
}

/// What a worker in a collective does, and the id of the handler that the words name.
fn describe_collective(
    meeting: &CollectiveInfo,
    waiting: Option<Waiting>,
) -> (String, Option<usize>) {
    let site = meeting.site.map_or(String::new(), |site| format!(" at {}", file_and_line(site)));
    let (detail, handler) = match waiting {
        Some(waiting @ Waiting { awaited: Awaited::Tasks, .. }) => {
            let (tasks, handler) = describe_tasks(waiting);
            (format!(", {tasks}"), handler)
        }
        Some(Waiting { awaited: Awaited::Time(_), .. }) => {
            (", for calls to finish".to_owned(), None)
        }
        _ => (String::new(), None),
    };
    (format!("waiting in {}{site}{detail}", meeting.name), handler)
}

fn describe_tasks(Waiting { tasks, suspended, .. }: Waiting) -> (String, Option<usize>) {
    let one = suspended.map_or(String::new(), |id| format!(", such as {}", Handler::name(id)));
    (format!("for {tasks} async handlers or tasks{one}"), suspended)
}

fn describe_wait(w: &Worker, waiting: Waiting) -> Option<(String, Option<usize>)> {
    let name = |id| w.shape().name(id);
    let what = match waiting.awaited {
        Awaited::Calls if waiting.tasks == 0 => return None,
        Awaited::Calls | Awaited::Tasks => return Some(describe_tasks(waiting)),
        Awaited::Reply { from: Some(from), .. } => format!("for a reply from {}", name(from)),
        Awaited::Reply { from: None, .. } => "for a local task or a countdown".to_owned(),
        Awaited::Time(_) => "for a reply, in another executor".to_owned(),
        Awaited::Condition => "for the condition of wait_until".to_owned(),
        Awaited::Future { .. } => "for the future of block_on".to_owned(),
        Awaited::Lane(to) => format!("for room on the lane to {}", name(to)),
        Awaited::InFlight => "for earlier calls to many, puts and gets to finish".to_owned(),
        Awaited::Collective(what, Some(peer)) => format!("for {} in {what}", name(peer)),
        Awaited::Collective(what, None) => format!("for the other workers in {what}"),
    };
    Some((what, None))
}
