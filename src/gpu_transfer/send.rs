//! The sender's side: buffers wait in the dock until their target has fetched them.

use super::receive::expect;
use super::state::{Notice, dock};
use crate::call::{Arg, Prelude, Stateless, Value, arrives_as_itself, sealed, send_in};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Kind, Loan, PoolBuffer};
use crate::lane::{DecodeContext, Encoder, PreludeItems};
use crate::metrics::Awaited;
use crate::protocol::codec::CodecError;
use crate::protocol::frame::StateKey;
use crate::sys::sync::lock;
use crate::worker::{Backpressure, Worker};

/// A lane is full for pool buffers when so many wait to be fetched.
const WINDOW: usize = 4;

pub(super) fn window_is_full(w: &Worker, to: usize) -> bool {
    lock(&dock(w).outgoing).count_on((w.index(), to)) >= WINDOW
}

pub(super) fn announce(w: &Worker, to: usize, loans: PreludeItems, backpressure: Backpressure) {
    // Inside a `Serialize`, the call is about to be refused.
    if w.is_encoding() {
        return;
    }
    let has_room = || !window_is_full(w, to);
    if backpressure == Backpressure::Wait
        && w.may_wait()
        && !has_room()
        && w.wait(Awaited::Lane(to), has_room).is_err()
    {
        w.unwind_if_job_failed();
    }
    let add = |loan: Loan| {
        let (place, len) = (loan.stock.place, loan.len);
        let was_busy = !loan.memory().pending().is_empty();
        let id = lock(&dock(w).outgoing).add(loan, (w.index(), to));
        Notice { id, place, len, was_busy }
    };
    let notices: Vec<_> = loans
        .into_iter()
        .map(|loan| add(*loan.downcast().expect("only pool buffers have preludes")))
        .collect();
    // No handler runs from here to the call, so nothing can come between the two.
    let prelude = |w: &Worker, _: &mut (), notices| expect(w, notices);
    send_in::<Stateless, Vec<Notice>, _>(
        w,
        to,
        StateKey::PRELUDE,
        prelude,
        notices,
        Backpressure::Queue,
    );
    w.seal_prelude(to);
}

impl<K: Kind> sealed::Arg for PoolBuffer<K> {
    const PRELUDE: Option<Prelude> = Some(Prelude { send: announce, is_full: window_is_full });

    fn take_prelude_items(&mut self, items: &mut PreludeItems) {
        items.extend(self.loan.take().map(|loan| Box::new(loan) as _));
    }
}

arrives_as_itself!(<K: Kind> PoolBuffer<K>);

impl<K: Kind> Value for PoolBuffer<K> {
    const HAS_BUFFERS: bool = true;

    fn pack(self, _: &mut Encoder<'_>) -> Result<(), CodecError> {
        let message = "a pool buffer moves to one target: call each with a buffer of its own";
        self.loan.map_or(Ok(()), |_| Err(CodecError::wrap(Error::new(ErrorKind::Usage, message))))
    }

    fn unpack(_: &mut &[u8], source: DecodeContext<'_>) -> Result<Self, CodecError> {
        let landed = source
            .attachments
            .prelude
            .borrow_mut()
            .pop_front()
            .and_then(|item| item.downcast::<Result<Loan>>().ok());
        let loan = landed.ok_or_else(|| CodecError::new("its pool buffer is missing"))?;
        loan.map(Self::new).map_err(CodecError::wrap)
    }
}
