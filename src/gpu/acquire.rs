//! Waiting in a pool's queue for buffers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use super::growth::Allocating;
use super::pool_inner::{PoolGuard, PoolInner};
use super::pool_state::{PoolEntry, PoolWaiter, lock_state};
use crate::error::{Error, ErrorKind, Result};

impl PoolInner {
    /// Acquires `wanted` buffers, from one up to `max_buffers`. They come all at once, since two
    /// takers that each got a part could wait for each other.
    pub fn acquire(self: &Arc<Self>, wanted: usize, allocating: Allocating) -> Acquire {
        Acquire { pool: self.clone(), wanted, allocating, ticket: None }
    }
}

/// The future of [`PoolInner::acquire`]. It is in the pool's queue from its first poll until it
/// has its buffers or is dropped.
pub(crate) struct Acquire {
    pool: Arc<PoolInner>,
    wanted: usize,
    allocating: Allocating,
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
            let (granted, waker) = (state.free.split_off(left), waker.clone());
            state.waiters.push_back(PoolWaiter { ticket, wanted, granted, failure: None, waker });
            ticket
        });
        state.reclaim_idle();
        let at = state.waiters.partition_point(|waiter| waiter.ticket < ticket);
        state.waiters[at].failure.clone().map_or(Ok(()), Err)?;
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
        let mut may_grow = true;
        loop {
            if let Some(entries) = self.try_acquire(cx.waker())? {
                let guards = entries.into_iter().map(|entry| self.pool.guard(entry));
                return Poll::Ready(Ok(guards.collect()));
            }
            if !may_grow {
                return Poll::Pending;
            }
            // A new buffer may go to an earlier waiter, and a refusal may end this wait.
            may_grow = self.pool.grow(self.allocating);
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
