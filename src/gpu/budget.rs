//! Accounts of a device's memory: what is reserved and allocated, against a limit.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::thread::{self, Thread, ThreadId};

use crate::error::{Error, ErrorKind, Result};
use crate::sys::sync::lock;
use crate::units::Size;

/// How much of a device's memory may be used.
///
/// ```
/// let budget = rankwire::gpu::Budget::new("the scratch disk", 1000);
/// budget.set_limit(rankwire::gpu::Limit::Bytes(300))?;
/// assert!(budget.reserve(301).is_err());
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// A number of bytes.
    Bytes(usize),
    /// A fraction of the device's memory, from 0 to 1.
    Fraction(f64),
}

/// The account of one device's memory in this process. Clones name the same account.
///
/// It only counts: reserve, then allocate, then commit. Pools do that, and other code can too.
///
/// ```
/// use rankwire::gpu::{Budget, Limit};
///
/// let budget = Budget::new("the scratch disk", 1000);
/// budget.set_limit(Limit::Fraction(0.1))?;
/// let held = budget.reserve(60)?.commit();
/// assert!(budget.reserve(60).is_err());
/// drop(held);
/// assert_eq!((budget.usage().allocated, budget.usage().peak), (0, 60));
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone)]
pub struct Budget(Arc<BudgetInner>);

struct BudgetInner {
    name: String,
    capacity: usize,
    state: Mutex<BudgetState>,
}

#[derive(Default)]
struct BudgetState {
    limit: usize,
    reserved: usize,
    allocated: usize,
    peak: usize,
    shares: HashMap<ThreadId, Share>,
    /// The wakers of those whom the budget has refused since it last gained room.
    room_wakers: Vec<Waker>,
    /// The wakers of those who have asked the device since memory was last freed. A dropped
    /// reservation must not wake them, or two that the device refuses would wake each other for ever.
    free_wakers: Vec<Waker>,
}

/// The figures of a [`Budget`] at one instant, in bytes.
///
/// ```
/// let budget = rankwire::gpu::Budget::new("the scratch disk", 1000);
/// let _held = (budget.reserve(10)?, budget.reserve(20)?.commit());
/// let usage = budget.usage();
/// assert_eq!((usage.reserved, usage.allocated, usage.peak), (10, 20, 30));
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// The most that `reserved` and `allocated` may add up to.
    pub limit: usize,
    /// The bytes held by [`Reservation`]s.
    pub reserved: usize,
    /// The bytes held by [`Allocation`]s.
    pub allocated: usize,
    /// The most that `reserved` and `allocated` have ever added up to.
    pub peak: usize,
    /// The share of each thread that has one, the largest first.
    pub shares: Vec<Share>,
}

/// The bytes that one thread reserved and that are still held, by whichever thread.
///
/// ```
/// let budget = rankwire::gpu::Budget::new("the scratch disk", 1000);
/// let _held = budget.reserve(10)?;
/// let largest = &budget.usage().shares[0];
/// assert_eq!((largest.thread.id(), largest.bytes), (std::thread::current().id(), 10));
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// The thread, which may have ended.
    pub thread: Thread,
    /// The thread's bytes, reserved or allocated.
    pub bytes: usize,
}

impl Budget {
    /// Makes a budget for a device of your own, with all its `capacity` as the limit. `name` is for
    /// error messages.
    pub fn new(name: impl Into<String>, capacity: usize) -> Self {
        let state = Mutex::new(BudgetState { limit: capacity, ..BudgetState::default() });
        Self(Arc::new(BudgetInner { name: name.into(), capacity, state }))
    }

    /// Sets the limit. One below what is held takes nothing away, and refuses new reservations.
    pub fn set_limit(&self, limit: Limit) -> Result<()> {
        let BudgetInner { name, capacity, .. } = &*self.0;
        let bytes = match limit {
            Limit::Bytes(bytes) if bytes <= *capacity => bytes,
            Limit::Fraction(part @ 0.0..=1.0) => {
                ((*capacity as f64 * part) as usize).min(*capacity)
            }
            _ => {
                let message = format!(
                    "{limit:?} is no limit for {name}: give at most its {}, or a fraction from 0 to 1",
                    Size(*capacity)
                );
                return Err(Error::new(ErrorKind::Config, message));
            }
        };
        let mut state = lock(&self.0.state);
        state.limit = bytes;
        unlock_and_wake(state);
        Ok(())
    }

    /// Sets `bytes` aside, or fails with the kind [`Memory`](ErrorKind::Memory) and changes nothing.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        self.reserve_or_wake(bytes, None)
    }

    /// Reserves as `reserve` does. After a refusal, `waker` is woken when there is more room.
    pub(crate) fn reserve_or_wake(
        &self,
        bytes: usize,
        waker: Option<&Waker>,
    ) -> Result<Reservation> {
        let state = &mut *lock(&self.0.state);
        let held = state.reserved + state.allocated;
        if bytes > state.limit.saturating_sub(held) {
            waker.inspect(|waker| add_once(&mut state.room_wakers, waker));
            let message = format!(
                "cannot reserve {} of {}: {} is allocated and {} reserved, and the limit is {}. \
                 Trim a pool, or raise the budget's limit.",
                Size(bytes),
                self.0.name,
                Size(state.allocated),
                Size(state.reserved),
                Size(state.limit),
            );
            return Err(Error::new(ErrorKind::Memory, message));
        }
        state.reserved += bytes;
        state.peak = state.peak.max(held + bytes);
        let thread = thread::current();
        let id = thread.id();
        if bytes > 0 {
            state.shares.entry(id).or_insert(Share { thread, bytes: 0 }).bytes += bytes;
        }
        Ok(Reservation(Holding { budget: self.clone(), bytes, thread: id, is_committed: false }))
    }

    /// Has `waker` woken when an allocation is next dropped.
    pub(crate) fn wake_on_free(&self, waker: &Waker) {
        add_once(&mut lock(&self.0.state).free_wakers, waker);
    }

    /// Returns the budget's figures, which are all of the same instant.
    pub fn usage(&self) -> Usage {
        let BudgetState { limit, reserved, allocated, peak, ref shares, .. } = *lock(&self.0.state);
        let mut shares: Vec<_> = shares.values().cloned().collect();
        shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
        Usage { limit, reserved, allocated, peak, shares }
    }
}

fn add_once(wakers: &mut Vec<Waker>, waker: &Waker) {
    if !wakers.iter().any(|known| known.will_wake(waker)) {
        wakers.push(waker.clone());
    }
}

/// Releases the lock, and then wakes those who wait for room.
fn unlock_and_wake(mut state: MutexGuard<'_, BudgetState>) {
    let room_wakers = std::mem::take(&mut state.room_wakers);
    drop(state);
    room_wakers.into_iter().for_each(Waker::wake);
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Budget").field(&self.0.name).finish()
    }
}

/// Bytes of a [`Budget`] that are set aside. They return on drop.
///
/// ```
/// let budget = rankwire::gpu::Budget::new("the scratch disk", 1000);
/// let room = budget.reserve(10)?;
/// assert_eq!(budget.usage().reserved, 10);
/// drop(room);     // as when the allocation itself fails
/// assert_eq!(budget.usage().reserved, 0);
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it returns the bytes"]
pub struct Reservation(Holding);

/// Bytes of a [`Budget`] that are in use. They return on drop.
///
/// ```
/// let budget = rankwire::gpu::Budget::new("the scratch disk", 1000);
/// let _in_use = budget.reserve(10)?.commit();
/// assert_eq!(budget.usage().allocated, 10);
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it returns the bytes"]
pub struct Allocation {
    _holding: Holding,
}

/// The bytes that a reservation or an allocation holds. A drop returns them to the budget.
#[derive(Debug)]
struct Holding {
    budget: Budget,
    bytes: usize,
    thread: ThreadId,
    is_committed: bool,
}

impl Reservation {
    /// Counts the bytes as allocated. It cannot fail, whatever the limit has become.
    pub fn commit(self) -> Allocation {
        let Self(mut holding) = self;
        let mut state = lock(&holding.budget.0.state);
        state.reserved -= holding.bytes;
        state.allocated += holding.bytes;
        drop(state);
        holding.is_committed = true;
        Allocation { _holding: holding }
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        let mut state = lock(&self.budget.0.state);
        *if self.is_committed { &mut state.allocated } else { &mut state.reserved } -= self.bytes;
        if let Some(share) = state.shares.get_mut(&self.thread) {
            share.bytes -= self.bytes;
            if share.bytes == 0 {
                state.shares.remove(&self.thread);
            }
        }
        if self.is_committed {
            let BudgetState { room_wakers, free_wakers, .. } = &mut *state;
            room_wakers.append(free_wakers);
        }
        unlock_and_wake(state);
    }
}
