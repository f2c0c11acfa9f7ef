//! The public, typed handle to a pool, and its configuration.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use super::buffer::PoolBuffer;
use super::device::Gpu;
use super::growth::{Allocating, default_max_busy};
use super::kind::{Device, Kind, Pinned};
use super::pool_inner::{PoolGuard, PoolInner, PoolStats};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::platform::clock::{self, StallTimer};
use crate::platform::parking;
use crate::platform::simulation;

/// How often a thread that waits for a buffer logs that. A pool needs no job, so it has no stall time.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);

/// The size and number of a pool's buffers.
///
/// ```
/// let two_to_eight_mebibytes = rankwire::gpu::PoolConfig::new(1 << 20).initial(2).most(8);
/// ```
#[derive(Clone, Debug)]
pub struct PoolConfig {
    buffer_bytes: usize,
    initial: usize,
    most: Option<usize>,
}

impl PoolConfig {
    /// Describes a pool of buffers of this size, which starts empty and grows as far as the budget
    /// allows. Without [`most`](Self::most), it also stops growing while many dropped buffers have GPU
    /// work pending: as many as hold 64 MiB, but at least 4 and at most 64.
    pub fn new(buffer_bytes: usize) -> Self {
        Self { buffer_bytes, initial: 0, most: None }
    }

    /// Sets how many buffers are allocated when the pool is made.
    #[must_use]
    pub fn initial(self, count: usize) -> Self {
        Self { initial: count, ..self }
    }

    /// Sets the largest number of buffers that the pool may grow to.
    #[must_use]
    pub fn most(self, count: usize) -> Self {
        Self { most: Some(count), ..self }
    }
}

/// A pool of buffers of one size, which come back to it on drop. Clones name the same pool.
///
/// Every way to take a buffer gives a free one, or else grows the pool. They differ in what they
/// do when [`PoolConfig::most`], the budget or the driver refuses that, or the program is
/// [far ahead of the GPU](PoolConfig::new). Waiters are served in turn.
/// A pool that has no buffer at all and cannot get one gives an error of the kind
/// [`Memory`](ErrorKind::Memory) instead of a wait.
///
/// The memory is freed by [`trim`](Self::trim) and [`close`](Self::close), or when the pool's last
/// handle and last buffer are gone.
///
/// ```no_run
/// # use rankwire::gpu::*;
/// let pool = DevicePool::new(Gpu::new(0)?, PoolConfig::new(1 << 20).most(1))?;
/// let only = pool.take()?;
/// assert!(pool.try_take()?.is_none());
/// drop(only);
/// # Ok::<(), rankwire::Error>(())
/// ```
pub struct Pool<K> {
    pub(crate) inner: Arc<PoolInner>,
    _kind: PhantomData<K>,
}

/// A pool in a GPU's memory, which draws on [`Gpu::budget`].
///
/// ```no_run
/// # use rankwire::gpu::*;
/// let gpu = Gpu::new(0)?;
/// gpu.budget().set_limit(Limit::Fraction(0.25))?;
/// let pool = DevicePool::new(gpu, PoolConfig::new(1 << 20))?;
/// # Ok::<(), rankwire::Error>(())
/// ```
pub type DevicePool = Pool<Device>;

/// A pool in pinned host memory, which draws on [`pinned_budget`](super::pinned_budget).
///
/// ```no_run
/// # use rankwire::gpu::*;
/// pinned_budget().set_limit(Limit::Bytes(1 << 30))?;
/// let pool = PinnedPool::new(Gpu::new(0)?, PoolConfig::new(1 << 20))?;
/// # Ok::<(), rankwire::Error>(())
/// ```
pub type PinnedPool = Pool<Pinned>;

impl<K: Kind> Pool<K> {
    /// Makes a pool for `gpu`, with its initial buffers. If one cannot be had, none stays allocated.
    pub fn new(gpu: Gpu, config: PoolConfig) -> Result<Self> {
        simulation::refuse("a GPU")?;
        let PoolConfig { buffer_bytes, initial, most } = config;
        let max_busy = most.map_or_else(|| default_max_busy(buffer_bytes), |_| usize::MAX);
        let most = most.unwrap_or(usize::MAX);
        if buffer_bytes == 0 || most < initial.max(1) {
            let message = format!(
                "a pool needs buffers of at least one byte, and a most of at least 1 and of its initial count: {config:?}"
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
        let inner = PoolInner::new(gpu, K::LOCATION, buffer_bytes, most, max_busy);
        (0..initial).try_for_each(|_| inner.add_buffer())?;
        Ok(Self { inner, _kind: PhantomData })
    }

    /// Takes a buffer. It waits as long as that takes, and logs the wait once a minute.
    ///
    /// No calls run meanwhile, so in a job use [`Worker::take_from`](crate::Worker::take_from).
    pub fn take(&self) -> Result<PoolBuffer<K>> {
        self.take_timeout(Duration::MAX)
    }

    /// Takes a buffer. It waits for at most `limit`, and then gives an error of the kind
    /// [`Timeout`](ErrorKind::Timeout).
    pub fn take_timeout(&self, limit: Duration) -> Result<PoolBuffer<K>> {
        let guard = self.inner.take_free().map_or_else(|| acquire_blocking(&self.inner, limit), Ok);
        guard.map(PoolBuffer::new)
    }

    /// Takes a buffer, or returns `None` if that would mean waiting.
    pub fn try_take(&self) -> Result<Option<PoolBuffer<K>>> {
        if let Some(guard) = self.inner.take_free() {
            return Ok(Some(PoolBuffer::new(guard)));
        }
        let outcome = Pin::new(&mut self.inner.acquire(1, Allocating::Here))
            .poll(&mut task::Context::from_waker(Waker::noop()))?;
        let Poll::Ready(mut guards) = outcome else { return Ok(None) };
        Ok(guards.pop().map(PoolBuffer::new))
    }

    /// Takes a buffer as [`take`](Self::take) does, on any executor. If the pool must grow, a helper
    /// thread allocates. Dropping the future gives up its turn.
    pub async fn take_async(&self) -> Result<PoolBuffer<K>> {
        Ok(PoolBuffer::new(self.inner.acquire(1, Allocating::OnHelper).await?.remove(0)))
    }

    /// Frees all but `keep` of the free buffers, and returns how many it freed.
    pub fn trim(&self, keep: usize) -> usize {
        self.inner.trim(keep)
    }

    /// Closes the pool: all takers, now and later, get an error of the kind
    /// [`Closed`](ErrorKind::Closed). A buffer in use stays valid, and is freed on drop. Freeing a
    /// buffer waits for its pending work.
    pub fn close(&self) {
        self.inner.close();
    }

    /// Counts the pool's buffers and waiters.
    pub fn stats(&self) -> PoolStats {
        self.inner.stats()
    }

    /// The GPU that the pool was made for.
    pub fn gpu(&self) -> Gpu {
        self.inner.gpu
    }

    /// The size of each buffer.
    pub fn buffer_bytes(&self) -> usize {
        self.inner.buffer_bytes
    }
}

/// Parks this thread until it has a buffer, or `limit` has passed.
fn acquire_blocking(inner: &Arc<PoolInner>, limit: Duration) -> Result<PoolGuard> {
    struct ThreadWaker(Thread);
    impl Wake for ThreadWaker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(ThreadWaker(thread::current())));
    let mut acquire = inner.acquire(1, Allocating::Here);
    let (start, mut stall) = (clock::now(), StallTimer::start(REPORT_INTERVAL));
    loop {
        let outcome = Pin::new(&mut acquire).poll(&mut task::Context::from_waker(&waker))?;
        if let Poll::Ready(mut guards) = outcome {
            return Ok(guards.remove(0));
        }
        let waited = clock::since(start);
        if waited >= limit {
            let message = format!("no buffer came within {limit:?}: {}", inner.describe_shortage());
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        if let Some(waited) = stall.take_due() {
            report!(
                warn,
                "a thread has waited {waited:.1?} for a buffer: {}",
                inner.describe_shortage()
            );
        }
        parking::park_timeout(stall.remaining().min(limit - waited));
    }
}

impl<K> Clone for Pool<K> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), _kind: PhantomData }
    }
}

impl<K> fmt::Debug for Pool<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.inner)
    }
}
