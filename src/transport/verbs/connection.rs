//! The sending side of a queue pair: slots, buffers and selective signalling.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use crossbeam_queue::ArrayQueue;

use crate::memory::Block;
use crate::sys::sync::lock;
use crate::sys::verbs::{Payload, QueuePair};

/// Marks the ids of sends. The low 32 bits are the send's number.
pub(super) const SEND_ID: u64 = 1 << 63;

/// Registered buffers for the sends from one zone.
pub(super) type SendPool = ArrayQueue<Block>;

pub(super) struct Connection {
    // Declared first, so that it is destroyed before the buffers that it may still read.
    pub queue_pair: QueuePair,
    pub peer: usize,
    /// Slots are counted here: some devices accept an overrun in silence.
    depth: u32,
    sends: Mutex<Sends>,
}

/// Sends are numbered from 1, wrapping.
struct Sends {
    posted: u32,
    signalled: u32,
    completed: u32,
    buffers: VecDeque<(u32, Block, Arc<SendPool>)>,
}

impl Connection {
    pub fn new(queue_pair: QueuePair, peer: usize, depth: usize) -> Self {
        // Just below the wrap, so that every connection crosses it.
        let origin = u32::MAX - 20;
        let sends = Sends {
            posted: origin,
            signalled: origin,
            completed: origin,
            buffers: VecDeque::new(),
        };
        Self { queue_pair, peer, depth: depth as u32, sends: Mutex::new(sends) }
    }

    /// Returns false if the send queue is full, or the message needs a buffer and none is free.
    /// In both cases a completion is on its way.
    pub fn send(&self, pieces: [&[u8]; 2], pool: &Arc<SendPool>) -> io::Result<bool> {
        let len = pieces[0].len() + pieces[1].len();
        let sends = &mut *lock(&self.sends);
        if sends.posted.wrapping_sub(sends.completed) >= self.depth {
            return Ok(false);
        }
        let number = sends.posted.wrapping_add(1);
        let mut signalled = number.wrapping_sub(sends.signalled) >= self.depth / 2;
        let payload = if len <= self.queue_pair.inline_bytes {
            Payload::Inline(pieces)
        } else {
            let Some(mut block) = pool.pop() else { return Ok(false) };
            // An unsignalled send keeps its buffer until some later send on this queue pair
            // completes, which may be never. So at most half the pool goes to such sends.
            signalled |= pool.len() < pool.capacity() / 2;
            let (head, tail) = block[..len].split_at_mut(pieces[0].len());
            head.copy_from_slice(pieces[0]);
            tail.copy_from_slice(pieces[1]);
            let span = block.span(len);
            sends.buffers.push_back((number, block, pool.clone()));
            Payload::Registered(span)
        };
        // SAFETY: the block stays in `buffers` until `complete` passes its number.
        unsafe { self.queue_pair.post_send(SEND_ID | u64::from(number), payload, signalled) }?;
        sends.posted = number;
        if signalled {
            sends.signalled = number;
        }
        Ok(true)
    }

    /// Frees the slots and buffers of the send with this id, and of all before it.
    pub fn complete(&self, id: u64) {
        let sends = &mut *lock(&self.sends);
        sends.completed = id as u32;
        let is_done = |entry: &mut (u32, _, _)| (id as u32).wrapping_sub(entry.0) as i32 >= 0;
        while let Some((_, block, pool)) = sends.buffers.pop_front_if(is_done) {
            assert!(pool.push(block).is_ok(), "a pool has room for its own buffers");
        }
    }
}
