//! What a watcher can tell of its rank's threads without their help.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::sys::sync::lock;
use crate::worker::{Awaited, Handler, Waiting, Worker};

#[derive(Serialize, Deserialize)]
pub(super) struct Census {
    pub host: String,
    pub threads: Vec<Status>,
    /// By rank: all the calls sent to it, and all its calls that have run here.
    pub traffic: BTreeMap<usize, Counts>,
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
    pub waited: Option<Duration>,
    pub attendance: Attendance,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Attendance {
    InNoCollective,
    /// It is awake, so which one is not known.
    InSomeCollective,
    /// Only the team's first waiting member in the rank lists the members.
    Waiting {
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
    let (shape, mut teams) = (w.shape(), Vec::new());
    let mut traffic = BTreeMap::<_, Counts>::new();
    for ((_, peer), counts) in lanes(w) {
        let total = traffic.entry(shape.locate(peer).0).or_default();
        (total.sent, total.run) = (total.sent + counts.sent, total.run + counts.run);
    }
    Census {
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        threads: (0..=shape.workers).filter_map(|index| status(w, index, &mut teams)).collect(),
        traffic,
    }
}

/// For each of the rank's threads and each thread that it has dealt with: the two ids, and what the
/// first has sent to the second and has run for it.
pub(super) fn lanes(w: &Worker) -> impl Iterator<Item = ((usize, usize), Counts)> {
    let shape = w.shape();
    let of_thread = move |index: usize| {
        let activity = &w.home().activities[index];
        (0..shape.callable()).map(move |peer| {
            let counts = Counts { sent: activity.sent[peer].get(), run: activity.run[peer].get() };
            ((shape.id(w.rank(), index), peer), counts)
        })
    };
    (0..=shape.workers).flat_map(of_thread).filter(|(_, counts)| *counts != Counts::default())
}

/// `None` for a service thread with nothing to do.
fn status(w: &Worker, index: usize, teams: &mut Vec<u64>) -> Option<Status> {
    let (shape, activity) = (w.shape(), &w.home().activities[index]);
    let waiting = lock(&activity.waiting).clone();
    let attendance = match waiting.as_ref().and_then(|waiting| waiting.meeting.as_ref()) {
        Some(meeting) => {
            let members = match &meeting.members {
                None => Members::Everyone,
                Some(_) if teams.contains(&meeting.team) => Members::ListedAbove,
                Some(members) => Members::Listed(members.to_vec()),
            };
            teams.push(meeting.team);
            Attendance::Waiting { name: meeting.name.to_owned(), team: meeting.team, members }
        }
        None if activity.is_in_collective() => Attendance::InSomeCollective,
        None => Attendance::InNoCollective,
    };
    let (doing, waited) = match (activity.running(), &waiting) {
        (Some((handler, caller)), _) => {
            (format!("running {} for {}", Handler::name(handler), shape.name(caller)), None)
        }
        (None, Some(waiting)) => {
            let is_timed = !matches!(waiting.awaited, Awaited::Time(_) | Awaited::Calls);
            (describe(w, waiting)?, is_timed.then(|| waiting.since.elapsed()))
        }
        (None, None) if index == shape.workers => return None,
        (None, None) if !activity.is_occupied() => {
            ("not in Runtime::run or attach".to_owned(), None)
        }
        (None, None) if activity.is_in_collective() => ("busy in a collective".to_owned(), None),
        (None, None) => ("in the program's own code, or busy with calls".to_owned(), None),
    };
    Some(Status { id: shape.id(w.rank(), index), doing, waited, attendance })
}

fn describe(w: &Worker, Waiting { awaited, meeting, tasks, .. }: &Waiting) -> Option<String> {
    let name = |id| w.shape().name(id);
    let what = match (*awaited, meeting) {
        (Awaited::Calls, _) if *tasks == 0 => return None,
        (Awaited::Calls | Awaited::Tasks, _) => format!("for {tasks} async handlers or tasks"),
        (Awaited::Time(_), Some(meeting)) => format!("in {}, for calls to finish", meeting.name),
        (_, Some(meeting)) => format!("in {}", meeting.name),
        (Awaited::Reply(Some(from)), _) => format!("for a reply from {}", name(from)),
        (Awaited::Reply(None), _) => "for a local task or a countdown".to_owned(),
        (Awaited::Time(_), _) => "for a reply, in another executor".to_owned(),
        (Awaited::Condition, _) => "for the condition of wait_until".to_owned(),
        (Awaited::Future, _) => "for the future of block_on".to_owned(),
        (Awaited::Lane(to), _) => format!("for room on the lane to {}", name(to)),
        (Awaited::Window, _) => "for earlier calls to many, puts and gets to finish".to_owned(),
        (Awaited::Collective(what, Some(peer)), _) => format!("for {} in {what}", name(peer)),
        (Awaited::Collective(what, None), _) => format!("for the other workers in {what}"),
    };
    Some(format!("waiting {what}"))
}
