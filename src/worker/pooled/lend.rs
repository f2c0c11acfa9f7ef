//! The sender's side: buffers wait in the dock until their target has fetched them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::outgoing::{Cargo, Outgoing};
use crate::error::{Error, ErrorKind};
use crate::gpu::{Kind, Loan, Place, PoolBuffer, Stock};
use crate::platform::blocking_pool::run_blocking;
use crate::protocol::codec::CodecError;
use crate::protocol::frame::StateKey;
use crate::sys::sync::lock;
use crate::worker::arg::sealed;
use crate::worker::call::Pace;
use crate::worker::cargo::{Output, Source};
use crate::worker::dispatch::Stateless;
use crate::worker::loans::Loans;
use crate::worker::route::Bound;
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

impl Worker {
    pub(in crate::worker) fn window_is_full(&self, to: usize) -> bool {
        lock(&self.0.rank.dock.outgoing).count_on((self.index(), to)) >= WINDOW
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
            let id = lock(&self.0.rank.dock.outgoing).add(loan, (self.index(), to));
            Notice { id, place, len, was_busy }
        };
        let notices: Vec<_> = loans.into_iter().map(dock).collect();
        // No handler runs from here to the call, so nothing can come between the two.
        let expect = |w: &Worker, _: &mut (), notices| w.expect(notices);
        self.send_in::<Stateless, Vec<Notice>, _>(
            to,
            StateKey::PRELUDE,
            expect,
            notices,
            Pace::Spill,
        );
        self.with_outbox(|outbox| {
            // The notice ends its frame, and the call has the next to itself.
            outbox.seal(to, Bound::SpillLimit);
            outbox.cut_short(to);
        });
    }

    /// Takes buffers out of this rank's dock, if all of them rest there and are of that pool.
    pub(super) fn undock_all(&self, ids: &[u64], stock: &Arc<Stock>) -> Option<Vec<Loan>> {
        let outgoing = &mut *lock(&self.0.rank.dock.outgoing);
        let all_rest = ids.iter().all(|&id| outgoing.rests_in(id, stock));
        all_rest.then(|| ids.iter().map(|&id| self.undock(outgoing, id)).collect())?
    }

    fn undock(&self, outgoing: &mut Outgoing, id: u64) -> Option<Loan> {
        let (cargo, (sender, _)) = outgoing.remove(id)?;
        self.0.rank.local.doorbell(sender).ring();
        match cargo {
            Cargo::InPool(loan) => Arc::into_inner(loan),
            Cargo::Spilled(..) => None,
        }
    }

    /// Moves one sent buffer of this pool to host memory, if there is one. Returns whether it did.
    pub(super) async fn spill(&self, stock: &Arc<Stock>) -> bool {
        let (outgoing, limit) = (&self.0.rank.dock.outgoing, self.0.rank.settings.spill_limit);
        let Some((id, loan)) = lock(outgoing).start_spill(stock, limit) else { return false };
        let copy = run_blocking(move || {
            let mut bytes = vec![0; loan.len];
            loan.memory().download(&mut bytes).map(|()| bytes)
        });
        // The fetch will meet the same failure, and has a caller to tell.
        let Ok(Ok(bytes)) = copy.await else { return false };
        let freed = lock(outgoing).finish_spill(id, stock.gpu, bytes);
        freed.is_some()
    }

    /// Lets a buffer in the dock of `rank` go back to its pool. A second time does nothing.
    pub(super) fn dismiss(&self, rank: usize, id: u64) {
        let give_back = |w: &Worker, id: u64| {
            let loan = w.undock(&mut lock(&w.0.rank.dock.outgoing), id);
            // Freeing may wait for every kernel on the GPU, which a service thread must not.
            if let Some(loan) = loan.filter(Loan::is_freed_on_drop) {
                drop(w.spawn(async move |_| run_blocking(move || drop(loan)).await));
            }
        };
        self.send(self.service_of(rank), give_back, id);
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
