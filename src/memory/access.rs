//! Accesses to exposed blocks.
//!
//! While a block is exposed no Rust reference to it exists. All access is by copy or by atomic.
//!
//! Rust's memory model forbids races between atomics of different widths, so only atomics as wide as
//! the exposed items are let through. It also forbids a copy that races with an atomic or another
//! copy, which safe code can cause and no check can prevent, since devices copy too. Such a copy is
//! hidden from the compiler (see `copy_racing`), and on the hardware it only mixes bytes.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use super::host::HostMemory;
use super::layout::TABLE_OFFSET;
use crate::error::{Error, ErrorKind};
use crate::sync::access_count::AccessCount;
use crate::sync::primitives;
use crate::sys::copy::copy_racing;

const ENTRY_BYTES: usize = 64;

/// The name of a region among those of its rank. Safe code can make up any value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RegionId {
    pub(super) slot: u16,
    pub(super) generation: u32,
}

impl RegionId {
    pub fn to_bits(self) -> u64 {
        u64::from(self.slot) << 32 | u64::from(self.generation)
    }

    pub fn from_bits(bits: u64) -> Self {
        Self { slot: (bits >> 32) as u16, generation: bits as u32 }
    }
}

/// The error of an access that finds no open region that matches its handle.
#[cold]
pub(crate) fn closed_region_error(region: impl fmt::Display) -> Error {
    let why = "was released, or its handle is of another job or another item type";
    Error::new(ErrorKind::Region, format!("{region} {why}"))
}

/// An atomic operation, with its operands. On a narrower integer, their low bits count.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum AtomicOp {
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

impl HostMemory {
    /// Returns a region's entry in a rank's header: its access count, offset, length and item size.
    #[inline]
    pub(super) fn entry(&self, rank: usize, id: RegionId) -> &[primitives::AtomicU64; 4] {
        self.header_words(rank, TABLE_OFFSET + usize::from(id.slot) * ENTRY_BYTES)
    }

    /// As `access`, for a region of this rank.
    #[inline]
    pub fn own_access(&self, id: RegionId) -> Option<Access<'_>> {
        self.access(self.own as usize, id)
    }

    /// Begins an access to a region of the rank at this position. Returns `None` if the region is
    /// not open.
    #[inline]
    pub fn access(&self, rank: usize, id: RegionId) -> Option<Access<'_>> {
        let [access_count, offset, len, width] = self.entry(rank, id);
        let access_count = AccessCount(access_count);
        access_count.enter(id.generation).then(|| {
            // Relaxed: entering the access count orders these loads.
            let [offset, len, item_bytes] =
                [offset, len, width].map(|word| word.load(Ordering::Relaxed) as usize);
            Access { access_count, start: self.backing.mapping.at(offset, len), len, item_bytes }
        })
    }
}

/// An access to a region, which keeps the region from being retired. Its methods return `None`, and
/// touch nothing, for a range that is not wholly inside.
pub(crate) struct Access<'a> {
    access_count: AccessCount<'a>,
    start: NonNull<u8>,
    len: usize,
    item_bytes: usize,
}

impl Access<'_> {
    /// Returns the address of a part of the region, for a device that copies to or from it.
    #[cfg(feature = "cuda")]
    pub fn address_of(&self, part: Range<usize>) -> Option<NonNull<u8>> {
        self.at(part).and_then(NonNull::new)
    }

    #[inline]
    fn at(&self, range: Range<usize>) -> Option<*mut u8> {
        // SAFETY: inside the region, as just checked.
        (range.start <= range.end && range.end <= self.len)
            .then(|| unsafe { self.start.add(range.start).as_ptr() })
    }

    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Option<()> {
        let from = self.at(offset..offset.checked_add(into.len())?)?;
        // SAFETY: both are valid, and `into` is a reference, so it lies in no exposed region.
        unsafe { copy_racing(into.as_mut_ptr(), from, into.len()) };
        Some(())
    }

    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Option<()> {
        let into = self.at(offset..offset.checked_add(from.len())?)?;
        // SAFETY: as for `read`.
        unsafe { copy_racing(into, from.as_ptr(), from.len()) };
        Some(())
    }

    /// Copies a range to the same offsets of another region, for another thread to read.
    pub fn copy_to(&self, range: Range<usize>, target: &Access<'_>) -> Option<()> {
        let (from, into) = (self.at(range.clone())?, target.at(range.clone())?);
        // SAFETY: both are valid, and two regions that start apart do not overlap.
        (from != into).then(|| unsafe {
            let streamed = (&raw const STREAM).read_volatile()(into, from, range.len());
            copy_racing(into.add(streamed), from.add(streamed), range.len() - streamed);
        })
    }

    /// Returns the item at `offset`, if the region's items have the size of a `T`.
    #[inline]
    fn item<T>(&self, offset: usize) -> Option<*mut T> {
        let item = self.at(offset..offset.checked_add(size_of::<T>())?)?.cast::<T>();
        (self.item_bytes == size_of::<T>() && item.is_aligned()).then_some(item)
    }

    /// Applies an operation to the integer of `width` bytes at `offset`, and returns its previous
    /// value. It is SeqCst, so that programs can build locks and flags on it.
    #[inline]
    pub fn apply(&self, offset: usize, width: usize, op: AtomicOp) -> Option<u64> {
        macro_rules! on {
            ($word:expr) => {
                match op {
                    AtomicOp::FetchAdd(value) => $word.fetch_add(value as _, Ordering::SeqCst),
                    AtomicOp::CompareSwap { expected, new } => $word
                        .compare_exchange(
                            expected as _,
                            new as _,
                            Ordering::SeqCst,
                            Ordering::SeqCst,
                        )
                        .unwrap_or_else(|found| found),
                }
            };
        }
        Some(if width == 8 { on!(self.word64(offset)?) } else { on!(self.word32(offset)?).into() })
    }

    #[inline]
    pub fn word64(&self, offset: usize) -> Option<&AtomicU64> {
        // SAFETY: valid while `self` lives, and aligned. No plain reference to it exists, and all
        // atomics on the region have this width.
        self.item(offset).map(|word| unsafe { AtomicU64::from_ptr(word) })
    }

    #[inline]
    pub fn word32(&self, offset: usize) -> Option<&AtomicU32> {
        // SAFETY: as for `word64`.
        self.item(offset).map(|word| unsafe { AtomicU32::from_ptr(word) })
    }
}

impl Drop for Access<'_> {
    #[inline]
    fn drop(&mut self) {
        self.access_count.leave();
    }
}

/// An access to a part of one of this rank's regions, which a network may hold for as long as it
/// copies.
pub(crate) struct HeldAccess {
    memory: Arc<HostMemory>,
    id: RegionId,
    bytes: NonNull<[u8]>,
}

// SAFETY: any thread may end an access, and the bytes are only ever copied.
unsafe impl Send for HeldAccess {}

impl HeldAccess {
    /// Returns `None` if the region is not open, or the part is not wholly inside it.
    pub fn begin(memory: &Arc<HostMemory>, id: RegionId, at: usize, len: usize) -> Option<Self> {
        let access = memory.own_access(id)?;
        let start = NonNull::new(access.at(at..at.checked_add(len)?)?)?;
        std::mem::forget(access);
        Some(Self { memory: memory.clone(), id, bytes: NonNull::slice_from_raw_parts(start, len) })
    }

    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Drop for HeldAccess {
    fn drop(&mut self) {
        AccessCount(&self.memory.entry(self.memory.own as usize, self.id)[0]).leave();
    }
}

/// The streaming copy, hidden from the compiler for the same reason as in `copy_racing`.
static STREAM: unsafe fn(*mut u8, *const u8, usize) -> usize = crate::sys::copy::stream_if_large;
