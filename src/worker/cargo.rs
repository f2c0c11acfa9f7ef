//! Slices and buffers in a frame: written into it, or attached to it as blocks.
//!
//! ```text
//! inline   = length:u64 [padding:u8 zeros] items        padding only if the items need alignment
//! attached = (1 << 63 | index):u64                      among the blocks that precede the frame
//! ```
//!
//! Blocks travel beside the bytes, never in them, so no decoding can give one two owners.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;

use bytemuck::Pod;

use super::loans::Landed;
use crate::error::Result;
use crate::memory::{Allocator, Block, Buffer, Purpose};
use crate::protocol::codec::{CodecError, take, take_array};

const ATTACHED: u64 = 1 << 63;
/// Every transport keeps frames aligned to this.
const FRAME_ALIGNMENT: usize = 8;

/// The blocks of an open frame, on a lane that can move blocks.
pub(super) struct Hold {
    pub blocks: Vec<Block>,
    pub allocator: Allocator,
    /// From this size, bytes are copied into a block instead of being cut into packets.
    pub bulk_from: usize,
}

impl Hold {
    /// `None` if the bytes are few, or there is no memory. They then go in packets.
    #[inline]
    pub fn copy_if_large(&self, bytes: &[u8]) -> Option<Block> {
        (bytes.len() >= self.bulk_from)
            .then(|| self.allocator.copy_of(Purpose::Bounce, bytes).ok())?
    }
}

/// Where an argument is encoded to.
pub struct Output<'a> {
    pub(super) bytes: &'a mut Vec<u8>,
    /// With the length at which the frame is full, which each block brings nearer.
    pub(super) hold: Option<(&'a mut Hold, &'a mut usize)>,
}

impl Output<'_> {
    #[inline]
    pub(super) fn put_slice<T: Pod>(&mut self, items: &[T]) {
        let bytes = if size_of::<T>() == 0 { &[] } else { bytemuck::cast_slice(items) };
        if let Some(block) = self.hold.as_ref().and_then(|(hold, _)| hold.copy_if_large(bytes)) {
            return self.attach(block);
        }
        self.bytes.extend((items.len() as u64).to_le_bytes());
        if align_of::<T>() > 1 {
            let start =
                (self.bytes.len() + 1).next_multiple_of(align_of::<T>().min(FRAME_ALIGNMENT));
            self.bytes.push((start - self.bytes.len() - 1) as u8);
            self.bytes.resize(start, 0);
        }
        self.bytes.extend_from_slice(bytes);
    }

    pub(super) fn put_buffer<T: Pod>(&mut self, buffer: Buffer<T>) -> Result<(), CodecError> {
        match &self.hold {
            Some((hold, _)) if !buffer.is_empty() => {
                let block = buffer
                    .into_block(&hold.allocator)
                    .map_err(CodecError::wrap)?
                    .expect("it is not empty");
                // Another rank's block needs a registration, which a locked-memory limit could refuse.
                if block.is_own() || hold.bulk_from != usize::MAX {
                    self.attach(block)
                } else {
                    self.put_slice(&Buffer::<T>::new(Some(block)))
                }
            }
            _ => self.put_slice(&buffer),
        }
        Ok(())
    }

    /// The index that the next block will get.
    pub(super) fn attached(&self) -> u32 {
        self.hold.as_ref().map_or(0, |(hold, _)| hold.blocks.len() as u32)
    }

    fn attach(&mut self, block: Block) {
        self.bytes.extend((ATTACHED | u64::from(self.attached())).to_le_bytes());
        let (hold, full_at) = self.hold.as_mut().expect("the callers checked");
        **full_at = full_at.saturating_sub(block.size());
        hold.blocks.push(block);
    }
}

/// The blocks that came with a frame or a reply, with their indices. An error stands for one that
/// there was no memory for.
#[derive(Default)]
pub(super) struct Attached {
    blocks: RefCell<VecDeque<(u32, Result<Block>)>>,
    /// The pool buffers of the frame's first call. No other call has any.
    pub landed: RefCell<Landed>,
}

impl Attached {
    pub fn set(&self, blocks: Vec<Result<Block>>, landed: Landed) {
        *self.blocks.borrow_mut() = (0..).zip(blocks).collect();
        self.landed.replace(landed);
    }

    /// Exchanges all that the two hold.
    pub fn swap(&self, other: &Self) {
        self.blocks.swap(&other.blocks);
        self.landed.swap(&other.landed);
    }

    /// The memory of the blocks that serve this purpose.
    pub fn bytes(&self, purpose: Purpose) -> usize {
        let blocks = self.blocks.borrow();
        let blocks = blocks.iter().flat_map(|(_, block)| block);
        blocks.filter(|block| block.purpose() == purpose).map(Block::size).sum()
    }

    /// Takes these indices.
    pub fn split_off(&self, indices: Range<u32>) -> Self {
        let blocks = RefCell::new(indices.map(|index| (index, self.take(index))).collect());
        Self { blocks, landed: self.landed.take().into() }
    }

    fn take(&self, wanted: u32) -> Result<Block> {
        let mut blocks = self.blocks.borrow_mut();
        let at = blocks.binary_search_by_key(&wanted, |(index, _)| *index);
        let found = at.ok().and_then(|at| blocks.remove(at));
        found.map_or_else(
            || Err(crate::Error::new(crate::ErrorKind::Codec, "its block is missing")),
            |(_, block)| block,
        )
    }
}

/// What decoding needs besides the bytes.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub(super) allocator: &'a Allocator,
    pub(super) attached: &'a Attached,
}

enum Found<'a> {
    /// With the number of items.
    Inline(&'a [u8], usize),
    Attached(Block),
}

impl Source<'_> {
    #[inline]
    fn find<'a, T: Pod>(self, input: &mut &'a [u8]) -> Result<Found<'a>, CodecError> {
        let word = u64::from_le_bytes(take_array(input)?);
        // Only a slice of nothing can be so long.
        if word & ATTACHED != 0 && size_of::<T>() > 0 {
            return self.attached.take(word as u32).map(Found::Attached).map_err(CodecError::wrap);
        }
        if align_of::<T>() > 1 {
            let [padding] = take_array(input)?;
            take(input, padding.into())?;
        }
        Ok(Found::Inline(
            take(input, (word as usize).saturating_mul(size_of::<T>()))?,
            word as usize,
        ))
    }

    /// `f` also gets the number of bytes that are left.
    #[inline]
    pub(super) fn lend_slice<T: Pod, R>(
        self,
        input: &mut &[u8],
        f: impl FnOnce(&[T], usize) -> R,
    ) -> Result<R, CodecError> {
        let found = self.find::<T>(input)?;
        let (bytes, len) = match &found {
            Found::Inline(bytes, len) => (*bytes, *len),
            Found::Attached(block) => (&block[..], block.len() / size_of::<T>().max(1)),
        };
        let copy;
        let items = match bytemuck::try_cast_slice(bytes) {
            Ok(items) if size_of::<T>() > 0 => items,
            _ => {
                copy = aligned_copy(bytes, len);
                &copy
            }
        };
        Ok(f(items, input.len()))
    }

    pub(super) fn take_buffer<T: Pod>(self, input: &mut &[u8]) -> Result<Buffer<T>, CodecError> {
        let block = match self.find::<T>(input)? {
            Found::Attached(block) => Some(block),
            Found::Inline([], _) => None,
            Found::Inline(bytes, _) => {
                Some(self.allocator.copy_of(Purpose::Buffers, bytes).map_err(CodecError::wrap)?)
            }
        };
        Ok(Buffer::new(block))
    }
}

#[cold]
fn aligned_copy<T: Pod>(bytes: &[u8], len: usize) -> Vec<T> {
    if size_of::<T>() == 0 {
        bytemuck::zeroed_vec(len)
    } else {
        bytemuck::pod_collect_to_vec(bytes)
    }
}
