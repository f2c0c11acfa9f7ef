//! The sending side of a queue pair: slots, buffers, selective signalling, and long transfers.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use super::buffers::SendPool;
use crate::memory::PacketBuffer;
use crate::sys::sync::lock;
use crate::sys::verbs::{Endpoint, PathAttributes, QueuePair, Sge, WorkRequest};
use crate::transport::net::{DeviceCounters, Direction, RdmaTransfer};

/// The bit that marks the id of a request on a send queue. The low 32 bits are the request's number.
pub(super) const SEND_ID: u64 = 1 << 63;

/// The size of the fragments that a transfer is cut into, unless the ports' limit is lower. Calls can
/// pass between the fragments.
const FRAGMENT_BYTES: usize = 1 << 20;
/// The most fragments that a connection has posted at a time.
const MAX_FRAGMENTS: u32 = 8;

/// A queue pair to one peer rank, and the state of its send queue.
pub(super) struct Connection {
    // Declared first, so that it is destroyed before the memory that it may still use.
    pub queue_pair: QueuePair,
    pub peer: usize,
    /// The slots of the send queue. They are counted here, since some devices accept an overrun in
    /// silence.
    depth: u32,
    /// The destination of reads whose data nobody wants.
    scratch: Arc<PacketBuffer>,
    queue: Mutex<SendQueue>,
}

/// What the device uses until a request completes.
enum InUse {
    Buffer(PacketBuffer, Arc<SendPool>),
    /// A fragment of a transfer. The last one holds the transfer.
    Fragment(Option<RdmaTransfer>),
    Probe,
}

/// The state of a send queue. Its requests are numbered, and the numbers wrap.
struct SendQueue {
    /// The numbers of the last request that was posted, that was signalled, and that completed.
    posted: u32,
    signalled: u32,
    completed: u32,
    in_use: VecDeque<(u32, InUse)>,
    /// The fragments that are posted and have not completed.
    fragments: u32,
    fragment_bytes: usize,
    /// The transfers that are not wholly posted.
    transfers: VecDeque<RdmaTransfer>,
    /// The bytes of the first transfer that are posted.
    offset: usize,
    probing: bool,
    counters: DeviceCounters,
}

impl Connection {
    pub fn new(
        queue_pair: QueuePair,
        peer: usize,
        depth: usize,
        scratch: Arc<PacketBuffer>,
    ) -> Self {
        // The numbers start just below the wrap, so that every connection crosses it.
        let origin = u32::MAX - 20;
        let (in_use, transfers) = Default::default();
        let queue = SendQueue {
            posted: origin,
            signalled: origin,
            completed: origin,
            in_use,
            fragments: 0,
            fragment_bytes: FRAGMENT_BYTES,
            transfers,
            offset: 0,
            probing: false,
            counters: DeviceCounters::default(),
        };
        Self { queue_pair, peer, depth: depth as u32, scratch, queue: Mutex::new(queue) }
    }

    pub fn connect(&self, path: PathAttributes, local: Endpoint, peer: Endpoint) -> io::Result<()> {
        lock(&self.queue).fragment_bytes =
            FRAGMENT_BYTES.min(local.max_message_bytes).min(peer.max_message_bytes);
        self.queue_pair.connect(path, local, peer)
    }

    /// Sends `parts` as one message. Returns false if the send queue is full, or the message needs a
    /// buffer and none is free. In both cases a completion is on its way.
    pub fn send(&self, parts: [&[u8]; 2], pool: &Arc<SendPool>) -> io::Result<bool> {
        let len = parts[0].len() + parts[1].len();
        let queue = &mut *lock(&self.queue);
        if queue.outstanding() >= self.depth {
            return Ok(false);
        }
        let mut signalled = queue.next().wrapping_sub(queue.signalled) >= self.depth / 2;
        let request = if len <= self.queue_pair.inline_bytes {
            WorkRequest::SendInline(parts)
        } else {
            let Some(mut buffer) = pool.pop() else { return Ok(false) };
            // An unsignalled send keeps its buffer until some later send on this queue pair
            // completes, which may be never. So at most half the pool goes to such sends.
            signalled |= pool.len() < pool.capacity() / 2;
            let (head, tail) = buffer[..len].split_at_mut(parts[0].len());
            head.copy_from_slice(parts[0]);
            tail.copy_from_slice(parts[1]);
            let span = buffer.span(len);
            queue.in_use.push_back((queue.next(), InUse::Buffer(buffer, pool.clone())));
            WorkRequest::Send(span)
        };
        // SAFETY: the buffer stays in `in_use` until `complete` passes its number.
        unsafe { self.post(queue, request, signalled) }.map(|()| true)
    }

    /// Posts an empty request, so that a broken link shows as a failed completion. A full send queue
    /// does that by itself.
    pub fn probe(&self) -> io::Result<()> {
        let queue = &mut *lock(&self.queue);
        if queue.probing || queue.outstanding() >= self.depth {
            return Ok(());
        }
        queue.probing = true;
        queue.in_use.push_back((queue.next(), InUse::Probe));
        // SAFETY: the request names no memory.
        unsafe { self.post(queue, WorkRequest::Probe, true) }
    }

    pub fn is_probing(&self) -> bool {
        lock(&self.queue).probing
    }

    pub fn counters(&self) -> DeviceCounters {
        lock(&self.queue).counters
    }

    /// Starts a transfer, now or when slots are free.
    pub fn transfer(&self, transfer: RdmaTransfer) -> io::Result<()> {
        let queue = &mut *lock(&self.queue);
        queue.transfers.push_back(transfer);
        self.post_fragments(queue)
    }

    /// Posts the next fragments of the waiting transfers. A quarter of the slots is left to calls.
    /// Under half are ever unsignalled, so whatever stops this loop ends with a completion.
    fn post_fragments(&self, queue: &mut SendQueue) -> io::Result<()> {
        while queue.fragments < MAX_FRAGMENTS
            && queue.outstanding() < self.depth - self.depth / 4
            && let Some(RdmaTransfer { direction, block, range, local, remote, .. }) =
                queue.transfers.front()
        {
            let (offset, len) =
                (queue.offset, queue.fragment_bytes.min(range.len() - queue.offset));
            let span = Sge {
                start: block.start().as_ptr().wrapping_add(range.start + offset),
                len,
                key: local.local_key,
            };
            let address = remote.address + offset as u64;
            let (request, is_last) = match direction {
                Direction::Read => (
                    WorkRequest::Read(span, address, remote.key.to_bits() as u32),
                    offset + len == range.len(),
                ),
                Direction::Write if len > 0 => {
                    (WorkRequest::Write(span, address, remote.key.to_bits() as u32), false)
                }
                // A device may acknowledge a write before it is in memory, but answers a read after.
                Direction::Write => (
                    WorkRequest::Read(
                        self.scratch.span(1),
                        address - 1,
                        remote.key.to_bits() as u32,
                    ),
                    true,
                ),
            };
            queue.offset = if is_last { 0 } else { offset + len };
            queue.fragments += 1;
            let transfer = is_last.then(|| queue.transfers.pop_front()).flatten();
            queue.in_use.push_back((queue.next(), InUse::Fragment(transfer)));
            // SAFETY: the block stays in `transfers`, then in `in_use`, until its last fragment
            // completes. The scratch byte outlives the queue pair, and nothing reads it.
            unsafe { self.post(queue, request, true) }?;
        }
        Ok(())
    }

    /// Posts a request under the next number, and counts it.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    unsafe fn post(
        &self,
        queue: &mut SendQueue,
        request: WorkRequest<'_>,
        signalled: bool,
    ) -> io::Result<()> {
        if !matches!(request, WorkRequest::Probe) {
            queue.counters.requests += 1;
            queue.counters.inline += u64::from(matches!(request, WorkRequest::SendInline(_)));
            queue.counters.signalled += u64::from(signalled);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.queue_pair.post(SEND_ID | u64::from(queue.next()), request, signalled) }?;
        queue.posted = queue.next();
        if signalled {
            queue.signalled = queue.posted;
        }
        Ok(())
    }

    /// Frees the slots and the memory of the request with this id, and of all before it.
    pub fn complete(&self, id: u64) -> io::Result<()> {
        let queue = &mut *lock(&self.queue);
        queue.completed = id as u32;
        let is_done = |entry: &mut (u32, _)| (id as u32).wrapping_sub(entry.0) as i32 >= 0;
        while let Some((_, in_use)) = queue.in_use.pop_front_if(is_done) {
            match in_use {
                InUse::Buffer(buffer, pool) => {
                    assert!(pool.push(buffer).is_ok(), "a pool has room for its own buffers")
                }
                InUse::Probe => queue.probing = false,
                InUse::Fragment(transfer) => {
                    queue.fragments -= 1;
                    transfer.into_iter().for_each(RdmaTransfer::finish);
                }
            }
        }
        self.post_fragments(queue)
    }
}

impl SendQueue {
    fn next(&self) -> u32 {
        self.posted.wrapping_add(1)
    }

    fn outstanding(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }
}
