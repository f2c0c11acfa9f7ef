//! Pinning a queue's messages for CUDA.
#![allow(unsafe_code)]

use std::fmt;

use super::api::Queue;
use crate::error::Result;
use crate::gpu::{Allocation, Gpu, pinned_budget};
use crate::sys::cuda::Memory;

/// Keeps a queue's memory pinned for CUDA in this process, until it is dropped. Made by
/// [`Queue::pin`].
///
/// ```no_run
/// # use rankwire::queue::{Queue, QueueConfig};
/// let queue = Queue::create(QueueConfig::new(1 << 20))?;
/// let _pinned = queue.pin(rankwire::gpu::Gpu::new(0)?)?;
/// # Ok::<(), rankwire::Error>(())
/// ```
#[must_use = "dropping it unpins the queue"]
pub struct Pinning {
    _memory: Memory,
    _allocation: Allocation,
}

impl Queue {
    /// Pins the memory of all messages, so that every GPU copies straight from and to them through
    /// this handle and its clones. It counts against [`pinned_budget`]. While a handle is pinned,
    /// pinning it again is an error.
    ///
    /// [`DeviceBuffer::upload`](crate::gpu::DeviceBuffer::upload) waits for its copy. A copy that
    /// you queue on a stream now ends later, so keep the message until it has.
    pub fn pin(&self, gpu: Gpu) -> Result<Pinning> {
        let data = self.handle.data();
        let reservation = pinned_budget().reserve(data.len())?;
        // SAFETY: the handle keeps the pages, and no copy is made through the result.
        let memory = unsafe {
            Memory::register(gpu.device(), data.cast(), data.len(), self.handle.clone())
        }?;
        Ok(Pinning { _memory: memory, _allocation: reservation.commit() })
    }
}

impl fmt::Debug for Pinning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinning").finish_non_exhaustive()
    }
}
