//! A worker's part in a nonblocking collective: handing it to the service thread, and awaiting it.
//!
//! A member that has entered a blocking collective in its place exchanges no message with it. So while
//! one lasts, its worker now and then asks its peers in the butterfly what they are doing. If only
//! some members have started it, two such peers differ.

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_channel::oneshot;
use serde::{Deserialize, Serialize};

use super::channel::{Channel, Key};
use super::guard::fail_collectives;
use super::history::history;
use super::operation::Operation;
use super::service::{Request, submit};
use super::team::Team;
use crate::call::{Reply, spawn_fallible, with_ticks};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::platform::clock::StallTimer;
use crate::protocol::butterfly::Butterfly;
use crate::sys::sync::lock;
use crate::worker::Worker;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// What a body had done on a team when it started a collective.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Probe {
    operation: Operation,
    team: u64,
    /// The numbers of the team's earlier nonblocking and blocking collectives.
    started: u64,
    entered: u64,
}

/// Starts `collective` on the service thread.
#[track_caller]
pub(super) fn start<R: Send + 'static>(
    w: &Worker,
    team: &Team,
    operation: Operation,
    collective: impl AsyncFnOnce(Channel<'_>) -> Result<R> + Send + 'static,
) -> Reply<R> {
    if let Err(error) = team.check_member(w) {
        return Reply::ready(w, Err(error));
    }
    let (sender, receiver) = oneshot::channel();
    let state = team.state(w);
    let (started, entered) = (state.started.fetch_add(1, Relaxed), state.entered.load(Relaxed));
    let probe = Probe { operation, team: team.id().0, started, entered };
    submit(
        w,
        Request {
            key: Key { worker: w.id(), team: probe.team, sequence: started },
            team: team.clone(),
            operation,
            run: Box::new(|channel| {
                Box::pin(async move { drop(sender.send(collective(channel).await)) })
            }),
        },
    );
    let mut watch = watcher(w, team.clone(), probe);
    spawn_fallible(w, async move |w| {
        let result = with_ticks(w, receiver, PROBE_INTERVAL, || watch(w)).await;
        let stopped = || Error::new(ErrorKind::Failed, "the job failed during a collective");
        result.unwrap_or_else(|_| Err(w.shared().local.failure().cloned().unwrap_or_else(stopped)))
    })
}

/// Returns what a worker does at intervals while its collective lasts. That also reports a stall, since
/// the watcher sees only a task.
#[track_caller]
fn watcher(w: &Worker, team: Team, probe: Probe) -> impl FnMut(&Worker) + use<> {
    // Tasks and handlers start theirs in no fixed order with the bodies' blocking collectives.
    let is_of_body = w.metrics().status.running().is_none();
    let (site, mut stall_timer) =
        (Location::caller(), StallTimer::start(w.shared().settings.stall_time));
    move |w| {
        let steps = Butterfly::new(team.size(), team.index()).steps();
        for peer in steps.map(|step| team.member(step.peer)) {
            if is_of_body && !w.is_full(peer) {
                w.send(peer, on_probe, probe);
            }
        }
        if let Some(waited) = stall_timer.take_due() {
            report!(
                warn,
                "the nonblocking {} that {} started at {site} has lasted {waited:.1?}. Every member must start it, on the same team.",
                probe.operation.name(),
                w.name(),
            );
        }
    }
}

/// Fails all collectives if this worker has entered a blocking one where the caller has started one.
fn on_probe(w: &Worker, probe: Probe) {
    let status = &w.metrics().status;
    w.metrics().keepalives.add(1);
    let inside = lock(&status.collective).clone().filter(|_| status.is_in_collective());
    let (Some(inside), Some(state)) = (inside, history(w).team_state(probe.team)) else { return };
    // The probe of a caller that has left a collective of all workers is held back by its epoch.
    let is_of_all = inside.members.as_ref().is_none_or(|members| members.len() == w.size());
    let is_in_its_place = match inside.team == probe.team {
        true => is_of_all || state.entered.load(Relaxed) > probe.entered,
        false => [Operation::Barrier, Operation::EndOfBody, Operation::IntoInner]
            .map(Operation::name)
            .contains(&inside.name),
    };
    if is_in_its_place && state.started.load(Relaxed) <= probe.started && !w.has_tasks() {
        let message = format!(
            "{} entered {}, but {} started a nonblocking {}. All must enter and start the same \
             collectives in the same order, so no later collective can run.",
            w.name(),
            inside.name,
            w.shape().name(w.caller()),
            probe.operation.name(),
        );
        if !w.is_mailbox_closed() {
            fail_collectives(w, Error::new(ErrorKind::Mismatch, message));
        }
    }
}
