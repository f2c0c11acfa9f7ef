//! A pool's buffer, and access to its bytes.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, CudaView, CudaViewMut};

use super::device::Gpu;
use super::kind::{Device, Kind, Pinned};
use super::pool_inner::PoolGuard;
use crate::error::{Error, ErrorKind, Result};

const HAS_GUARD: &str = "only a call that owns the buffer takes its guard";

/// A buffer taken from a [`Pool`](super::Pool). Its bytes are whatever they were before.
///
/// It knows the GPU work that was queued through its methods. Later work on any stream is ordered
/// behind that, the host's accesses wait for it, and after a drop the pool lends the buffer again
/// only when that work has ended. A drop waits only if it frees the memory: when the pool is closed
/// or gone.
///
/// A stream that is capturing a CUDA graph is refused, with an error of the kind
/// [`Usage`](ErrorKind::Usage): the graph could run when the buffer has another owner.
///
/// To share it, put it in an [`Arc`]: reading needs only `&self`.
///
/// ```no_run
/// # use rankwire::gpu::*;
/// let pool = DevicePool::new(Gpu::new(0)?, PoolConfig::new(1 << 20))?;
/// let mut buffer = pool.take()?;
/// buffer.set_len(4096)?;
/// assert_eq!((buffer.len(), buffer.capacity()), (4096, 1 << 20));
/// # Ok::<(), rankwire::Error>(())
/// ```
pub struct PoolBuffer<K> {
    /// The buffer's memory. It is `None` once a call has taken it for sending.
    pub(crate) guard: Option<PoolGuard>,
    _kind: PhantomData<K>,
}

/// A buffer in a GPU's memory.
///
/// ```no_run
/// # use rankwire::gpu::*;
/// let mut buffer: DeviceBuffer = DevicePool::new(Gpu::new(0)?, PoolConfig::new(1 << 20))?.take()?;
/// buffer.upload(&[1u32, 2, 3])?;
/// assert_eq!(buffer.download::<u32>()?, [1, 2, 3]);
/// # Ok::<(), rankwire::Error>(())
/// ```
pub type DeviceBuffer = PoolBuffer<Device>;

/// A buffer in pinned host memory.
///
/// ```no_run
/// # use rankwire::gpu::*;
/// let mut buffer: PinnedBuffer = PinnedPool::new(Gpu::new(0)?, PoolConfig::new(1 << 20))?.take()?;
/// buffer.set_len(8)?;
/// buffer.as_mut_slice::<f32>()?.copy_from_slice(&[1.0, 2.0]);
/// # Ok::<(), rankwire::Error>(())
/// ```
pub type PinnedBuffer = PoolBuffer<Pinned>;

impl<K: Kind> PoolBuffer<K> {
    pub(crate) fn new(guard: PoolGuard) -> Self {
        Self { guard: Some(guard), _kind: PhantomData }
    }

    fn guard(&self) -> &PoolGuard {
        self.guard.as_ref().expect(HAS_GUARD)
    }

    fn guard_mut(&mut self) -> &mut PoolGuard {
        self.guard.as_mut().expect(HAS_GUARD)
    }

    /// The number of bytes that views, copies and calls use. At first it is the capacity.
    pub fn len(&self) -> usize {
        self.guard().len
    }

    /// Returns true if the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of its pool's buffers.
    pub fn capacity(&self) -> usize {
        self.guard().pool.buffer_bytes
    }

    /// The GPU of its pool.
    pub fn gpu(&self) -> Gpu {
        self.guard().pool.gpu
    }

    /// Sets the length in bytes, up to the capacity. No byte changes.
    pub fn set_len(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.capacity() {
            let message = format!("{bytes} bytes do not fit in a buffer of {}", self.capacity());
            return Err(Error::new(ErrorKind::Usage, message));
        }
        self.guard_mut().len = bytes;
        Ok(())
    }

    /// Queues a copy of `source` on `stream`, and takes its length. Either buffer may be dropped
    /// or sent at once.
    pub fn copy_from(&mut self, source: &PoolBuffer<impl Kind>, stream: &CudaStream) -> Result<()> {
        let old_len = self.len();
        self.set_len(source.len())?;
        let source = (source.guard().memory(), 0..source.len());
        let guard = self.guard_mut();
        guard
            .memory_mut()
            .copy_from(0, source, stream)
            .map(drop)
            .inspect_err(|_| guard.len = old_len)
    }

    /// Gives the buffer's address to `f`, for a library that takes pointers. `f` may queue any
    /// work on it, on `stream` alone, but must not capture a graph.
    pub fn with_address<R>(&mut self, stream: &CudaStream, f: impl FnOnce(u64) -> R) -> Result<R> {
        self.guard_mut().memory_mut().write_on(stream, f)
    }

    /// Waits until no work on the buffer is pending, and reports a failure of that work.
    pub fn synchronize(&self) -> Result<()> {
        self.guard().memory().synchronize()
    }

    /// The length in items.
    fn count<T: Pod>(&self) -> Result<usize> {
        // The driver aligns every allocation to 256 bytes.
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= 256) };
        if !self.len().is_multiple_of(size_of::<T>()) {
            let message =
                format!("{} bytes are no whole number of {}", self.len(), type_name::<T>());
            return Err(Error::new(ErrorKind::Usage, message));
        }
        Ok(self.len() / size_of::<T>())
    }
}

impl DeviceBuffer {
    /// Lends the buffer to `f` as a `cudarc` view, for kernels and copies that read it. `f` queues
    /// them on `stream`, which is of the buffer's GPU. Nothing waits on the host.
    ///
    /// `f` must not capture a graph, which could run when the buffer has another owner. A stream that
    /// is capturing is refused, but a capture that begins and ends inside `f` is not noticed.
    pub fn read_on<T: Pod, R>(
        &self,
        stream: &Arc<CudaStream>,
        f: impl FnOnce(CudaView<'_, T>) -> R,
    ) -> Result<R> {
        self.check_stream(stream)?;
        self.guard().memory().view_on(stream, self.count::<T>()?, f)
    }

    /// Lends the buffer to `f` as [`read_on`](Self::read_on) does, for work that writes too.
    pub fn write_on<T: Pod, R>(
        &mut self,
        stream: &Arc<CudaStream>,
        f: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        self.check_stream(stream)?;
        let count = self.count::<T>()?;
        self.guard_mut().memory_mut().view_mut_on(stream, count, f)
    }

    /// Copies `items` in, takes their length, and waits for the copy.
    pub fn upload<T: Pod>(&mut self, items: &[T]) -> Result<()> {
        self.set_len(size_of_val(items))?;
        self.guard_mut().memory_mut().upload(bytemuck::cast_slice(items))
    }

    /// Copies the items out, once pending writes have ended.
    pub fn download<T: Pod>(&self) -> Result<Vec<T>> {
        let mut items = bytemuck::zeroed_vec(self.count::<T>()?);
        self.guard().memory().download(bytemuck::cast_slice_mut(&mut items))?;
        Ok(items)
    }

    fn check_stream(&self, stream: &CudaStream) -> Result<()> {
        let (ours, theirs) = (self.gpu().ordinal(), stream.context().ordinal());
        if ours != theirs {
            let message = format!(
                "a stream of GPU {theirs} cannot view a buffer on GPU {ours}: make one from buffer.gpu().context()"
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        Ok(())
    }
}

/// The host reaches a pinned buffer through slices.
///
/// Do not give these slices to `cudarc`'s copies. Those return at once for pinned memory, although
/// they are safe functions, and the buffer would not know of them. Use
/// [`copy_from`](Self::copy_from) or [`with_address`](Self::with_address).
impl PinnedBuffer {
    /// Returns the items, once pending writes have ended.
    pub fn as_slice<T: Pod>(&self) -> Result<&[T]> {
        let len = self.count::<T>()? * size_of::<T>();
        Ok(bytemuck::cast_slice(&self.guard().memory().bytes()?[..len]))
    }

    /// Returns the items for writing, once all pending work has ended.
    pub fn as_mut_slice<T: Pod>(&mut self) -> Result<&mut [T]> {
        let len = self.count::<T>()? * size_of::<T>();
        Ok(bytemuck::cast_slice_mut(&mut self.guard_mut().memory_mut().bytes_mut()?[..len]))
    }
}

impl<K: Kind> fmt::Debug for PoolBuffer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from {}", self.len(), self.guard().pool)
    }
}
