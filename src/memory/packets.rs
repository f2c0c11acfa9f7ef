//! The networks' own buffers in one NUMA zone, registered with a device or not.
#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam_queue::SegQueue;

use crate::sys::mapping::Mapping;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
use crate::sys::verbs::{Device, RemoteAccess, Span};

const SMALLEST_CLASS: u32 = 7;
const LARGEST_CLASS: u32 = 16;
const CHUNK_BYTES: usize = 256 << 10;

/// Bytes with one owner. Dropped instead of released, they are freed only with their whole chunk.
pub(crate) struct Packet {
    start: NonNull<u8>,
    len: usize,
    /// The device's key for a registered block.
    key: u32,
    _chunk: Arc<dyn Send + Sync>,
}

// SAFETY: a block is the only handle to its bytes, like a `Box<[u8]>`.
unsafe impl Send for Packet {}
// SAFETY: as above.
unsafe impl Sync for Packet {}

impl Deref for Packet {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised, and belong to this block alone.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Packet {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

pub(crate) struct PacketPool {
    /// `None` where it is unknown or there is only one.
    zone: Option<usize>,
    /// Free blocks, by power of two.
    classes: [SegQueue<Packet>; (LARGEST_CLASS - SMALLEST_CLASS + 1) as usize],
}

impl PacketPool {
    pub fn new(zone: Option<usize>) -> Self {
        Self { zone, classes: Default::default() }
    }

    /// A block of at least `len` bytes, up to 64 KiB. Any thread may take and release blocks.
    pub fn take(&self, len: usize) -> io::Result<Packet> {
        let size = len.next_power_of_two().max(1 << SMALLEST_CLASS);
        if let Some(block) = self.class(size).pop() {
            return Ok(block);
        }
        let memory = self.map(CHUNK_BYTES)?;
        let mut blocks = carve(&memory, memory.clone(), 0, CHUNK_BYTES / size, size);
        let first = blocks.pop().expect("a chunk holds several blocks");
        blocks.into_iter().for_each(|block| self.release(block));
        Ok(first)
    }

    pub fn release(&self, block: Packet) {
        self.class(block.len).push(block);
    }

    fn class(&self, size: usize) -> &SegQueue<Packet> {
        &self.classes[(size.ilog2() - SMALLEST_CLASS) as usize]
    }

    fn map(&self, len: usize) -> io::Result<Arc<Mapping>> {
        let memory = Mapping::private(len)?;
        if let Some(zone) = self.zone {
            memory.prefer_zone(0, len, zone);
        }
        Ok(Arc::new(memory))
    }
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
impl PacketPool {
    /// `count` blocks in one new chunk that is registered with `device`.
    pub fn registered(
        &self,
        device: &Arc<Device>,
        count: usize,
        size: usize,
    ) -> io::Result<Vec<Packet>> {
        let memory = self.map(count * size)?;
        let registration = device.register(&memory, 0, count * size, RemoteAccess::None)?;
        let key = registration.local_key();
        Ok(carve(&memory, Arc::new(registration), key, count, size))
    }
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
impl Packet {
    /// The first `len` bytes, for a work request.
    pub fn span(&self, len: usize) -> Span {
        assert!(len <= self.len);
        Span { start: self.start.as_ptr(), len, key: self.key }
    }

    pub fn capacity(&self) -> usize {
        self.len
    }
}

/// Cuts a fresh mapping, which `chunk` keeps alive, into disjoint blocks.
fn carve(
    memory: &Mapping,
    chunk: Arc<dyn Send + Sync>,
    key: u32,
    count: usize,
    len: usize,
) -> Vec<Packet> {
    (0..count)
        .map(|i| Packet { start: memory.at(i * len, len), len, key, _chunk: chunk.clone() })
        .collect()
}
