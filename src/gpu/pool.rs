//! Pools, as programs see them.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{Gpu, Loan, Place, PoolBuffer, Stock};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;

const REPORT_EVERY: Duration = Duration::from_secs(60);

/// Where a pool's buffers lie: [`Device`] or [`Pinned`]. It is sealed.
pub trait Kind: sealed::Kind + Send + Sync + 'static {}

/// In a GPU's memory.
#[derive(Debug)]
pub enum Device {}

/// In host memory that is locked in place, which every GPU can copy to and from while the host
/// goes on.
#[derive(Debug)]
pub enum Pinned {}

impl Kind for Device {}
impl Kind for Pinned {}

mod sealed {
    use super::Place;

    pub trait Kind {
        const PLACE: Place;
    }

    impl Kind for super::Device {
        const PLACE: Place = Place::Device;
    }

    impl Kind for super::Pinned {
        const PLACE: Place = Place::Pinned;
    }
}

/// The size and number of a pool's buffers.
#[derive(Clone, Debug)]
pub struct PoolConfig {
    buffer_bytes: usize,
    initial: usize,
    most: usize,
}

impl PoolConfig {
    /// Buffers of this size. There are none at first, and as many as the budget allows.
    pub fn new(buffer_bytes: usize) -> Self {
        Self { buffer_bytes, initial: 0, most: usize::MAX }
    }

    /// So many are allocated at once.
    #[must_use]
    pub fn initial(self, count: usize) -> Self {
        Self { initial: count, ..self }
    }

    /// The pool grows to no more than so many.
    #[must_use]
    pub fn most(self, count: usize) -> Self {
        Self { most: count, ..self }
    }
}

/// A pool's buffers at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Ready to be taken.
    pub free: usize,
    /// Dropped, with GPU work still pending.
    pub busy: usize,
    /// On loan.
    pub lent: usize,
    /// Not buffers, but takers that wait for one.
    pub waiting: usize,
}

/// Buffers of one size, which are lent and come back on drop. Clones name the same pool.
///
/// Every way to take a buffer gives a free one, or else grows the pool. They differ in what they
/// do when its most, the budget or the driver refuses that. Waiters are served in turn. A pool that
/// has no buffer at all and cannot get one gives an error of the kind [`Memory`](ErrorKind::Memory)
/// instead of a wait.
///
/// The memory is freed by [`trim`](Self::trim) and [`close`](Self::close), or when the pool's last
/// handle and last buffer are gone.
pub struct Pool<K> {
    pub(crate) stock: Arc<Stock>,
    _kind: PhantomData<K>,
}

/// A pool in a GPU's memory, which draws on [`Gpu::budget`].
pub type DevicePool = Pool<Device>;

/// A pool in pinned host memory, which draws on [`pinned_budget`](super::pinned_budget).
pub type PinnedPool = Pool<Pinned>;

impl<K: Kind> Pool<K> {
    /// If an initial buffer cannot be had, none stays allocated.
    pub fn new(gpu: Gpu, config: PoolConfig) -> Result<Self> {
        let PoolConfig { buffer_bytes, initial, most } = config;
        if buffer_bytes == 0 || most < initial.max(1) {
            let message = format!(
                "a pool needs buffers of at least one byte, and a most of at least 1 and of its initial count: {config:?}"
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
        let stock = Stock::new(gpu, K::PLACE, buffer_bytes, most);
        (0..initial).try_for_each(|_| stock.grow().map(drop))?;
        Ok(Self { stock, _kind: PhantomData })
    }

    /// Waits as long as it takes, and logs that once a minute.
    ///
    /// No calls run meanwhile, so in a job use [`Worker::take_from`](crate::Worker::take_from).
    pub fn take(&self) -> Result<PoolBuffer<K>> {
        self.take_timeout(Duration::MAX)
    }

    /// Waits for at most `limit`, and then gives an error of the kind
    /// [`Timeout`](ErrorKind::Timeout).
    pub fn take_timeout(&self, limit: Duration) -> Result<PoolBuffer<K>> {
        let loan = self.stock.take_free().map_or_else(|| wait(&self.stock, limit), Ok);
        loan.map(PoolBuffer::new)
    }

    /// `None` instead of a wait.
    pub fn try_take(&self) -> Result<Option<PoolBuffer<K>>> {
        if let Some(loan) = self.stock.take_free() {
            return Ok(Some(PoolBuffer::new(loan)));
        }
        let outcome = Pin::new(&mut self.stock.request(1))
            .poll(&mut task::Context::from_waker(Waker::noop()))?;
        let Poll::Ready(mut loans) = outcome else { return Ok(None) };
        Ok(loans.pop().map(PoolBuffer::new))
    }

    /// As [`take`](Self::take), for any executor. Dropping the future gives up its turn.
    pub async fn take_async(&self) -> Result<PoolBuffer<K>> {
        Ok(PoolBuffer::new(self.stock.request(1).await?.remove(0)))
    }

    /// Frees all but `keep` of the free buffers, and returns how many it freed.
    pub fn trim(&self, keep: usize) -> usize {
        self.stock.trim(keep)
    }

    /// Gives all takers, now and later, an error of the kind [`Closed`](ErrorKind::Closed). A loan
    /// stays valid, and is freed on drop. Freeing a buffer waits for its pending work.
    pub fn close(&self) {
        self.stock.close();
    }

    /// How many buffers there are, and where.
    pub fn stats(&self) -> PoolStats {
        self.stock.stats()
    }

    /// The GPU that it was made for.
    pub fn gpu(&self) -> Gpu {
        self.stock.gpu
    }

    /// The size of each buffer.
    pub fn buffer_bytes(&self) -> usize {
        self.stock.buffer_bytes
    }
}

fn wait(stock: &Arc<Stock>, limit: Duration) -> Result<Loan> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let (mut request, start, mut report_at) = (stock.request(1), Instant::now(), REPORT_EVERY);
    loop {
        let outcome = Pin::new(&mut request).poll(&mut task::Context::from_waker(&waker))?;
        if let Poll::Ready(mut loans) = outcome {
            return Ok(loans.remove(0));
        }
        let waited = start.elapsed();
        if waited >= limit {
            let message = format!("no buffer came within {limit:?}: {}", stock.shortage());
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        if waited >= report_at {
            report_at = waited + REPORT_EVERY;
            report!(warn, "a thread has waited {waited:.1?} for a buffer: {}", stock.shortage());
        }
        thread::park_timeout(limit.min(report_at) - waited);
    }
}

impl<K> Clone for Pool<K> {
    fn clone(&self) -> Self {
        Self { stock: self.stock.clone(), _kind: PhantomData }
    }
}

impl<K> fmt::Debug for Pool<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.stock)
    }
}
