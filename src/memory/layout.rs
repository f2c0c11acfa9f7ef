//! The layout of the mapping that holds the heaps of all the ranks that share memory.
//!
//! ```text
//! mapping = for each rank: header, heap for buffers, bounce heap
//! header  = head of the remote-free list; table of exposed regions
//! ```
//!
//! The mapping is address space only: a page takes memory once it is touched.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

/// The unit in which heaps grow and shrink, which is a huge page on most hosts. A zone's first chunk is one granule.
pub(super) const GRANULE: usize = 2 << 20;
/// The size of the header of each rank's part.
pub(super) const HEADER_BYTES: usize = 3 * GRANULE;
/// The offset of the table of exposed regions in a rank's header.
pub(super) const TABLE_OFFSET: usize = GRANULE;

/// The number of times that a heap had discarded pages when it made a chunk. After a wrap it goes
/// on from 1.
pub(super) type DiscardEpoch = u32;

/// Where a block lies in the host's mapping, and which heap it returns to.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Location {
    pub offset: usize,
    pub size: usize,
    pub epoch: DiscardEpoch,
    /// The position of the rank that allocated the block, among those that share the mapping.
    pub owner: u16,
    pub purpose: u8,
    pub zone: u8,
}

/// Returns the numbers of the granules that a range has bytes in.
pub(super) fn granules_touching(range: &Range<usize>) -> Range<usize> {
    range.start / GRANULE..range.end.div_ceil(GRANULE)
}
