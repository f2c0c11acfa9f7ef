//! The sending side of a queue pair: its slots, selective signalling, and what its requests hold.
//!
//! Only a completion frees slots and buffers, and it does so for all earlier requests too. Fewer than
//! a quarter of the slots ever lie behind the last signalled request. So whoever finds no slot can
//! count on a completion.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::port::LocalPort;
use super::scratch::Scratch;
use super::send_pool::SendBuffer;
use super::transfers::{Step, Transfers};
use crate::protocol::handshake::Contact;
use crate::sys::sync::lock;
use crate::sys::verbs::{Endpoint, QueuePair, WorkRequest};
use crate::transport::net::{DeviceCounters, RdmaTransfer};

/// The id of a request on a send queue.
#[derive(Clone, Copy)]
pub(super) struct SendId {
    /// The position of the connection among its poller's.
    pub position: usize,
    pub number: u32,
}

impl SendId {
    /// The bit that no receive's id has.
    const MARK: u64 = 1 << 63;

    fn to_bits(self) -> u64 {
        Self::MARK | (self.position as u64) << 32 | u64::from(self.number)
    }

    /// Returns `None` for the id of a receive.
    pub fn from_bits(bits: u64) -> Option<Self> {
        let position = ((bits & !Self::MARK) >> 32) as usize;
        (bits & Self::MARK != 0).then_some(Self { position, number: bits as u32 })
    }
}

/// A queue pair to one peer rank, and the state of its send queue.
pub(super) struct Connection {
    // Declared first, so that it is destroyed before the memory that it may still use.
    pub queue_pair: QueuePair,
    pub peer: usize,
    pub position: usize,
    /// The slots of the send queue. They are counted here, since some devices accept an overrun in
    /// silence.
    depth: u32,
    /// Whether all slots are taken. It is written under the lock. Relaxed: the lock decides, and the
    /// fences of the demultiplexer's request for room order this against sleep.
    is_full: AtomicBool,
    queue: Mutex<SendQueue>,
    scratch: Arc<Scratch>,
}

/// What the device uses until a request completes.
enum InUse {
    Buffer { _buffer: SendBuffer },
    Step(Step),
    Probe,
}

/// The state of a send queue. Its requests are numbered, and the numbers wrap.
struct SendQueue {
    /// The numbers of the last request that was posted, that was signalled, and that completed.
    posted: u32,
    signalled: u32,
    completed: u32,
    in_use: VecDeque<(u32, InUse)>,
    /// Whether the device has refused a request. A later one would get its number, and so complete it.
    has_refused: bool,
    /// Whether a request behind the last signalled one holds a send buffer.
    has_unsignalled_buffer: bool,
    transfers: Transfers,
    /// The other end, once the queue pair is connected.
    remote: Contact,
    probing: bool,
    counters: DeviceCounters,
}

impl Connection {
    /// `position` is the connection's among its poller's.
    pub fn new(
        queue_pair: QueuePair,
        peer: usize,
        position: usize,
        depth: usize,
        scratch: Arc<Scratch>,
    ) -> Self {
        // The numbers start just below the wrap, so that every connection crosses it.
        let origin = u32::MAX - 20;
        let queue = Mutex::new(SendQueue {
            posted: origin,
            signalled: origin,
            completed: origin,
            in_use: VecDeque::new(),
            has_refused: false,
            has_unsignalled_buffer: false,
            // A quarter of the slots is left to calls.
            transfers: Transfers::new(depth - depth / 4, scratch.clone()),
            remote: Contact::default(),
            probing: false,
            counters: DeviceCounters::default(),
        });
        let (depth, is_full) = (depth as u32, false.into());
        Self { queue_pair, peer, position, depth, is_full, queue, scratch }
    }

    /// What the other end needs to know of this one.
    pub fn contact(&self) -> Contact {
        self.scratch.contact(self.queue_pair.number())
    }

    /// Connects the queue pair to the one that `remote` names, on the port of `peer`.
    pub fn connect(&self, local: &LocalPort, peer: Endpoint, remote: Contact) -> io::Result<()> {
        let max_bytes = local.endpoint.max_message_bytes.min(peer.max_message_bytes);
        let mut queue = lock(&self.queue);
        queue.transfers.limit_fragments(max_bytes as usize);
        queue.remote = remote;
        drop(queue);
        let peer = Endpoint { queue_pair: remote.queue_pair, ..peer };
        self.queue_pair.connect(local.path, local.endpoint, peer)
    }

    /// Whether all slots are taken. A sender asks before it copies a message, and needs no lock.
    pub fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }

    /// Sends `parts` as one message, inside its request. Returns false if all slots are taken.
    pub fn send_inline(&self, parts: [&[u8]; 2]) -> io::Result<bool> {
        let queue = &mut *lock(&self.queue);
        if self.is_full() {
            return Ok(false);
        }
        // SAFETY: the bytes are copied before the call returns.
        unsafe { self.post(queue, WorkRequest::SendInline(parts), false) }.map(|()| true)
    }

    /// Sends the message in a buffer. Returns false if all slots are taken.
    pub fn send(&self, buffer: SendBuffer) -> io::Result<bool> {
        let queue = &mut *lock(&self.queue);
        if self.is_full() {
            return Ok(false);
        }
        // Asked under the lock, so that a sender who has just been refused a buffer either finds this
        // one in `reclaim_buffers`, or gets its completion.
        let (request, signalled) = (WorkRequest::Send(buffer.span()), buffer.is_pool_low());
        queue.in_use.push_back((queue.next(), InUse::Buffer { _buffer: buffer }));
        queue.has_unsignalled_buffer = true;
        // SAFETY: the buffer stays in `in_use` until `complete` passes its number.
        unsafe { self.post(queue, request, signalled) }.map(|()| true)
    }

    /// Asks for a completion, if sends hold buffers and none is due for them.
    pub fn reclaim_buffers(&self) -> io::Result<()> {
        let queue = &mut *lock(&self.queue);
        if queue.has_unsignalled_buffer { self.post_probe(queue, 1) } else { Ok(()) }
    }

    /// Writes `len` bytes to the peer's sink, so that a broken link shows as a failed completion. It
    /// needs no receive there. Some devices refuse a request of no bytes.
    pub fn probe(&self, len: usize) -> io::Result<()> {
        self.post_probe(&mut lock(&self.queue), len)
    }

    /// Posts a probe, unless another or a full send queue already makes a completion due.
    fn post_probe(&self, queue: &mut SendQueue, len: usize) -> io::Result<()> {
        if queue.probing || self.is_full() {
            return Ok(());
        }
        queue.probing = true;
        queue.in_use.push_back((queue.next(), InUse::Probe));
        let (Contact { sink_address, sink_key, .. }, counters) = (queue.remote, queue.counters);
        let request = WorkRequest::Write(self.scratch.source(len), sink_address, sink_key);
        // SAFETY: the scratch memory outlives the queue pair, and nothing writes its source.
        let posted = unsafe { self.post(queue, request, true) };
        // The counters are of the program's traffic.
        queue.counters = counters;
        posted
    }

    pub fn counters(&self) -> DeviceCounters {
        lock(&self.queue).counters
    }

    /// Starts a transfer, now or when there is room.
    pub fn transfer(&self, transfer: RdmaTransfer) -> io::Result<()> {
        let queue = &mut *lock(&self.queue);
        queue.transfers.push(transfer);
        self.post_transfers(queue)
    }

    /// Posts what the transfers may post now. Whatever stops them ends with a completion.
    fn post_transfers(&self, queue: &mut SendQueue) -> io::Result<()> {
        while !self.is_full()
            && let Some((request, signalled, step)) = queue.transfers.next_request()
        {
            queue.in_use.push_back((queue.next(), InUse::Step(step)));
            // SAFETY: a step stays in `in_use` until `complete` passes its number, and `transfers`
            // outlives the queue pair. Nothing reads the scratch byte.
            unsafe { self.post(queue, request, signalled) }?;
        }
        Ok(())
    }

    /// Posts a request under the next number, and counts it. A slot must be free.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    unsafe fn post(
        &self,
        queue: &mut SendQueue,
        request: WorkRequest<'_>,
        signalled: bool,
    ) -> io::Result<()> {
        if queue.has_refused {
            return Err(io::Error::other("the device has refused an earlier request"));
        }
        let number = queue.next();
        let signalled = signalled || number.wrapping_sub(queue.signalled) >= self.depth / 4;
        queue.counters.requests += 1;
        queue.counters.inline += u64::from(matches!(request, WorkRequest::SendInline(_)));
        queue.counters.signalled += u64::from(signalled);
        let id = SendId { position: self.position, number };
        // SAFETY: the caller's promise is the same.
        unsafe { self.queue_pair.post(id.to_bits(), request, signalled) }
            .inspect_err(|_| queue.has_refused = true)?;
        queue.posted = number;
        if signalled {
            (queue.signalled, queue.has_unsignalled_buffer) = (number, false);
        }
        if number.wrapping_sub(queue.completed) >= self.depth {
            self.is_full.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Frees the slots and the memory of the request with this number, and of all before it. Threads
    /// may report completions in any order.
    pub fn complete(&self, number: u32) -> io::Result<()> {
        let is_done = |other: u32| number.wrapping_sub(other) as i32 >= 0;
        let mut guard = lock(&self.queue);
        let queue = &mut *guard;
        if !is_done(queue.completed.wrapping_add(1)) {
            return Ok(());
        }
        queue.completed = number;
        self.is_full.store(false, Ordering::Relaxed);
        let count = queue.in_use.partition_point(|(other, _)| is_done(*other));
        let done: Vec<_> = queue.in_use.drain(..count).map(|(_, in_use)| in_use).collect();
        for in_use in &done {
            match in_use {
                InUse::Buffer { .. } => {}
                InUse::Step(step) => queue.transfers.complete(step),
                InUse::Probe => queue.probing = false,
            }
        }
        let posted = self.post_transfers(queue);
        // The end of a transfer wakes its thread, and may free its block.
        drop(guard);
        for in_use in done {
            if let InUse::Step(step) = in_use {
                step.finish();
            }
        }
        posted
    }
}

impl SendQueue {
    fn next(&self) -> u32 {
        self.posted.wrapping_add(1)
    }
}
