//! How a pool grows.
//!
//! An allocation may wait for every kernel on the GPU, and a kernel may wait for a call, as NCCL's
//! do through another rank. So a thread that runs calls leaves the allocation to a helper.

use std::sync::Arc;

use super::budget::Reservation;
use super::device::{check_room_to_pin, pinned_budget};
use super::kind::PoolLocation;
use super::pool_inner::PoolInner;
use super::pool_state::{PoolEntry, lock_state};
use crate::error::{ErrorKind, Result};
use crate::platform::blocking_pool::run_detached;
use crate::sys::cuda::Memory;

/// Which thread allocates a pool's new buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Allocating {
    Here,
    OnHelper,
}

/// The number of busy buffers at which a pool without a maximum stops growing. It is enough to keep
/// a GPU fed, and keeps a program that runs ahead from filling the GPU.
pub(super) fn default_max_busy(buffer_bytes: usize) -> usize {
    ((64 << 20) / buffer_bytes.max(1)).clamp(4, 64)
}

impl PoolInner {
    /// Adds a buffer to a new pool.
    pub(super) fn add_buffer(&self) -> Result<()> {
        let entry = self.allocate(self.reserve()?)?;
        let mut state = lock_state(&self.state);
        state.total += 1;
        state.hand_out(entry);
        Ok(())
    }

    pub fn is_growing(&self) -> bool {
        lock_state(&self.state).growing > 0
    }

    /// Grows the pool for its waiters: by one buffer here, or on helpers by all that they lack.
    /// Returns true if it has added a buffer. Otherwise each waiter is woken when there is news.
    pub(super) fn grow(self: &Arc<Self>, allocating: Allocating) -> bool {
        let mut state = lock_state(&self.state);
        let wanted = match allocating {
            _ if state.busy_count() >= self.max_busy => 0,
            Allocating::Here => state.shortfall().min(1),
            // After a failure, one at a time. Two could wake each other for ever, if the budget
            // refuses one and the driver the other.
            Allocating::OnHelper if state.grow_error.is_some() => {
                state.shortfall().min(1).saturating_sub(state.growing)
            }
            Allocating::OnHelper => state.shortfall().saturating_sub(state.growing),
        };
        let (count, room_epoch) = (wanted.min(self.max_buffers - state.total), state.room_epoch);
        state.total += count;
        state.growing += count;
        if count == 0 || allocating == Allocating::OnHelper {
            self.watch_busy(&mut state);
        }
        drop(state);

        let mut has_grown = false;
        for _ in 0..count {
            // The budget counts the bytes as the share of the thread that reserves them.
            let (pool, reservation) = (self.clone(), self.reserve());
            let is_for_helper = reservation.is_ok() && allocating == Allocating::OnHelper;
            let finish = move || {
                let entry = reservation.and_then(|reservation| pool.allocate(reservation));
                let is_added = entry.is_ok();
                pool.finish_growth(entry, room_epoch);
                is_added
            };
            if is_for_helper {
                run_detached(move || _ = finish());
            } else {
                has_grown = finish();
            }
        }
        has_grown
    }

    fn reserve(&self) -> Result<Reservation> {
        let budget = match self.location {
            PoolLocation::Device => self.gpu.budget(),
            PoolLocation::Pinned => pinned_budget(),
        };
        let reservation = budget.reserve_or_wake(self.buffer_bytes, Some(&self.budget_waker))?;
        // The driver may refuse what the budget allows.
        budget.wake_on_free(&self.budget_waker);
        Ok(reservation)
    }

    fn allocate(&self, reservation: Reservation) -> Result<PoolEntry> {
        let (device, bytes) = (self.gpu.device(), self.buffer_bytes);
        let memory = match self.location {
            PoolLocation::Device => Memory::on_device(device, bytes),
            PoolLocation::Pinned => {
                check_room_to_pin(bytes).and_then(|()| Memory::pinned(device, bytes))
            }
        }?;
        Ok(PoolEntry { memory, _allocation: reservation.commit() })
    }

    /// Gives the waiters the outcome of a growth that began in `room_epoch`.
    fn finish_growth(self: Arc<Self>, entry: Result<PoolEntry>, room_epoch: u64) {
        self.update(|pool, state| {
            state.growing -= 1;
            if entry.is_ok() && state.grow_error.is_some() {
                state.wake_all();
            }
            state.grow_error = entry.as_ref().err().cloned();
            match entry {
                Ok(entry) if state.is_closed => return Some(entry),
                Ok(entry) => state.hand_out(entry),
                Err(error) => {
                    state.total -= 1;
                    match error.kind() {
                        ErrorKind::Memory if state.room_epoch != room_epoch => state.wake_all(),
                        // A lack of memory is worth waiting out only if enough buffers can come back.
                        ErrorKind::Memory => state.fail_waiters(&error, state.total),
                        _ => state.fail_waiters(&error, 0),
                    }
                    pool.watch_busy(state);
                }
            }
            None
        });
    }
}
