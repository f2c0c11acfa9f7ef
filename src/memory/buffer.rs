//! [`Buffer`], the public, typed form of a block.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::allocator::Allocator;
use super::block::Block;
use super::heap::Purpose;
use super::size_class::ALIGNMENT;
use crate::error::Result;

/// An owned slice in registered, shared memory, which moves between ranks without being copied.
///
/// [`Worker::buffer`](crate::Worker::buffer) makes one in the worker's NUMA zone. As an argument or
/// a reply, alone or in a [`Parcel`](crate::Parcel), it moves by reference inside a host. Between
/// hosts, the network reads it and writes its new memory directly, unless it is small. Wherever it is
/// dropped, it returns to its allocator.
///
/// `T` must have a size, and an alignment of at most 64 bytes.
///
/// ```
/// # use rankwire::Buffer;
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// let mut samples = w.buffer::<f32>(1 << 20)?;
/// samples.fill(1.0);
/// let double = |_: &_, mut samples: Buffer<f32>| {
///     samples.iter_mut().for_each(|sample| *sample *= 2.0);
///     samples
/// };
/// assert_eq!(w.call(1, double, samples).wait()?[7], 2.0);
/// # Ok(()) }).unwrap();
/// ```
pub struct Buffer<T> {
    /// The buffer's memory, or `None` if the buffer is empty.
    block: Option<Block>,
    _items: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// Wraps a block, which must hold a whole number of items.
    #[inline]
    pub(crate) fn new(block: Option<Block>) -> Self {
        const {
            assert!(
                size_of::<T>() > 0 && align_of::<T>() <= ALIGNMENT,
                "the items of a Buffer need a size, and an alignment of at most 64 bytes"
            );
        }
        Self { block, _items: PhantomData }
    }

    /// Allocates `len` items, which keep whatever their bytes held before.
    #[inline]
    pub(crate) fn unfilled(allocator: &Allocator, purpose: Purpose, len: usize) -> Result<Self> {
        let allocate = || allocator.allocate(purpose, len.saturating_mul(size_of::<T>()));
        Ok(Self::new((len > 0).then(allocate).transpose()?))
    }

    pub(crate) fn copy_of(allocator: &Allocator, items: &[T]) -> Result<Self> {
        let mut buffer = Self::unfilled(allocator, Purpose::Buffers, items.len())?;
        buffer.copy_from_slice(items);
        Ok(buffer)
    }

    /// Returns the buffer's block, in `allocator`'s mapping. Only a buffer that outlived another
    /// runtime is copied for that.
    pub(crate) fn into_block(self, allocator: &Allocator) -> Result<Option<Block>> {
        match self.block {
            Some(block) if !block.belongs_to(&allocator.memory) => {
                allocator.copy_of(Purpose::Buffers, &block).map(Some)
            }
            block => Ok(block),
        }
    }

    /// Reinterprets the bytes, which must be a whole number of `U`s.
    pub(crate) fn cast<U: Pod>(self) -> Buffer<U> {
        Buffer::new(self.block)
    }

    /// Keeps the first `len` items. Only those move between ranks, but all the memory stays in use.
    pub fn truncate(&mut self, len: usize) {
        self.block.take_if(|_| len == 0);
        self.block.iter_mut().for_each(|block| block.truncate(len.saturating_mul(size_of::<T>())));
    }
}

impl<T: Pod> Default for Buffer<T> {
    /// An empty buffer.
    fn default() -> Self {
        Self::new(None)
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.block.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        self.block.as_deref_mut().map_or(&mut [], bytemuck::cast_slice_mut)
    }
}

impl<T: Pod> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}
