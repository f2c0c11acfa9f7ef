//! The sender's side: buffers wait in the transfer table until their target has fetched them.

use super::receive::on_ready_to_send;
use super::state::{ReadyToSend, transfers};
use crate::call::{Arg, Prelude, Stateless, Value, arrives_as_itself, sealed, send_in};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Kind, PoolBuffer, PoolGuard};
use crate::lane::{DecodeContext, Encoder, PreludeItems};
use crate::metrics::Awaited;
use crate::protocol::codec::CodecError;
use crate::protocol::frame::StateKey;
use crate::sys::sync::lock;
use crate::worker::{Backpressure, Worker};

/// The number of unfetched buffers at which a lane is full for further pool buffers.
const MAX_OUTGOING_PER_LANE: usize = 4;

fn lane_is_full(w: &Worker, to: usize) -> bool {
    lock(&transfers(w).outgoing).count_on((w.index(), to)) >= MAX_OUTGOING_PER_LANE
}

/// Moves a call's buffers into the transfer table, and sends the prelude that announces them.
fn send_ready_to_send(w: &Worker, to: usize, guards: PreludeItems, backpressure: Backpressure) {
    // Inside a `Serialize`, the call is about to be refused.
    if w.is_encoding() {
        return;
    }
    let has_room = || !lane_is_full(w, to);
    if backpressure == Backpressure::Wait
        && w.may_wait()
        && !has_room()
        && w.wait(Awaited::Lane(to), has_room).is_err()
    {
        w.unwind_if_job_failed();
    }
    let add = |guard: PoolGuard| {
        let (location, len) = (guard.pool.location, guard.len);
        let was_busy = !matches!(guard.memory().is_idle(), Ok(true));
        let id = lock(&transfers(w).outgoing).add(guard, (w.index(), to));
        ReadyToSend { id, location, len, was_busy }
    };
    let requests: Vec<_> = guards
        .into_iter()
        .map(|guard| add(*guard.downcast().expect("only pool buffers have preludes")))
        .collect();
    // No handler runs from here to the call, so nothing can come between the prelude and the call.
    let prelude = |w: &Worker, _: &mut (), requests| on_ready_to_send(w, requests);
    send_in::<Stateless, Vec<ReadyToSend>, _>(
        w,
        to,
        StateKey::PRELUDE,
        prelude,
        requests,
        Backpressure::Queue,
    );
    w.seal_prelude(to);
}

impl<K: Kind> sealed::Arg for PoolBuffer<K> {
    const PRELUDE: Option<Prelude> =
        Some(Prelude { send: send_ready_to_send, is_full: lane_is_full });

    fn take_prelude_items(&mut self, items: &mut PreludeItems) {
        items.extend(self.guard.take().map(|guard| Box::new(guard) as _));
    }
}

arrives_as_itself!(<K: Kind> PoolBuffer<K>);

impl<K: Kind> Value for PoolBuffer<K> {
    const HAS_BUFFERS: bool = true;

    fn pack(self, _: &mut Encoder<'_>) -> Result<(), CodecError> {
        let message = "a pool buffer moves to one target: call each with a buffer of its own";
        self.guard.map_or(Ok(()), |_| Err(CodecError::wrap(Error::new(ErrorKind::Usage, message))))
    }

    fn unpack(_: &mut &[u8], source: DecodeContext<'_>) -> Result<Self, CodecError> {
        let received = source
            .attachments
            .prelude
            .borrow_mut()
            .pop_front()
            .and_then(|item| item.downcast::<Result<PoolGuard>>().ok());
        let guard = received.ok_or_else(|| CodecError::new("its pool buffer is missing"))?;
        guard.map(Self::new).map_err(CodecError::wrap)
    }
}
