//! The send buffers of one zone, and each peer's share of them.
//!
//! A peer gets a buffer only while it holds fewer than are free. So one that has stalled holds at
//! most half of the pool, a second a quarter, and so on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crossbeam_queue::ArrayQueue;

use crate::memory::PacketBuffer;
use crate::sys::verbs::Sge;

/// The send buffers of one zone.
pub(super) struct SendPool {
    free: ArrayQueue<PacketBuffer>,
    /// The number of buffers that hold messages to each rank. Relaxed: the counts guard no memory, and
    /// the fences of the demultiplexer's request for room order them against sleep.
    held: Box<[AtomicU32]>,
}

/// A message in a buffer of a pool. Dropping it gives the buffer back.
pub(super) struct SendBuffer {
    /// `None` only during the drop.
    buffer: Option<PacketBuffer>,
    len: usize,
    peer: usize,
    pool: Arc<SendPool>,
}

impl SendPool {
    pub fn new(buffers: Vec<PacketBuffer>, ranks: usize) -> Arc<Self> {
        let free = ArrayQueue::new(buffers.len());
        buffers.into_iter().for_each(|buffer| drop(free.push(buffer)));
        Arc::new(Self { free, held: (0..ranks).map(|_| AtomicU32::new(0)).collect() })
    }

    /// Copies `parts` into one buffer for the rank `peer`. Returns `None` if that rank has its share.
    pub fn copy_of(self: &Arc<Self>, parts: [&[u8]; 2], peer: usize) -> Option<SendBuffer> {
        if self.held[peer].load(Ordering::Relaxed) as usize >= self.free.len() {
            return None;
        }
        let (mut buffer, len) = (self.free.pop()?, parts[0].len() + parts[1].len());
        self.held[peer].fetch_add(1, Ordering::Relaxed);
        let (head, tail) = buffer[..len].split_at_mut(parts[0].len());
        head.copy_from_slice(parts[0]);
        tail.copy_from_slice(parts[1]);
        Some(SendBuffer { buffer: Some(buffer), len, peer, pool: self.clone() })
    }

    /// Whether messages to the rank `peer` hold buffers.
    pub fn is_held_by(&self, peer: usize) -> bool {
        self.held[peer].load(Ordering::Relaxed) > 0
    }
}

impl SendBuffer {
    pub fn span(&self) -> Sge {
        self.buffer.as_ref().expect("it has not been dropped").span(self.len)
    }

    /// Whether at most half of the pool is free. No peer is refused a buffer before that.
    pub fn is_pool_low(&self) -> bool {
        self.pool.free.len() <= self.pool.free.capacity() / 2
    }
}

impl Drop for SendBuffer {
    fn drop(&mut self) {
        self.pool.held[self.peer].fetch_sub(1, Ordering::Relaxed);
        // The queue has room for all of the pool's buffers.
        drop(self.buffer.take().map(|buffer| self.pool.free.push(buffer)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::PacketBufferPool;

    #[test]
    fn each_stalled_peer_leaves_half_of_what_was_free() {
        let zone = PacketBufferPool::new(None);
        let pool = SendPool::new((0..128).map(|_| zone.take(128).unwrap()).collect(), 3);
        let take_all =
            |peer| Vec::from_iter(std::iter::from_fn(|| pool.copy_of([&[1], &[2]], peer)));
        let held = [0, 1, 2].map(take_all);
        assert_eq!(held.each_ref().map(Vec::len), [64, 32, 16]);
        drop(held);
        let held = take_all(2);
        assert!(held.len() == 64 && held[0].is_pool_low());
    }
}
