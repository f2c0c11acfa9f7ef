//! The sender's side: buffers wait in the dock until their target has fetched them.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};
use crate::gpu::{Kind, Loan, Place, PoolBuffer, Stock};
use crate::protocol::codec::CodecError;
use crate::protocol::frame::StateKey;
use crate::sys::sync::lock;
use crate::worker::arg::sealed;
use crate::worker::call::Pace;
use crate::worker::cargo::{Output, Source};
use crate::worker::dispatch::Stateless;
use crate::worker::loans::Loans;
use crate::worker::{Awaited, Value, Worker};

/// A lane is full for pool buffers when so many wait to be fetched.
const WINDOW: usize = 4;

/// Tells the target of a buffer in its sender's dock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Notice {
    pub id: u64,
    pub place: Place,
    pub len: usize,
    /// GPU work was pending on it.
    pub was_busy: bool,
}

/// The sender's index, and the target's id.
type Lane = (usize, usize);

#[derive(Default)]
pub(super) struct Outgoing {
    loans: HashMap<u64, (Arc<Loan>, Lane)>,
    by_lane: HashMap<Lane, usize>,
    last_id: u64,
}

impl Worker {
    pub(in crate::worker) fn window_is_full(&self, to: usize) -> bool {
        let outgoing = lock(&self.0.rank.dock.outgoing);
        outgoing.by_lane.get(&(self.index(), to)).is_some_and(|&count| count >= WINDOW)
    }

    pub(in crate::worker) fn announce(&self, to: usize, loans: Vec<Loan>, pace: Pace) {
        // Inside a `Serialize`, the call is about to be refused.
        if self.0.seat.outbox.is_inside() {
            return;
        }
        let has_room = || !self.window_is_full(to);
        if pace == Pace::Wait
            && self.may_wait()
            && !has_room()
            && self.wait(Awaited::Lane(to), has_room).is_err()
        {
            self.leave_if_job_failed();
        }
        let dock = |loan: Loan| {
            let (place, len) = (loan.stock.place, loan.len);
            let was_busy = !loan.memory().pending().is_empty();
            let (outgoing, lane) = (&mut *lock(&self.0.rank.dock.outgoing), (self.index(), to));
            outgoing.last_id += 1;
            outgoing.loans.insert(outgoing.last_id, (Arc::new(loan), lane));
            *outgoing.by_lane.entry(lane).or_default() += 1;
            Notice { id: outgoing.last_id, place, len, was_busy }
        };
        let notices: Vec<_> = loans.into_iter().map(dock).collect();
        // No handler runs from here to the call, so nothing can come between the two.
        let expect = |w: &Worker, _: &mut (), notices| w.expect(notices);
        self.send_in::<Stateless, Vec<Notice>, _>(to, StateKey::NONE, expect, notices, Pace::Spill);
        self.with_outbox(|outbox| {
            // The notice ends its frame, and the call has the next to itself.
            outbox.seal(to);
            outbox.cut_short(to);
        });
    }

    /// A buffer in this rank's dock.
    pub(super) fn docked(&self, id: u64) -> Result<Arc<Loan>, Error> {
        let loan = lock(&self.0.rank.dock.outgoing).loans.get(&id).map(|(loan, _)| loan.clone());
        loan.ok_or_else(|| Error::new(ErrorKind::Failed, "a pool buffer left before its transfer"))
    }

    /// Takes a buffer out of this rank's dock, if it is still there.
    pub(super) fn undock(&self, id: u64) -> Option<Loan> {
        let mut outgoing = lock(&self.0.rank.dock.outgoing);
        let (loan, lane) = outgoing.loans.remove(&id)?;
        *outgoing.by_lane.get_mut(&lane).expect("it was counted") -= 1;
        drop(outgoing);
        self.0.rank.station.bell(lane.0).ring();
        Arc::into_inner(loan)
    }

    /// As `undock`, only if the buffer is of this pool.
    pub(super) fn undock_if_of(&self, id: u64, stock: &Arc<Stock>) -> Option<Loan> {
        let is_of = self.docked(id).is_ok_and(|loan| Arc::ptr_eq(&loan.stock, stock));
        is_of.then(|| self.undock(id))?
    }

    /// Lets a buffer in the dock of `rank` go back to its pool. A second time does nothing.
    pub(super) fn dismiss(&self, rank: usize, id: u64) {
        self.send(self.service_of(rank), |w, id: u64| drop(w.undock(id)), id);
        self.flush();
    }
}

impl<K: Kind> sealed::Arg for PoolBuffer<K> {
    const IS_POOLED: bool = true;

    fn lend(&mut self, loans: &mut Loans) {
        loans.0.extend(self.loan.take());
    }
}

impl<K: Kind> Value for PoolBuffer<K> {
    const HAS_BUFFERS: bool = true;

    fn pack(self, _: &mut Output<'_>) -> Result<(), CodecError> {
        let message = "a pool buffer moves to one target: call each with a buffer of its own";
        self.loan.map_or(Ok(()), |_| Err(CodecError::wrap(Error::new(ErrorKind::Usage, message))))
    }

    fn unpack(_: &mut &[u8], source: Source<'_>) -> Result<Self, CodecError> {
        let landed = source.attached.landed.borrow_mut().0.pop_front();
        let loan = landed.ok_or_else(|| CodecError::new("its pool buffer is missing"))?;
        loan.map(Self::new).map_err(CodecError::wrap)
    }
}
