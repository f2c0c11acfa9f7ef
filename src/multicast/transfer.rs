//! The transfer of one message: the actions of its [`Relay`] become one-sided copies and calls.
//!
//! Each member exposes its buffer, so blocks arrive in place and are relayed from there.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_channel::mpsc;
use futures_lite::StreamExt;

use super::config::GroupSpec;
use super::table::{self, TransferEvent};
use crate::call::with_ticks;
use crate::error::{Error, ErrorKind, Result, WireError};
use crate::log::report;
use crate::memory::Buffer;
use crate::platform::clock::StallTimer;
use crate::protocol::multicast::{Action, Relay};
use crate::worker::Worker;

/// How often a member that waits calls its peer. A device notices a dead link only when it sends.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(500);

/// Does this member's part in one message. Returns the buffer when it has received and relayed all
/// its blocks.
pub(super) async fn transfer(
    w: &Worker,
    spec: &GroupSpec,
    position: usize,
    message: u64,
    buffer: Buffer<u8>,
    mut events: mpsc::UnboundedReceiver<TransferEvent>,
) -> Result<Buffer<u8>> {
    let (id, len) = (spec.id, buffer.len());
    let send_event = |to: usize, event| {
        let push = |w: &Worker, (id, message, event): (u64, u64, TransferEvent)| {
            table::push_event(w, id, message, event)
        };
        w.send(w.service_of(spec.ranks[to]), push, (id, message, event));
    };
    let mut relay =
        Relay::new(spec.schedule, spec.ranks.len(), len.div_ceil(spec.block_bytes), position);
    let exposed = w.expose(buffer)?;
    let mut regions = BTreeMap::new();
    loop {
        while let Some(action) = relay.poll_action() {
            match action {
                Action::Ready { to } => {
                    exposed.lease_to(w, spec.ranks[to]);
                    send_event(
                        to,
                        TransferEvent::Ready { from: position, region: exposed.region() },
                    );
                }
                Action::Send { to, block } => {
                    // Earlier events leave first, since a copy inside the host occupies this thread.
                    w.flush();
                    let start = block * spec.block_bytes;
                    let range = start..len.min(start.saturating_add(spec.block_bytes));
                    exposed.copy_to(w, range, regions[&to]).then(move |w, copied| {
                        let error = copied.err().as_ref().map(WireError::from);
                        table::push_event(w, id, message, TransferEvent::Sent { to, block, error });
                    });
                }
            }
        }
        let Some(awaited) = relay.awaited() else { return exposed.release(w).await };
        let event = with_keepalive(w, id, events.next(), || Some(spec.ranks[awaited])).await;
        match event.ok_or_else(|| table::why_ended(w, id))? {
            TransferEvent::Ready { from, region } => {
                regions.insert(from, region);
                relay.handle_ready(from);
            }
            TransferEvent::Received { from, block } => {
                report!(
                    trace,
                    group = id,
                    message_number = message,
                    block,
                    from = spec.ranks[from],
                    "received a block"
                );
                relay.handle_received(from, block);
            }
            TransferEvent::Sent { to, block, error: None } => {
                report!(
                    trace,
                    group = id,
                    message_number = message,
                    block,
                    to = spec.ranks[to],
                    "sent a block"
                );
                send_event(to, TransferEvent::Received { from: position, block });
                relay.handle_sent(to);
            }
            // A region error means that the target's group has ended. The reason is on its way.
            TransferEvent::Sent { error: Some(error), .. } => match Error::from(error) {
                error if error.kind() == ErrorKind::Region => {}
                error => return Err(error),
            },
        }
    }
}

/// Awaits `future`, and meanwhile sends keepalives to the rank that `awaited` names, if any. It also
/// reports a stall, since the watcher does not know that rank.
pub(super) async fn with_keepalive<T>(
    w: &Worker,
    id: u64,
    future: impl Future<Output = T>,
    awaited: impl Fn() -> Option<usize>,
) -> T {
    let mut stall_timer = StallTimer::start(w.shared().settings.stall_time);
    let tick = || {
        let Some(rank) = awaited() else { return };
        w.send(w.service_of(rank), table::on_keepalive, id);
        if let Some(waited) = stall_timer.take_due() {
            report!(
                warn,
                "a multicast on rank {} has waited {waited:.1?} for rank {rank}. The root must send, and every other member receive.",
                w.rank()
            );
        }
    };
    with_ticks(w, future, KEEPALIVE_INTERVAL, tick).await
}
