//! The inside of a pool: growing, lending and taking back.

use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{self, Poll, Wake, Waker};
use std::{fmt, mem};

use serde::{Deserialize, Serialize};

use super::shelf::{Open, Shelf, Slot, Waiter, open};
use super::{Gpu, PoolStats, pinned_budget};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::platform::blocking_pool::run_detached;
use crate::sys::cuda::Memory;
use crate::units::Size;

/// Where a pool's buffers lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    Device,
    Pinned,
}

impl Place {
    pub(crate) fn name(self) -> &'static str {
        ["device", "pinned"][self as usize]
    }
}

pub(crate) struct Stock {
    pub gpu: Gpu,
    pub place: Place,
    pub buffer_bytes: usize,
    pub most: usize,
    shelf: Mutex<Shelf>,
    /// For the budget, when it has more room.
    nudge: Waker,
}

struct Nudge(Weak<Stock>);

impl Wake for Nudge {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|stock| open(&stock.shelf).wake_all());
    }
}

impl Stock {
    pub fn new(gpu: Gpu, place: Place, buffer_bytes: usize, most: usize) -> Arc<Self> {
        Arc::new_cyclic(|stock| {
            let nudge = Arc::new(Nudge(stock.clone())).into();
            Self { gpu, place, buffer_bytes, most, shelf: Mutex::default(), nudge }
        })
    }

    /// Gives `wanted` buffers, from one up to `most`, all in one turn: two takers that each got a
    /// part could wait for each other.
    pub fn request(self: &Arc<Self>, wanted: usize) -> Request {
        Request { stock: self.clone(), wanted, ticket: None }
    }

    /// The quick way to a buffer that is free.
    pub fn take_free(self: &Arc<Self>) -> Option<Loan> {
        let slot = open(&self.shelf).free.pop()?;
        Some(self.lend(slot))
    }

    fn lend(self: &Arc<Self>, slot: Slot) -> Loan {
        Loan { slot: Some(slot), stock: self.clone(), len: self.buffer_bytes }
    }

    /// Adds a buffer, unless the pool has its most. Returns whether it did.
    pub fn grow(self: &Arc<Self>) -> Result<bool> {
        let mut shelf = open(&self.shelf);
        if shelf.total == self.most {
            return Ok(false);
        }
        shelf.total += 1;
        drop(shelf);
        let slot = self.allocate();
        let mut shelf = open(&self.shelf);
        shelf.refusal = slot.as_ref().err().cloned();
        shelf.total -= usize::from(slot.is_err());
        self.shelve(shelf, slot?);
        Ok(true)
    }

    fn allocate(&self) -> Result<Slot> {
        let (budget, allocate): (_, fn(_, _) -> _) = match self.place {
            Place::Device => (self.gpu.budget(), Memory::on_device),
            Place::Pinned => (pinned_budget(), Memory::pinned),
        };
        let reservation = budget.reserve_or_wake(self.buffer_bytes, Some(&self.nudge))?;
        // The driver may refuse what the budget allows.
        budget.wake_on_free(&self.nudge);
        let memory = allocate(self.gpu.device(), self.buffer_bytes)?;
        Ok(Slot { memory, _allocation: reservation.commit() })
    }

    /// Takes an idle buffer back.
    fn shelve(&self, mut shelf: Open<'_>, slot: Slot) {
        if shelf.is_closed {
            shelf.total -= 1;
            drop(shelf);
        } else {
            shelf.offer(slot);
        }
    }

    fn take_back(self: &Arc<Self>, slot: Slot) {
        let is_idle = slot.is_idle();
        let mut shelf = open(&self.shelf);
        if is_idle || shelf.is_closed {
            return self.shelve(shelf, slot);
        }
        shelf.busy.push(slot);
        self.watch_busy(&mut shelf);
    }

    /// Sees to it that those in line get the busy buffers as soon as their work ends.
    fn watch_busy(self: &Arc<Self>, shelf: &mut Shelf) {
        if !shelf.line.iter().any(Waiter::is_needy) {
            return;
        }
        shelf.watched += shelf.busy.len();
        for mut slot in shelf.busy.drain(..) {
            let stock = self.clone();
            let watch = move || {
                if let Err(error) = slot.memory.synchronize() {
                    report!(warn, "{error}");
                }
                let mut shelf = open(&stock.shelf);
                shelf.watched -= 1;
                stock.shelve(shelf, slot);
            };
            run_detached(watch);
        }
    }

    pub fn trim(&self, keep: usize) -> usize {
        let mut shelf = open(&self.shelf);
        shelf.sweep();
        let keep = keep.min(shelf.free.len());
        let surplus = shelf.free.split_off(keep);
        let freed = surplus.len();
        shelf.freeing += freed;
        drop((shelf, surplus));
        // Counted until their budget is back, so that a request meanwhile waits and does not fail.
        let mut shelf = open(&self.shelf);
        shelf.freeing -= freed;
        shelf.total -= freed;
        shelf.wake_all();
        freed
    }

    pub fn close(&self) {
        let mut shelf = open(&self.shelf);
        shelf.is_closed = true;
        shelf.wake_all();
        let mut unused = mem::take(&mut shelf.free);
        unused.append(&mut shelf.busy);
        shelf.line.iter_mut().for_each(|waiter| unused.append(&mut waiter.granted));
        shelf.total -= unused.len();
        drop(shelf);
    }

    pub fn stats(&self) -> PoolStats {
        let mut shelf = open(&self.shelf);
        shelf.sweep();
        let (free, busy) = (shelf.free.len(), shelf.busy.len() + shelf.watched);
        let waiting = shelf.line.iter().filter(|waiter| waiter.is_needy()).count();
        PoolStats { free, busy, lent: shelf.total - shelf.freeing - free - busy, waiting }
    }

    /// Why there is no buffer, with the figures.
    pub fn shortage(&self) -> String {
        let PoolStats { busy, lent, .. } = self.stats();
        let growth = match &open(&self.shelf).refusal {
            Some(refusal) => format!("it cannot grow: {refusal}"),
            None => format!("it may have {}", self.most),
        };
        format!("{self} has {lent} on loan and {busy} with GPU work pending, and {growth}")
    }
}

impl fmt::Display for Stock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, place) = (Size(self.buffer_bytes), self.place.name());
        write!(f, "the pool of {size} {place} buffers of GPU {}", self.gpu.ordinal())
    }
}

/// A place in line, from the first poll until the drop.
pub(crate) struct Request {
    stock: Arc<Stock>,
    wanted: usize,
    ticket: Option<u64>,
}

impl Request {
    /// Joins the line, or looks whether the turn has come.
    fn look(&mut self, waker: &Waker) -> Result<Option<Vec<Slot>>> {
        let shelf = &mut open(&self.stock.shelf);
        if shelf.is_closed {
            return Err(Error::new(ErrorKind::Closed, format!("{} is closed", self.stock)));
        }
        let wanted = self.wanted;
        let ticket = *self.ticket.get_or_insert_with(|| {
            shelf.tickets += 1;
            let (ticket, left) = (shelf.tickets, shelf.free.len().saturating_sub(wanted));
            let granted = shelf.free.split_off(left);
            shelf.line.push_back(Waiter { ticket, wanted, granted, waker: waker.clone() });
            ticket
        });
        shelf.sweep();
        let at = shelf.line.partition_point(|waiter| waiter.ticket < ticket);
        if shelf.line[at].is_needy() {
            shelf.line[at].waker.clone_from(waker);
            return Ok(None);
        }
        self.ticket = None;
        Ok(shelf.line.remove(at).map(|waiter| waiter.granted))
    }
}

impl Future for Request {
    type Output = Result<Vec<Loan>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        loop {
            if let Some(slots) = self.look(cx.waker())? {
                return Poll::Ready(Ok(slots
                    .into_iter()
                    .map(|slot| self.stock.lend(slot))
                    .collect()));
            }
            let grown = self.stock.grow();
            let shelf = &mut open(&self.stock.shelf);
            match grown {
                Ok(true) => continue,
                // A lack of memory is worth waiting out only if enough buffers can come back.
                Err(error) if error.kind() != ErrorKind::Memory || shelf.total < self.wanted => {
                    // Others may have counted on this growth.
                    shelf.wake_all();
                    return Poll::Ready(Err(error));
                }
                _ => self.stock.watch_busy(shelf),
            }
            return Poll::Pending;
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let shelf = &mut open(&self.stock.shelf);
        let at = shelf.line.partition_point(|waiter| waiter.ticket < ticket);
        let waiter = shelf.line.remove(at).expect("a ticket is in line");
        waiter.granted.into_iter().for_each(|slot| shelf.offer(slot));
    }
}

/// A buffer on loan. It goes back on drop.
pub(crate) struct Loan {
    /// Taken by `drop`.
    slot: Option<Slot>,
    pub stock: Arc<Stock>,
    /// How many of its bytes count.
    pub len: usize,
}

impl Loan {
    /// Whether its pool is closed, or ends with it.
    pub fn is_freed_on_drop(&self) -> bool {
        Arc::strong_count(&self.stock) == 1 || open(&self.stock.shelf).is_closed
    }

    pub fn memory(&self) -> &Memory {
        &self.slot.as_ref().expect("only drop takes it").memory
    }

    pub fn memory_mut(&mut self) -> &mut Memory {
        &mut self.slot.as_mut().expect("only drop takes it").memory
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.stock.take_back(self.slot.take().expect("only drop takes it"));
    }
}
