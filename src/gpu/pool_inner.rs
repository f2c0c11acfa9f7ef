//! The untyped pool: how it grows, and how its buffers are acquired and released.

use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{self, Poll, Wake, Waker};
use std::{fmt, mem};

use super::device::{Gpu, check_room_to_pin, pinned_budget};
use super::kind::PoolLocation;
use super::pool_state::{LockedState, PoolEntry, PoolState, PoolWaiter, lock_state};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::platform::blocking_pool::run_detached;
use crate::sys::cuda::Memory;
use crate::units::Size;

/// The counts of a pool's buffers at one instant.
///
/// ```no_run
/// # use rankwire::gpu::*;
/// let pool = DevicePool::new(Gpu::new(0)?, PoolConfig::new(1 << 20).initial(3))?;
/// let _taken = pool.take()?;
/// assert_eq!((pool.stats().free, pool.stats().lent), (2, 1));
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Buffers that are ready to be taken.
    pub free: usize,
    /// Buffers that were dropped, and still have GPU work pending.
    pub busy: usize,
    /// Buffers that were taken, and have not been dropped.
    pub lent: usize,
    /// Takers that wait for a buffer.
    pub waiting: usize,
}

/// What a pool's handles and its buffers in use share.
pub(crate) struct PoolInner {
    pub gpu: Gpu,
    pub location: PoolLocation,
    pub buffer_bytes: usize,
    pub max_buffers: usize,
    state: Mutex<PoolState>,
    /// The waker that the budget calls when it has more room.
    budget_waker: Waker,
}

/// Wakes a pool's waiters, so that they try again to grow it.
struct BudgetWaker(Weak<PoolInner>);

impl Wake for BudgetWaker {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|pool| lock_state(&pool.state).wake_all());
    }
}

impl PoolInner {
    pub fn new(
        gpu: Gpu,
        location: PoolLocation,
        buffer_bytes: usize,
        max_buffers: usize,
    ) -> Arc<Self> {
        Arc::new_cyclic(|pool| {
            let budget_waker = Arc::new(BudgetWaker(pool.clone())).into();
            Self { gpu, location, buffer_bytes, max_buffers, state: Mutex::default(), budget_waker }
        })
    }

    /// Acquires `wanted` buffers, from one up to `max_buffers`. They come all at once, since two
    /// takers that each got a part could wait for each other.
    pub fn acquire(self: &Arc<Self>, wanted: usize) -> Acquire {
        Acquire { pool: self.clone(), wanted, ticket: None }
    }

    /// Takes a free buffer, if there is one, without joining the queue.
    pub fn take_free(self: &Arc<Self>) -> Option<PoolGuard> {
        let entry = lock_state(&self.state).free.pop()?;
        Some(self.guard(entry))
    }

    fn guard(self: &Arc<Self>, entry: PoolEntry) -> PoolGuard {
        PoolGuard { entry: Some(entry), pool: self.clone(), len: self.buffer_bytes }
    }

    /// Adds a buffer, unless the pool is at its maximum. Returns true if it added one.
    pub fn grow(self: &Arc<Self>) -> Result<bool> {
        let mut state = lock_state(&self.state);
        if state.total == self.max_buffers {
            return Ok(false);
        }
        state.total += 1;
        drop(state);
        let entry = self.allocate();
        let mut state = lock_state(&self.state);
        state.grow_error = entry.as_ref().err().cloned();
        state.total -= usize::from(entry.is_err());
        self.put_idle(state, entry?);
        Ok(true)
    }

    fn allocate(&self) -> Result<PoolEntry> {
        let (budget, allocate): (_, fn(_, _) -> _) = match self.location {
            PoolLocation::Device => (self.gpu.budget(), Memory::on_device),
            PoolLocation::Pinned => (pinned_budget(), |device, bytes| {
                check_room_to_pin(bytes).and_then(|()| Memory::pinned(device, bytes))
            }),
        };
        let reservation = budget.reserve_or_wake(self.buffer_bytes, Some(&self.budget_waker))?;
        // The driver may refuse what the budget allows.
        budget.wake_on_free(&self.budget_waker);
        let memory = allocate(self.gpu.device(), self.buffer_bytes)?;
        Ok(PoolEntry { memory, _allocation: reservation.commit() })
    }

    /// Puts a buffer without pending work into the pool, or frees it if the pool is closed.
    fn put_idle(&self, mut state: LockedState<'_>, entry: PoolEntry) {
        if state.is_closed {
            state.total -= 1;
            drop(state);
        } else {
            state.hand_out(entry);
        }
    }

    /// Takes back a buffer whose guard was dropped.
    fn release(self: &Arc<Self>, entry: PoolEntry) {
        let is_idle = entry.is_idle();
        let mut state = lock_state(&self.state);
        if is_idle || state.is_closed {
            return self.put_idle(state, entry);
        }
        state.busy.push(entry);
        self.watch_busy(&mut state);
    }

    /// Has helper threads wait for the busy buffers if a waiter needs one, so that it gets each as
    /// soon as its work ends.
    fn watch_busy(self: &Arc<Self>, state: &mut PoolState) {
        if !state.waiters.iter().any(PoolWaiter::needs_more) {
            return;
        }
        state.watched += state.busy.len();
        for mut entry in state.busy.drain(..) {
            let pool = self.clone();
            let watch = move || {
                if let Err(error) = entry.memory.synchronize() {
                    report!(warn, "{error}");
                }
                let mut state = lock_state(&pool.state);
                state.watched -= 1;
                pool.put_idle(state, entry);
            };
            run_detached(watch);
        }
    }

    /// Frees all but `keep` of the free buffers, and returns how many it freed.
    pub fn trim(&self, keep: usize) -> usize {
        let mut state = lock_state(&self.state);
        state.reclaim_idle();
        let keep = keep.min(state.free.len());
        let surplus = state.free.split_off(keep);
        let freed = surplus.len();
        state.freeing += freed;
        drop((state, surplus));
        // The buffers count until their budget is back, so that a taker meanwhile waits and does
        // not fail.
        let mut state = lock_state(&self.state);
        state.freeing -= freed;
        state.total -= freed;
        state.wake_all();
        freed
    }

    /// Fails all waiters, and frees the buffers that are not in use.
    pub fn close(&self) {
        let mut state = lock_state(&self.state);
        state.is_closed = true;
        state.wake_all();
        let mut unused = mem::take(&mut state.free);
        unused.append(&mut state.busy);
        state.waiters.iter_mut().for_each(|waiter| unused.append(&mut waiter.granted));
        state.total -= unused.len();
        drop(state);
    }

    pub fn stats(&self) -> PoolStats {
        let mut state = lock_state(&self.state);
        state.reclaim_idle();
        let (free, busy) = (state.free.len(), state.busy.len() + state.watched);
        let waiting = state.waiters.iter().filter(|waiter| waiter.needs_more()).count();
        PoolStats { free, busy, lent: state.total - state.freeing - free - busy, waiting }
    }

    /// Says why the pool has no buffer to give, with the figures.
    pub fn describe_shortage(&self) -> String {
        let PoolStats { busy, lent, .. } = self.stats();
        let growth = match &lock_state(&self.state).grow_error {
            Some(error) => format!("it cannot grow: {error}"),
            None => format!("it may have {}", self.max_buffers),
        };
        format!("{self} has {lent} on loan and {busy} with GPU work pending, and {growth}")
    }
}

impl fmt::Display for PoolInner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, location) = (Size(self.buffer_bytes), self.location.name());
        write!(f, "the pool of {size} {location} buffers of GPU {}", self.gpu.ordinal())
    }
}

/// The future of [`PoolInner::acquire`]. It is in the pool's queue from its first poll until it
/// completes or is dropped.
pub(crate) struct Acquire {
    pool: Arc<PoolInner>,
    wanted: usize,
    /// The key of its waiter, while it is in the queue.
    ticket: Option<u64>,
}

impl Acquire {
    /// Joins the queue on the first call. Returns the buffers once all have been granted.
    fn try_acquire(&mut self, waker: &Waker) -> Result<Option<Vec<PoolEntry>>> {
        let state = &mut lock_state(&self.pool.state);
        if state.is_closed {
            return Err(Error::new(ErrorKind::Closed, format!("{} is closed", self.pool)));
        }
        let wanted = self.wanted;
        let ticket = *self.ticket.get_or_insert_with(|| {
            state.last_ticket += 1;
            let (ticket, left) = (state.last_ticket, state.free.len().saturating_sub(wanted));
            let granted = state.free.split_off(left);
            state.waiters.push_back(PoolWaiter { ticket, wanted, granted, waker: waker.clone() });
            ticket
        });
        state.reclaim_idle();
        let at = state.waiters.partition_point(|waiter| waiter.ticket < ticket);
        if state.waiters[at].needs_more() {
            state.waiters[at].waker.clone_from(waker);
            return Ok(None);
        }
        self.ticket = None;
        Ok(state.waiters.remove(at).map(|waiter| waiter.granted))
    }
}

impl Future for Acquire {
    type Output = Result<Vec<PoolGuard>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        loop {
            if let Some(entries) = self.try_acquire(cx.waker())? {
                return Poll::Ready(Ok(entries
                    .into_iter()
                    .map(|entry| self.pool.guard(entry))
                    .collect()));
            }
            let grown = self.pool.grow();
            let state = &mut lock_state(&self.pool.state);
            match grown {
                Ok(true) => continue,
                // A lack of memory is worth waiting out only if enough buffers can come back.
                Err(error) if error.kind() != ErrorKind::Memory || state.total < self.wanted => {
                    // Other waiters may have counted on this growth.
                    state.wake_all();
                    return Poll::Ready(Err(error));
                }
                _ => self.pool.watch_busy(state),
            }
            return Poll::Pending;
        }
    }
}

impl Drop for Acquire {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let state = &mut lock_state(&self.pool.state);
        let at = state.waiters.partition_point(|waiter| waiter.ticket < ticket);
        let waiter = state.waiters.remove(at).expect("a ticket has a waiter");
        waiter.granted.into_iter().for_each(|entry| state.hand_out(entry));
    }
}

/// A pool's buffer in use. It goes back to the pool on drop.
pub(crate) struct PoolGuard {
    /// The buffer. Only `drop` takes it out.
    entry: Option<PoolEntry>,
    pub pool: Arc<PoolInner>,
    /// The number of bytes in use, from the buffer's start.
    pub len: usize,
}

impl PoolGuard {
    /// Returns true if a drop would free the memory: the pool is closed, or ends with this guard.
    pub fn is_freed_on_drop(&self) -> bool {
        Arc::strong_count(&self.pool) == 1 || lock_state(&self.pool.state).is_closed
    }

    pub fn memory(&self) -> &Memory {
        &self.entry.as_ref().expect("only drop takes it").memory
    }

    pub fn memory_mut(&mut self) -> &mut Memory {
        &mut self.entry.as_mut().expect("only drop takes it").memory
    }
}

impl Drop for PoolGuard {
    fn drop(&mut self) {
        self.pool.release(self.entry.take().expect("only drop takes it"));
    }
}
