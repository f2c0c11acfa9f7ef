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

#[derive(Default)]
pub(super) struct PoolState {
    /// The buffers that are ready to be taken. There are none while a waiter needs one.
    pub free: Vec<PoolEntry>,
    /// The buffers that were dropped with work pending. While anyone waits, helper threads hold the
    /// oldest instead.
    pub busy: Vec<PoolEntry>,
    /// The number of busy buffers that helper threads hold.
    pub watched: usize,
    /// The number of buffers that `trim` is freeing.
    pub freeing: usize,
    /// The number of buffers that are being allocated.
    pub growing: usize,
    /// The number of all buffers, including those that are being allocated or freed.
    pub total: usize,
    /// The queue of waiters, in the order of their tickets.
    pub waiters: VecDeque<PoolWaiter>,
    pub last_ticket: u64,
    pub is_closed: bool,
    /// Why the last growth failed, if it did.
    pub grow_error: Option<Error>,
    /// Counts the times that memory was given back, after which a failed growth might succeed.
    pub room_epoch: u64,
    /// The wakers to call once the lock is released.
    to_wake: Vec<Waker>,
}

/// A taker in the queue, with the buffers that it has been granted so far.
pub(super) struct PoolWaiter {
    pub ticket: u64,
    pub wanted: usize,
    pub granted: Vec<PoolEntry>,
    /// The error that ends its wait.
    pub failure: Option<Error>,
    pub waker: Waker,
}

impl PoolWaiter {
    pub fn needs_more(&self) -> bool {
        self.failure.is_none() && self.granted.len() < self.wanted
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

    /// Hands out the busy buffers whose work has ended. If one's work has failed, it stays busy, and
    /// the waiters get the error.
    pub fn reclaim_idle(&mut self) {
        let mut failure = None;
        let is_idle = |entry: &mut PoolEntry| {
            entry.memory.is_idle().unwrap_or_else(|error| {
                failure = Some(error);
                false
            })
        };
        let idle: Vec<_> = self.busy.extract_if(.., is_idle).collect();
        idle.into_iter().for_each(|entry| self.hand_out(entry));
        failure.inspect(|error| self.fail_waiters(error, 0));
    }

    /// Ends the waits of those who still need a buffer, and want more than `count`.
    pub fn fail_waiters(&mut self, error: &Error, count: usize) {
        for waiter in self.waiters.iter_mut().filter(|it| it.needs_more() && it.wanted > count) {
            waiter.failure = Some(error.clone());
            self.to_wake.push(waiter.waker.clone());
        }
    }

    /// The number of buffers that the waiters still need.
    pub fn shortfall(&self) -> usize {
        let in_need = self.waiters.iter().filter(|waiter| waiter.needs_more());
        in_need.map(|waiter| waiter.wanted - waiter.granted.len()).sum()
    }

    /// The number of buffers that were dropped with work pending.
    pub fn busy_count(&self) -> usize {
        self.busy.len() + self.watched
    }

    /// Has the waiters try again to grow the pool.
    pub fn announce_room(&mut self) {
        self.room_epoch += 1;
        self.wake_all();
    }

    /// Takes the wakers that the unlocking would call.
    pub fn take_wakers(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.to_wake)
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
        let wakers = self.take_wakers();
        self.0 = None;
        wakers.into_iter().for_each(Waker::wake);
    }
}
