//! What a pool keeps under its lock: its buffers, and the line of those who wait for one.
//!
//! A buffer that comes back goes straight to the first in line, so no newcomer can overtake. No
//! buffer is allocated or freed under the lock, and nobody is woken under it.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

use super::budget::Allocation;
use crate::error::Error;
use crate::sys::cuda::Memory;
use crate::sys::sync::lock;

pub(super) struct Slot {
    pub memory: Memory,
    pub _allocation: Allocation,
}

impl Slot {
    pub fn is_idle(&self) -> bool {
        self.memory.pending().is_empty()
    }
}

#[derive(Default)]
pub(super) struct Shelf {
    /// Empty while anyone in line lacks a buffer.
    pub free: Vec<Slot>,
    /// Dropped with work pending. While anyone waits, helper threads watch them instead.
    pub busy: Vec<Slot>,
    pub watched: usize,
    pub freeing: usize,
    /// Those being allocated or freed too.
    pub total: usize,
    /// In the order of their tickets.
    pub line: VecDeque<Waiter>,
    pub tickets: u64,
    pub is_closed: bool,
    /// Why the last growth failed, if it did.
    pub refusal: Option<Error>,
    to_wake: Vec<Waker>,
}

pub(super) struct Waiter {
    pub ticket: u64,
    pub wanted: usize,
    pub granted: Vec<Slot>,
    pub waker: Waker,
}

impl Waiter {
    pub fn is_needy(&self) -> bool {
        self.granted.len() < self.wanted
    }
}

impl Shelf {
    pub fn offer(&mut self, slot: Slot) {
        match self.line.iter_mut().find(|waiter| waiter.is_needy()) {
            Some(waiter) => {
                waiter.granted.push(slot);
                self.to_wake.push(waiter.waker.clone());
            }
            None => self.free.push(slot),
        }
    }

    /// Offers the buffers whose work has ended.
    pub fn sweep(&mut self) {
        let idle: Vec<_> = self.busy.extract_if(.., |slot| slot.is_idle()).collect();
        idle.into_iter().for_each(|slot| self.offer(slot));
    }

    pub fn wake_all(&mut self) {
        self.to_wake.extend(self.line.iter().map(|waiter| waiter.waker.clone()));
    }
}

/// A locked shelf. Its wake-ups go out after the unlocking.
pub(super) struct Open<'a>(Option<MutexGuard<'a, Shelf>>);

pub(super) fn open(shelf: &Mutex<Shelf>) -> Open<'_> {
    Open(Some(lock(shelf)))
}

impl Deref for Open<'_> {
    type Target = Shelf;

    fn deref(&self) -> &Shelf {
        self.0.as_ref().expect("only drop takes it")
    }
}

impl DerefMut for Open<'_> {
    fn deref_mut(&mut self) -> &mut Shelf {
        self.0.as_mut().expect("only drop takes it")
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let wakers = std::mem::take(&mut self.to_wake);
        self.0 = None;
        wakers.into_iter().for_each(Waker::wake);
    }
}
