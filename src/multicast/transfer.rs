//! Carrying one message: the state machine's actions become one-sided copies and calls.
//!
//! Each member exposes its buffer, so blocks land in place and are relayed from there.

use std::collections::HashMap;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures_channel::mpsc;
use futures_lite::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};

use super::group::Plan;
use super::member;
use crate::call::Reply;
use crate::error::{Result, WireError};
use crate::log::report;
use crate::memory::Buffer;
use crate::protocol::multicast::{Action, Relay};
use crate::rma::Region;
use crate::worker::Worker;

/// A device notices a dead link only when it sends, so a member that waits calls its peer this often.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

/// Members are named by their position in the schedule.
#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    Ready { from: usize, place: Region<u8> },
    Landed { from: usize, block: usize },
    Sent { to: usize, block: usize, fault: Option<WireError> },
}

/// Returns the buffer when this member has received and relayed all its blocks.
pub(super) async fn carry(
    w: &Worker,
    plan: &Plan,
    me: usize,
    message: u64,
    buffer: Buffer<u8>,
    mut events: mpsc::UnboundedReceiver<Event>,
) -> Result<Buffer<u8>> {
    let (id, len) = (plan.id, buffer.len());
    let tell = |to: usize, event| {
        let pass = |w: &Worker, (id, message, event): (u64, u64, Event)| {
            member::pass(w, id, message, event)
        };
        w.send(w.service_of(plan.ranks[to]), pass, (id, message, event));
    };
    let mut relay = Relay::new(plan.schedule, plan.ranks.len(), len.div_ceil(plan.block_bytes), me);
    let exposed = w.expose(buffer)?;
    let mut places = HashMap::new();
    loop {
        while let Some(action) = relay.poll_action() {
            match action {
                Action::Ready { to } => {
                    exposed.lease_to(w, plan.ranks[to]);
                    tell(to, Event::Ready { from: me, place: exposed.region() });
                }
                Action::Send { to, block } => {
                    // A copy inside the host takes this thread a while.
                    w.flush();
                    let start = block * plan.block_bytes;
                    exposed
                        .copy_to(
                            w,
                            start..len.min(start.saturating_add(plan.block_bytes)),
                            places[&to],
                        )
                        .then(move |w, copied| {
                            member::pass(
                                w,
                                id,
                                message,
                                Event::Sent {
                                    to,
                                    block,
                                    fault: copied.err().as_ref().map(WireError::from),
                                },
                            );
                        });
                }
            }
        }
        let Some(awaited) = relay.awaited() else { return exposed.release(w).await };
        match heed(w, id, events.next(), || Some(plan.ranks[awaited]))
            .await
            .ok_or_else(|| member::why_ended(id))?
        {
            Event::Ready { from, place } => {
                places.insert(from, place);
                relay.handle_ready(from);
            }
            Event::Landed { from, block } => {
                report!(
                    trace,
                    group = id,
                    message_number = message,
                    block,
                    from = plan.ranks[from],
                    "received a block"
                );
                relay.handle_received(from, block);
            }
            Event::Sent { to, block, fault: None } => {
                report!(
                    trace,
                    group = id,
                    message_number = message,
                    block,
                    to = plan.ranks[to],
                    "sent a block"
                );
                tell(to, Event::Landed { from: me, block });
                relay.handle_sent(to);
            }
            // The target has closed its region, so the news of why is on its way.
            Event::Sent { fault: Some(fault), .. } => match crate::Error::from(fault) {
                error if error.kind() == crate::ErrorKind::Region => {}
                error => return Err(error),
            },
        }
    }
}

/// Awaits `future`, and meanwhile probes the rank that it depends on. It reports a stall
/// itself, since only it knows that rank.
pub(super) async fn heed<T>(
    w: &Worker,
    id: u64,
    future: impl Future<Output = T>,
    awaited: impl Fn() -> Option<usize>,
) -> T {
    let watch = async {
        let (start, stall_time, mut reports) = (Instant::now(), w.shared().settings.stall_time, 1);
        loop {
            let _expired = Reply::timer(w, PROBE_INTERVAL).await;
            let Some(rank) = awaited() else { continue };
            w.send(w.service_of(rank), member::answer_probe, id);
            if start.elapsed() >= stall_time * reports {
                reports += 1;
                let waited = start.elapsed();
                report!(
                    warn,
                    "a multicast on rank {} has waited {waited:.1?} for rank {rank}. The root must send, and every other member receive.",
                    w.rank()
                );
            }
        }
    };
    pin!(future).or(watch).await
}
