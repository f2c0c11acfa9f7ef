//! The untyped pool, and how its buffers come back to it.

use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::{fmt, mem};

use super::device::Gpu;
use super::kind::PoolLocation;
use super::pool_state::{PoolEntry, PoolState, PoolWaiter, lock_state};
use crate::platform::blocking_pool::{MAX_HELPERS, run_detached};
use crate::sys::cuda::Memory;
use crate::units::Size;

/// The most helpers that wait for one pool's busy buffers. The work on those may wait for others.
const MAX_WATCHED: usize = MAX_HELPERS / 4;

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
    /// The number of busy buffers at which the pool stops growing, and waits for one of them.
    pub(super) max_busy: usize,
    pub(super) state: Mutex<PoolState>,
    /// The waker that the budget calls when it has more room.
    pub(super) budget_waker: Waker,
}

/// Wakes a pool's waiters, so that they try again to grow it.
struct BudgetWaker(Weak<PoolInner>);

impl Wake for BudgetWaker {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|pool| lock_state(&pool.state).announce_room());
    }
}

impl PoolInner {
    pub fn new(
        gpu: Gpu,
        location: PoolLocation,
        buffer_bytes: usize,
        max_buffers: usize,
        max_busy: usize,
    ) -> Arc<Self> {
        Arc::new_cyclic(|pool| {
            let budget_waker = Arc::new(BudgetWaker(pool.clone())).into();
            Self {
                gpu,
                location,
                buffer_bytes,
                max_buffers,
                max_busy,
                state: Mutex::default(),
                budget_waker,
            }
        })
    }

    /// Takes a free buffer, if there is one, without joining the queue.
    pub fn take_free(self: &Arc<Self>) -> Option<PoolGuard> {
        let entry = lock_state(&self.state).free.pop()?;
        Some(self.guard(entry))
    }

    pub(super) fn guard(self: &Arc<Self>, entry: PoolEntry) -> PoolGuard {
        PoolGuard { entry: Some(entry), pool: self.clone(), len: self.buffer_bytes }
    }

    /// Takes back a buffer whose guard was dropped. A closed pool frees it, and one with untracked
    /// work is given up, so that a new one can take its place.
    fn release(self: &Arc<Self>, entry: PoolEntry) {
        let is_idle = matches!(entry.memory.is_idle(), Ok(true));
        let is_untracked = entry.memory.has_untracked_work();
        let mut state = lock_state(&self.state);
        if state.is_closed || is_untracked {
            state.total -= 1;
            state.announce_room();
            drop(state);
        } else if is_idle {
            state.hand_out(entry);
        } else {
            state.busy.push(entry);
            self.watch_busy(&mut state);
        }
    }

    /// Has helper threads wait for the busy buffers if a waiter needs one, so that it gets each as
    /// soon as its work ends.
    pub(super) fn watch_busy(self: &Arc<Self>, state: &mut PoolState) {
        if !state.waiters.iter().any(PoolWaiter::needs_more) {
            return;
        }
        let oldest = state.busy.len().min(MAX_WATCHED - state.watched);
        state.watched += oldest;
        for entry in state.busy.drain(..oldest) {
            let pool = self.clone();
            run_detached(move || {
                let outcome = entry.memory.synchronize();
                pool.update(|_, state| {
                    state.watched -= 1;
                    // With one busy buffer less, the waiters may grow the pool, or watch another.
                    state.wake_all();
                    match outcome {
                        _ if state.is_closed => return Some(entry),
                        Ok(()) => state.hand_out(entry),
                        Err(error) => {
                            state.busy.push(entry);
                            state.fail_waiters(&error, 0);
                        }
                    }
                    None
                });
            });
        }
    }

    /// Runs `change` under the lock, and then frees the buffer that it returns. It lets go of the
    /// pool before it wakes a taker, whose dropping of the pool should free the memory.
    pub(super) fn update(
        self: Arc<Self>,
        change: impl FnOnce(&Arc<Self>, &mut PoolState) -> Option<PoolEntry>,
    ) {
        let mut state = lock_state(&self.state);
        let unwanted = change(&self, &mut state);
        state.total -= usize::from(unwanted.is_some());
        let wakers = state.take_wakers();
        drop(state);
        drop(self);
        wakers.into_iter().for_each(Waker::wake);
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
        state.announce_room();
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
        let (free, busy) = (state.free.len(), state.busy_count());
        let waiting = state.waiters.iter().filter(|waiter| waiter.needs_more()).count();
        PoolStats {
            free,
            busy,
            lent: state.total - state.freeing - state.growing - free - busy,
            waiting,
        }
    }

    /// Says why the pool has no buffer to give, with the figures.
    pub fn describe_shortage(&self) -> String {
        let PoolStats { busy, lent, .. } = self.stats();
        let state = lock_state(&self.state);
        let growth = match &state.grow_error {
            _ if state.growing > 0 => {
                "it is allocating one, which may wait for every kernel on the \
                 GPU (PoolConfig::initial allocates ahead)"
                    .to_owned()
            }
            _ if busy >= self.max_busy => {
                "it grows no further ahead of the GPU unless PoolConfig::most is set".to_owned()
            }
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

/// A pool's buffer in use. It goes back to the pool on drop.
pub(crate) struct PoolGuard {
    /// The buffer. Only `drop` takes it out.
    entry: Option<PoolEntry>,
    pub pool: Arc<PoolInner>,
    /// The number of bytes in use, from the buffer's start.
    pub len: usize,
}

impl PoolGuard {
    /// Drops the guard, and leaves any freeing to a helper: if the pool is closed, or ends with this
    /// guard. Freeing may wait for every kernel on the GPU, which a thread that runs calls must not.
    pub fn drop_without_blocking(self) {
        if lock_state(&self.pool.state).is_closed {
            return run_detached(move || drop(self));
        }
        let pool = self.pool.clone();
        drop(self);
        if let Some(last) = Arc::into_inner(pool) {
            run_detached(move || drop(last));
        }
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
