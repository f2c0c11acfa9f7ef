//! What a pool keeps under its lock: its buffers, and the queue of those who wait for one.
//!
//! A buffer that comes back goes straight to the first waiter, so no newcomer can overtake. No
//! buffer is allocated or freed under the lock, and nobody is woken under it.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

use super::budget::Allocation;
use crate::error::Error;
use crate::sys::cuda::Memory;
use crate::sys::sync::lock;

/// One buffer of a pool, with its share of the budget.
pub(super) struct PoolEntry {
    pub memory: Memory,
    pub _allocation: Allocation,
}

impl PoolEntry {
    /// Returns true if no GPU work is pending on the buffer.
    pub fn is_idle(&self) -> bool {
        self.memory.pending().is_empty()
    }
}

#[derive(Default)]
pub(super) struct PoolState {
    /// The buffers that are ready to be taken. There are none while a waiter needs one.
    pub free: Vec<PoolEntry>,
    /// The buffers that were dropped with work pending. While anyone waits, helper threads hold them
    /// instead.
    pub busy: Vec<PoolEntry>,
    /// The number of busy buffers that helper threads hold.
    pub watched: usize,
    /// The number of buffers that `trim` is freeing.
    pub freeing: usize,
    /// The number of all buffers, including those that are being allocated or freed.
    pub total: usize,
    /// The queue of waiters, in the order of their tickets.
    pub waiters: VecDeque<PoolWaiter>,
    pub last_ticket: u64,
    pub is_closed: bool,
    /// Why the last growth failed, if it did.
    pub grow_error: Option<Error>,
    /// The wakers to call once the lock is released.
    to_wake: Vec<Waker>,
}

/// A taker in the queue, with the buffers that it has been granted so far.
pub(super) struct PoolWaiter {
    pub ticket: u64,
    pub wanted: usize,
    pub granted: Vec<PoolEntry>,
    pub waker: Waker,
}

impl PoolWaiter {
    pub fn needs_more(&self) -> bool {
        self.granted.len() < self.wanted
    }
}

impl PoolState {
    /// Grants an idle buffer to the first waiter that needs one, or else adds it to the free ones.
    pub fn hand_out(&mut self, entry: PoolEntry) {
        match self.waiters.iter_mut().find(|waiter| waiter.needs_more()) {
            Some(waiter) => {
                waiter.granted.push(entry);
                self.to_wake.push(waiter.waker.clone());
            }
            None => self.free.push(entry),
        }
    }

    /// Hands out the busy buffers whose work has ended.
    pub fn reclaim_idle(&mut self) {
        let idle: Vec<_> = self.busy.extract_if(.., |entry| entry.is_idle()).collect();
        idle.into_iter().for_each(|entry| self.hand_out(entry));
    }

    pub fn wake_all(&mut self) {
        self.to_wake.extend(self.waiters.iter().map(|waiter| waiter.waker.clone()));
    }
}

/// A pool's state while it is locked. A drop unlocks it, and then calls the pending wakers.
pub(super) struct LockedState<'a>(Option<MutexGuard<'a, PoolState>>);

pub(super) fn lock_state(state: &Mutex<PoolState>) -> LockedState<'_> {
    LockedState(Some(lock(state)))
}

impl Deref for LockedState<'_> {
    type Target = PoolState;

    fn deref(&self) -> &PoolState {
        self.0.as_ref().expect("only drop takes it")
    }
}

impl DerefMut for LockedState<'_> {
    fn deref_mut(&mut self) -> &mut PoolState {
        self.0.as_mut().expect("only drop takes it")
    }
}

impl Drop for LockedState<'_> {
    fn drop(&mut self) {
        let wakers = std::mem::take(&mut self.to_wake);
        self.0 = None;
        wakers.into_iter().for_each(Waker::wake);
    }
}
