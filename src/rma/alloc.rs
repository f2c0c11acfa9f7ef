//! The allocation of buffers.

use bytemuck::Pod;

use crate::error::Result;
use crate::memory::{Buffer, Purpose};
use crate::worker::Worker;

/// # Buffers
///
/// A buffer lies in this worker's NUMA zone. Making one fails only if the rank's memory limit or
/// its locked-memory limit is reached.
impl Worker {
    /// Makes a buffer of `len` zeros.
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.buffer_unfilled(len)?;
        bytemuck::fill_zeroes(&mut buffer);
        Ok(buffer)
    }

    /// Makes a buffer of `len` items that hold whatever its memory held before, for code that
    /// writes all of them anyway.
    #[inline]
    pub fn buffer_unfilled<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::unfilled(self.allocator(), Purpose::Buffers, len)
    }

    /// Makes a buffer with a copy of `items`.
    pub fn buffer_from<T: Pod>(&self, items: &[T]) -> Result<Buffer<T>> {
        Buffer::copy_of(self.allocator(), items)
    }
}
