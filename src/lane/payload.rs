//! Slices and buffers in a frame: written into it, or attached to it as blocks.
//!
//! ```text
//! inline   = length:u64 [padding:u8 zeros] items        padding only if the items need alignment
//! attached = (1 << 63 | index):u64                      among the blocks that precede the frame
//! ```
//!
//! Blocks travel beside the bytes, never in them, so no decoding can give one two owners.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;

use bytemuck::Pod;

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Allocator, Block, Buffer, Purpose};
use crate::protocol::codec::{CodecError, take, take_array};
use crate::transport::ZeroCopy;

/// The bit of a length word that makes it the index of a block.
const ATTACHED: u64 = 1 << 63;
/// The alignment that every transport keeps for frames.
const FRAME_ALIGNMENT: usize = 8;

/// The blocks of an open frame.
pub(super) struct OutgoingBlocks {
    pub blocks: Vec<Block>,
    pub allocator: Allocator,
    pub zero_copy: ZeroCopy,
}

impl OutgoingBlocks {
    /// Copies `bytes` into a block. Returns `None` if they are few, or there is no memory, and they
    /// then go in packets.
    #[inline]
    pub fn copy_if_large(&self, bytes: &[u8]) -> Option<Block> {
        (bytes.len() >= self.zero_copy.min_bounce_bytes?).then(|| self.copy(bytes).ok())?
    }

    fn copy(&self, bytes: &[u8]) -> Result<Block> {
        if self.zero_copy.is_shared {
            self.allocator.copy_for_another_core(bytes)
        } else {
            self.allocator.copy_of(Purpose::Bounce, bytes)
        }
    }
}

/// The open frame that an argument is encoded into.
pub struct Encoder<'a> {
    pub(crate) bytes: &'a mut Vec<u8>,
    /// The frame's blocks, and the length at which it is full, which each block brings nearer. `None`
    /// if everything must be copied into `bytes`.
    pub(super) outgoing: Option<(&'a mut OutgoingBlocks, &'a mut usize)>,
}

impl<'a> Encoder<'a> {
    /// An encoder that copies everything into `bytes`.
    pub(crate) fn inline(bytes: &'a mut Vec<u8>) -> Self {
        Self { bytes, outgoing: None }
    }

    #[inline]
    pub(crate) fn put_slice<T: Pod>(&mut self, items: &[T]) {
        let bytes = if size_of::<T>() == 0 { &[] } else { bytemuck::cast_slice(items) };
        if let Some(block) =
            self.outgoing.as_ref().and_then(|(outgoing, _)| outgoing.copy_if_large(bytes))
        {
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

    pub(crate) fn put_buffer<T: Pod>(&mut self, buffer: Buffer<T>) -> Result<(), CodecError> {
        match &self.outgoing {
            Some((outgoing, _)) if size_of_val(&*buffer) >= outgoing.zero_copy.min_buffer_bytes => {
                let block = buffer
                    .into_block(&outgoing.allocator)
                    .map_err(CodecError::wrap)?
                    .expect("it is not empty");
                // Another rank's block needs a registration, which a locked-memory limit could refuse.
                if block.is_own() || outgoing.zero_copy.min_bounce_bytes.is_some() {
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
    pub(crate) fn next_block_index(&self) -> u32 {
        self.outgoing.as_ref().map_or(0, |(outgoing, _)| outgoing.blocks.len() as u32)
    }

    fn attach(&mut self, block: Block) {
        self.bytes.extend((ATTACHED | u64::from(self.next_block_index())).to_le_bytes());
        let (outgoing, full_at) = self.outgoing.as_mut().expect("the callers checked");
        **full_at = full_at.saturating_sub(block.size());
        outgoing.blocks.push(block);
    }
}

/// What a prelude has brought for the call behind it, in the order of encoding. Only the layer that
/// sent the prelude knows the type.
pub(crate) type PreludeItems = VecDeque<Box<dyn Any>>;

/// The blocks of a frame or a reply, with their indices. An error stands for one that there was no
/// memory for.
pub(crate) type Blocks = VecDeque<(u32, Result<Block>)>;

/// What came beside the bytes of a frame or a reply.
#[derive(Default)]
pub(crate) struct Attachments {
    blocks: RefCell<Blocks>,
    /// The prelude's items, which are for the frame's first call alone.
    pub prelude: RefCell<PreludeItems>,
}

impl Attachments {
    pub fn from_blocks(blocks: Blocks) -> Self {
        Self { blocks: blocks.into(), prelude: RefCell::default() }
    }

    /// Returns the blocks, which unlike a prelude's items can go to another thread.
    pub fn into_blocks(self) -> Blocks {
        self.blocks.into_inner()
    }

    pub fn set(&self, blocks: Vec<Result<Block>>, prelude: PreludeItems) {
        *self.blocks.borrow_mut() = (0..).zip(blocks).collect();
        self.prelude.replace(prelude);
    }

    /// Exchanges all that the two hold.
    pub fn swap(&self, other: &Self) {
        self.blocks.swap(&other.blocks);
        self.prelude.swap(&other.prelude);
    }

    /// The memory that the blocks of this purpose take.
    pub fn bytes(&self, purpose: Purpose) -> usize {
        let blocks = self.blocks.borrow();
        let blocks = blocks.iter().flat_map(|(_, block)| block);
        blocks.filter(|block| block.purpose() == purpose).map(Block::size).sum()
    }

    /// Takes out the blocks with these indices, and the prelude's items.
    pub fn split_off(&self, indices: Range<u32>) -> Self {
        let mut all = self.blocks.borrow_mut();
        let [start, end] = [indices.start, indices.end]
            .map(|bound| all.partition_point(|(index, _)| *index < bound));
        let blocks = RefCell::new(all.drain(start..end.max(start)).collect());
        Self { blocks, prelude: self.prelude.take().into() }
    }

    fn take(&self, wanted: u32) -> Result<Block> {
        let mut blocks = self.blocks.borrow_mut();
        let at = blocks.binary_search_by_key(&wanted, |(index, _)| *index);
        let found = at.ok().and_then(|at| blocks.remove(at));
        found.map_or_else(
            || Err(Error::new(ErrorKind::Codec, "its block is missing")),
            |(_, block)| block,
        )
    }
}

/// What decoding needs besides the bytes.
#[derive(Clone, Copy)]
pub struct DecodeContext<'a> {
    pub(crate) allocator: &'a Allocator,
    pub(crate) attachments: &'a Attachments,
}

/// Where the items of a slice or a buffer are.
enum SliceLocation<'a> {
    /// In the frame: their bytes, and their number.
    Inline(&'a [u8], usize),
    Block(Block),
}

impl DecodeContext<'_> {
    #[inline]
    fn find<'a, T: Pod>(self, input: &mut &'a [u8]) -> Result<SliceLocation<'a>, CodecError> {
        let word = u64::from_le_bytes(take_array(input)?);
        // Only a slice of zero-sized items can have a length with that bit.
        if word & ATTACHED != 0 && size_of::<T>() > 0 {
            return self
                .attachments
                .take(word as u32)
                .map(SliceLocation::Block)
                .map_err(CodecError::wrap);
        }
        if align_of::<T>() > 1 {
            let [padding] = take_array(input)?;
            take(input, padding.into())?;
        }
        Ok(SliceLocation::Inline(
            take(input, (word as usize).saturating_mul(size_of::<T>()))?,
            word as usize,
        ))
    }

    /// Decodes a slice, and passes it to `f` with the number of bytes that are left.
    #[inline]
    pub(crate) fn with_slice<T: Pod, R>(
        self,
        input: &mut &[u8],
        f: impl FnOnce(&[T], usize) -> R,
    ) -> Result<R, CodecError> {
        let found = self.find::<T>(input)?;
        let (bytes, len) = match &found {
            SliceLocation::Inline(bytes, len) => (*bytes, *len),
            SliceLocation::Block(block) => (&block[..], block.len() / size_of::<T>().max(1)),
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

    pub(crate) fn take_buffer<T: Pod>(self, input: &mut &[u8]) -> Result<Buffer<T>, CodecError> {
        let block = match self.find::<T>(input)? {
            SliceLocation::Block(block) => Some(block),
            SliceLocation::Inline([], _) => None,
            SliceLocation::Inline(bytes, _) => {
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
