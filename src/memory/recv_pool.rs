//! The pool of buffers for a network's packets in one NUMA zone, registered with a device or not.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam_queue::SegQueue;

use crate::sys::mapping::Mapping;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
use crate::sys::verbs::{Device, RemoteAccess, Sge};

const MIN_CLASS: u32 = 7;
const MAX_CLASS: u32 = 16;
const CHUNK_BYTES: usize = 256 << 10;
/// The number of unused chunks that a trim leaves to each size class.
const KEPT_CHUNKS: usize = 2;

/// A buffer for one packet, with one owner. If it is dropped instead of released to its pool, it is
/// freed only with its whole chunk.
pub(crate) struct PacketBuffer {
    start: NonNull<u8>,
    len: usize,
    /// The device's local key, if the packet is registered.
    key: u32,
    chunk: Arc<dyn Send + Sync>,
}

// SAFETY: a packet is the only handle to its bytes, like a `Box<[u8]>`.
unsafe impl Send for PacketBuffer {}
// SAFETY: as above.
unsafe impl Sync for PacketBuffer {}

impl Deref for PacketBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised, and belong to this packet alone.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for PacketBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

/// A lock-free pool of packet buffers. Its memory is private to the process, and counts against no
/// heap's limit.
pub(crate) struct PacketBufferPool {
    /// The pool's NUMA zone, or `None` if that is unknown or the host has only one.
    zone: Option<usize>,
    /// The free packets of each size class. The sizes are powers of two.
    classes: [SegQueue<PacketBuffer>; (MAX_CLASS - MIN_CLASS + 1) as usize],
}

impl PacketBufferPool {
    pub fn new(zone: Option<usize>) -> Self {
        Self { zone, classes: Default::default() }
    }

    /// Takes a packet of at least `len` bytes, up to 64 KiB. Any thread may take and release
    /// packets.
    pub fn take(&self, len: usize) -> io::Result<PacketBuffer> {
        let size = len.next_power_of_two().max(1 << MIN_CLASS);
        if let Some(packet) = self.class(size).pop() {
            return Ok(packet);
        }
        let memory = self.map(CHUNK_BYTES)?;
        let mut packets = split_chunk(&memory, memory.clone(), 0, CHUNK_BYTES / size, size);
        let first = packets.pop().expect("a chunk holds several packets");
        packets.into_iter().for_each(|packet| self.release(packet));
        Ok(first)
    }

    pub fn release(&self, packet: PacketBuffer) {
        self.class(packet.len).push(packet);
    }

    /// Unmaps the chunks that have no packet in use, except for a few. A concurrent `take` may find
    /// its class empty, and then maps another chunk.
    pub fn trim(&self) {
        for (class, size) in self.classes.iter().zip(MIN_CLASS..) {
            let per_chunk = CHUNK_BYTES >> size;
            if class.len() <= KEPT_CHUNKS * per_chunk {
                continue;
            }
            let mut by_chunk = BTreeMap::<_, Vec<_>>::new();
            for packet in std::iter::from_fn(|| class.pop()).take(class.len()) {
                by_chunk.entry(Arc::as_ptr(&packet.chunk).addr()).or_default().push(packet);
            }
            let (mut unused, used): (Vec<_>, Vec<_>) =
                by_chunk.into_values().partition(|packets| packets.len() == per_chunk);
            let kept = unused.drain(..unused.len().min(KEPT_CHUNKS));
            kept.chain(used).flatten().for_each(|packet| class.push(packet));
        }
    }

    fn class(&self, size: usize) -> &SegQueue<PacketBuffer> {
        &self.classes[(size.ilog2() - MIN_CLASS) as usize]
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
impl PacketBufferPool {
    /// Makes `count` packets in one new chunk that is registered with `device`.
    pub fn registered(
        &self,
        device: &Arc<Device>,
        count: usize,
        size: usize,
    ) -> io::Result<Vec<PacketBuffer>> {
        let memory = self.map(count * size)?;
        let registration = device.register(&memory, 0, count * size, RemoteAccess::None)?;
        let key = registration.local_key();
        Ok(split_chunk(&memory, Arc::new(registration), key, count, size))
    }
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
impl PacketBuffer {
    /// Returns the packet's first `len` bytes, for a work request.
    pub fn span(&self, len: usize) -> Sge {
        assert!(len <= self.len);
        Sge { start: self.start.as_ptr(), len, key: self.key }
    }

    pub fn capacity(&self) -> usize {
        self.len
    }
}

/// Splits a fresh mapping, which `chunk` keeps alive, into `count` disjoint packets.
fn split_chunk(
    memory: &Mapping,
    chunk: Arc<dyn Send + Sync>,
    key: u32,
    count: usize,
    len: usize,
) -> Vec<PacketBuffer> {
    (0..count)
        .map(|i| PacketBuffer { start: memory.at(i * len, len), len, key, chunk: chunk.clone() })
        .collect()
}
