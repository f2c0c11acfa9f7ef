//! A pool's buffer, and the ways to its bytes.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, CudaView, CudaViewMut};

use super::{Device, Gpu, Kind, Loan, Pinned};
use crate::error::{Error, ErrorKind, Result};

const IN_A_CALL: &str = "only a call that owns the buffer takes its loan";

/// Bytes on loan from a [`Pool`](super::Pool), with whatever they held before.
///
/// It knows the GPU work that was queued through its methods. Later work on any stream is ordered
/// behind that, the host's accesses wait for it, and after a drop the pool lends the buffer again
/// only when that work has ended. A drop waits only if it frees the memory: when the pool is closed
/// or gone.
///
/// To share it, put it in an [`Arc`]: reading needs only `&self`.
pub struct PoolBuffer<K> {
    pub(crate) loan: Option<Loan>,
    _kind: PhantomData<K>,
}

/// A buffer in a GPU's memory.
pub type DeviceBuffer = PoolBuffer<Device>;

/// A buffer in pinned host memory.
pub type PinnedBuffer = PoolBuffer<Pinned>;

impl<K: Kind> PoolBuffer<K> {
    pub(crate) fn new(loan: Loan) -> Self {
        Self { loan: Some(loan), _kind: PhantomData }
    }

    fn loan(&self) -> &Loan {
        self.loan.as_ref().expect(IN_A_CALL)
    }

    fn loan_mut(&mut self) -> &mut Loan {
        self.loan.as_mut().expect(IN_A_CALL)
    }

    /// How many bytes count, for views, copies and calls. At first, all do.
    pub fn len(&self) -> usize {
        self.loan().len
    }

    /// Whether none does.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of its pool's buffers.
    pub fn capacity(&self) -> usize {
        self.loan().stock.buffer_bytes
    }

    /// The GPU of its pool.
    pub fn gpu(&self) -> Gpu {
        self.loan().stock.gpu
    }

    /// Makes so many bytes count, up to the capacity. No byte changes.
    pub fn set_len(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.capacity() {
            let message = format!("{bytes} bytes do not fit in a buffer of {}", self.capacity());
            return Err(Error::new(ErrorKind::Usage, message));
        }
        self.loan_mut().len = bytes;
        Ok(())
    }

    /// Queues a copy of `source` on `stream`, and takes its length. Either buffer may be dropped
    /// or sent at once.
    pub fn copy_from(&mut self, source: &PoolBuffer<impl Kind>, stream: &CudaStream) -> Result<()> {
        self.set_len(source.len())?;
        let source = (source.loan().memory(), 0..source.len());
        self.loan_mut().memory_mut().copy_from(0, source, stream).map(drop)
    }

    /// Gives the buffer's address to `f`, for a library that takes pointers. `f` may queue any
    /// work on it, on `stream` alone.
    pub fn with_address<R>(&mut self, stream: &CudaStream, f: impl FnOnce(u64) -> R) -> Result<R> {
        self.loan_mut().memory_mut().write_on(stream, f)
    }

    /// Waits until no work on it is pending, and reports a failure of that work.
    pub fn synchronize(&self) -> Result<()> {
        self.loan().memory().pending().iter().try_for_each(|work| work.wait())
    }

    /// The length in items.
    fn count<T: Pod>(&self) -> Result<usize> {
        // The driver aligns every allocation so far.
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
    pub fn read_on<T: Pod, R>(
        &self,
        stream: &Arc<CudaStream>,
        f: impl FnOnce(CudaView<'_, T>) -> R,
    ) -> Result<R> {
        self.check(stream)?;
        self.loan().memory().view_on(stream, self.count::<T>()?, f)
    }

    /// As [`read_on`](Self::read_on), for work that writes too.
    pub fn write_on<T: Pod, R>(
        &mut self,
        stream: &Arc<CudaStream>,
        f: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        self.check(stream)?;
        let count = self.count::<T>()?;
        self.loan_mut().memory_mut().view_mut_on(stream, count, f)
    }

    /// Copies `items` in, takes their length, and waits for the copy.
    pub fn upload<T: Pod>(&mut self, items: &[T]) -> Result<()> {
        self.set_len(size_of_val(items))?;
        self.loan_mut().memory_mut().upload(bytemuck::cast_slice(items))
    }

    /// Copies the items out, once pending writes have ended.
    pub fn download<T: Pod>(&self) -> Result<Vec<T>> {
        let mut items = bytemuck::zeroed_vec(self.count::<T>()?);
        self.loan().memory().download(bytemuck::cast_slice_mut(&mut items))?;
        Ok(items)
    }

    fn check(&self, stream: &CudaStream) -> Result<()> {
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

/// Do not give these slices to `cudarc`'s copies. Those return at once for pinned memory, although
/// they are safe functions, and the buffer would not know of them. Use
/// [`copy_from`](Self::copy_from) or [`with_address`](Self::with_address).
impl PinnedBuffer {
    /// The items, once pending writes have ended.
    pub fn as_slice<T: Pod>(&self) -> Result<&[T]> {
        let len = self.count::<T>()? * size_of::<T>();
        Ok(bytemuck::cast_slice(&self.loan().memory().bytes()?[..len]))
    }

    /// The items, once all pending work has ended.
    pub fn as_mut_slice<T: Pod>(&mut self) -> Result<&mut [T]> {
        let len = self.count::<T>()? * size_of::<T>();
        Ok(bytemuck::cast_slice_mut(&mut self.loan_mut().memory_mut().bytes_mut()?[..len]))
    }
}

impl<K: Kind> fmt::Debug for PoolBuffer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from {}", self.len(), self.loan().stock)
    }
}
