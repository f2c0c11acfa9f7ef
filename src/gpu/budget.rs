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
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// So many bytes.
    Bytes(usize),
    /// This part of the device's memory, from 0 to 1.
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
pub struct Budget(Arc<Account>);

struct Account {
    name: String,
    capacity: usize,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    limit: usize,
    reserved: usize,
    allocated: usize,
    peak: usize,
    shares: HashMap<ThreadId, Share>,
    /// Of those who were refused since there was last more room.
    wakers: Vec<Waker>,
    /// Of those who have asked the device since memory was last freed. A reservation that returns
    /// must not wake them, or two that the device refuses would wake each other for ever.
    starved: Vec<Waker>,
}

/// A [`Budget`] at one instant, in bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// What `reserved` and `allocated` may add up to.
    pub limit: usize,
    /// Held by [`Reservation`]s.
    pub reserved: usize,
    /// Held by [`Allocation`]s.
    pub allocated: usize,
    /// The most that those two ever added up to.
    pub peak: usize,
    /// The threads that hold any, the largest first.
    pub shares: Vec<Share>,
}

/// What one thread reserved and is still held, by whichever thread.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// The thread, which may have ended.
    pub thread: Thread,
    /// Its bytes, reserved or allocated.
    pub bytes: usize,
}

impl Budget {
    /// An account for a device of your own, with all its `capacity` as the limit. `name` is for
    /// error messages.
    pub fn new(name: impl Into<String>, capacity: usize) -> Self {
        let books = Mutex::new(Books { limit: capacity, ..Books::default() });
        Self(Arc::new(Account { name: name.into(), capacity, books }))
    }

    /// A limit below what is held takes nothing away, and refuses more.
    pub fn set_limit(&self, limit: Limit) -> Result<()> {
        let Account { name, capacity, .. } = &*self.0;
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
        let mut books = lock(&self.0.books);
        books.limit = bytes;
        wake_the_refused(books);
        Ok(())
    }

    /// Sets `bytes` aside, or fails with the kind [`Memory`](ErrorKind::Memory) and changes nothing.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        self.reserve_or_wake(bytes, None)
    }

    /// After a refusal, `waker` is woken when there is more room.
    pub(crate) fn reserve_or_wake(
        &self,
        bytes: usize,
        waker: Option<&Waker>,
    ) -> Result<Reservation> {
        let books = &mut *lock(&self.0.books);
        let held = books.reserved + books.allocated;
        if bytes > books.limit.saturating_sub(held) {
            waker.inspect(|waker| add_once(&mut books.wakers, waker));
            let message = format!(
                "cannot reserve {} of {}: {} is allocated and {} reserved, and the limit is {}. \
                 Trim a pool, or raise the budget's limit.",
                Size(bytes),
                self.0.name,
                Size(books.allocated),
                Size(books.reserved),
                Size(books.limit),
            );
            return Err(Error::new(ErrorKind::Memory, message));
        }
        books.reserved += bytes;
        books.peak = books.peak.max(held + bytes);
        let thread = thread::current();
        let id = thread.id();
        if bytes > 0 {
            books.shares.entry(id).or_insert(Share { thread, bytes: 0 }).bytes += bytes;
        }
        Ok(Reservation(Holding { budget: self.clone(), bytes, thread: id, is_committed: false }))
    }

    pub(crate) fn wake_on_free(&self, waker: &Waker) {
        add_once(&mut lock(&self.0.books).starved, waker);
    }

    /// All figures are of the same instant.
    pub fn usage(&self) -> Usage {
        let Books { limit, reserved, allocated, peak, ref shares, .. } = *lock(&self.0.books);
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

fn wake_the_refused(mut books: MutexGuard<'_, Books>) {
    let wakers = std::mem::take(&mut books.wakers);
    drop(books);
    wakers.into_iter().for_each(Waker::wake);
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Budget").field(&self.0.name).finish()
    }
}

/// Bytes of a [`Budget`] that are set aside. They return on drop.
#[derive(Debug)]
#[must_use = "dropping it returns the bytes"]
pub struct Reservation(Holding);

/// Bytes of a [`Budget`] that are in use. They return on drop.
#[derive(Debug)]
#[must_use = "dropping it returns the bytes"]
pub struct Allocation {
    _holding: Holding,
}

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
        let mut books = lock(&holding.budget.0.books);
        books.reserved -= holding.bytes;
        books.allocated += holding.bytes;
        drop(books);
        holding.is_committed = true;
        Allocation { _holding: holding }
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        let mut books = lock(&self.budget.0.books);
        *if self.is_committed { &mut books.allocated } else { &mut books.reserved } -= self.bytes;
        if let Some(share) = books.shares.get_mut(&self.thread) {
            share.bytes -= self.bytes;
            if share.bytes == 0 {
                books.shares.remove(&self.thread);
            }
        }
        if self.is_committed {
            let Books { wakers, starved, .. } = &mut *books;
            wakers.append(starved);
        }
        wake_the_refused(books);
    }
}
