//! The sending side of a queue pair: slots, buffers, selective signalling, and long transfers.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use crossbeam_queue::ArrayQueue;

use crate::memory::Packet;
use crate::sys::sync::lock;
use crate::sys::verbs::{Endpoint, QueuePair, Request, Route, Span};
use crate::transport::network::{DeviceCounters, Direction, Transfer};

/// Marks the ids of sends. The low 32 bits are the send's number.
pub(super) const SEND_ID: u64 = 1 << 63;

/// A transfer is cut into pieces of this size, or of the ports' limit if that is lower. Calls can
/// pass between the pieces.
const PIECE_BYTES: usize = 1 << 20;
const MAX_PIECES: u32 = 8;

/// Registered buffers for the sends from one zone.
pub(super) type SendPool = ArrayQueue<Packet>;

pub(super) struct Connection {
    // Declared first, so that it is destroyed before the memory that it may still use.
    pub queue_pair: QueuePair,
    pub peer: usize,
    /// Slots are counted here: some devices accept an overrun in silence.
    depth: u32,
    /// Where reads land whose data nobody wants.
    scratch: Arc<Packet>,
    sends: Mutex<Sends>,
}

/// What the device uses until a request completes.
enum InUse {
    Buffer(Packet, Arc<SendPool>),
    /// A piece of a transfer. The last one holds the transfer.
    Piece(Option<Transfer>),
    Probe,
}

/// Requests are numbered, wrapping.
struct Sends {
    posted: u32,
    signalled: u32,
    completed: u32,
    in_use: VecDeque<(u32, InUse)>,
    pieces: u32,
    piece_bytes: usize,
    /// Transfers that are not wholly posted, and how much of the first is.
    transfers: VecDeque<Transfer>,
    offset: usize,
    probing: bool,
    work: DeviceCounters,
}

impl Connection {
    pub fn new(queue_pair: QueuePair, peer: usize, depth: usize, scratch: Arc<Packet>) -> Self {
        // Just below the wrap, so that every connection crosses it.
        let origin = u32::MAX - 20;
        let (in_use, transfers) = Default::default();
        let sends = Sends {
            posted: origin,
            signalled: origin,
            completed: origin,
            in_use,
            pieces: 0,
            piece_bytes: PIECE_BYTES,
            transfers,
            offset: 0,
            probing: false,
            work: DeviceCounters::default(),
        };
        Self { queue_pair, peer, depth: depth as u32, scratch, sends: Mutex::new(sends) }
    }

    pub fn connect(&self, route: Route, local: Endpoint, peer: Endpoint) -> io::Result<()> {
        lock(&self.sends).piece_bytes =
            PIECE_BYTES.min(local.largest_message).min(peer.largest_message);
        self.queue_pair.connect(route, local, peer)
    }

    /// Returns false if the send queue is full, or the message needs a buffer and none is free.
    /// In both cases a completion is on its way.
    pub fn send(&self, pieces: [&[u8]; 2], pool: &Arc<SendPool>) -> io::Result<bool> {
        let len = pieces[0].len() + pieces[1].len();
        let sends = &mut *lock(&self.sends);
        if sends.outstanding() >= self.depth {
            return Ok(false);
        }
        let mut signalled = sends.next().wrapping_sub(sends.signalled) >= self.depth / 2;
        let request = if len <= self.queue_pair.inline_bytes {
            Request::SendInline(pieces)
        } else {
            let Some(mut buffer) = pool.pop() else { return Ok(false) };
            // An unsignalled send keeps its buffer until some later send on this queue pair
            // completes, which may be never. So at most half the pool goes to such sends.
            signalled |= pool.len() < pool.capacity() / 2;
            let (head, tail) = buffer[..len].split_at_mut(pieces[0].len());
            head.copy_from_slice(pieces[0]);
            tail.copy_from_slice(pieces[1]);
            let span = buffer.span(len);
            sends.in_use.push_back((sends.next(), InUse::Buffer(buffer, pool.clone())));
            Request::Send(span)
        };
        // SAFETY: the buffer stays in `in_use` until `complete` passes its number.
        unsafe { self.post(sends, request, signalled) }.map(|()| true)
    }

    /// Makes a broken link show as a failed completion. A full send queue does that by itself.
    pub fn probe(&self) -> io::Result<()> {
        let sends = &mut *lock(&self.sends);
        if sends.probing || sends.outstanding() >= self.depth {
            return Ok(());
        }
        sends.probing = true;
        sends.in_use.push_back((sends.next(), InUse::Probe));
        // SAFETY: the request names no memory.
        unsafe { self.post(sends, Request::Probe, true) }
    }

    pub fn is_probing(&self) -> bool {
        lock(&self.sends).probing
    }

    pub fn counters(&self) -> DeviceCounters {
        lock(&self.sends).work
    }

    /// Starts a transfer, now or when slots are free.
    pub fn transfer(&self, transfer: Transfer) -> io::Result<()> {
        let sends = &mut *lock(&self.sends);
        sends.transfers.push_back(transfer);
        self.post_pieces(sends)
    }

    /// A quarter of the slots is left to calls. Under half are ever unsignalled, so whatever stops
    /// this loop ends with a completion.
    fn post_pieces(&self, sends: &mut Sends) -> io::Result<()> {
        while sends.pieces < MAX_PIECES
            && sends.outstanding() < self.depth - self.depth / 4
            && let Some(Transfer { direction, block, range, local, remote, .. }) =
                sends.transfers.front()
        {
            let (offset, len) = (sends.offset, sends.piece_bytes.min(range.len() - sends.offset));
            let span = Span {
                start: block.start().as_ptr().wrapping_add(range.start + offset),
                len,
                key: local.local_key,
            };
            let address = remote.address + offset as u64;
            let (request, is_last) = match direction {
                Direction::Read => (
                    Request::Read(span, address, remote.key.to_bits() as u32),
                    offset + len == range.len(),
                ),
                Direction::Write if len > 0 => {
                    (Request::Write(span, address, remote.key.to_bits() as u32), false)
                }
                // A device may acknowledge a write before it is in memory, but answers a read after.
                Direction::Write => (
                    Request::Read(self.scratch.span(1), address - 1, remote.key.to_bits() as u32),
                    true,
                ),
            };
            sends.offset = if is_last { 0 } else { offset + len };
            sends.pieces += 1;
            let transfer = is_last.then(|| sends.transfers.pop_front()).flatten();
            sends.in_use.push_back((sends.next(), InUse::Piece(transfer)));
            // SAFETY: the block stays in `transfers`, then in `in_use`, until its last piece completes.
            // The scratch byte outlives the queue pair, and nothing reads it.
            unsafe { self.post(sends, request, true) }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`QueuePair::post`].
    unsafe fn post(
        &self,
        sends: &mut Sends,
        request: Request<'_>,
        signalled: bool,
    ) -> io::Result<()> {
        if !matches!(request, Request::Probe) {
            sends.work.requests += 1;
            sends.work.inline += u64::from(matches!(request, Request::SendInline(_)));
            sends.work.signalled += u64::from(signalled);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.queue_pair.post(SEND_ID | u64::from(sends.next()), request, signalled) }?;
        sends.posted = sends.next();
        if signalled {
            sends.signalled = sends.posted;
        }
        Ok(())
    }

    /// Frees the slots and the memory of the request with this id, and of all before it.
    pub fn complete(&self, id: u64) -> io::Result<()> {
        let sends = &mut *lock(&self.sends);
        sends.completed = id as u32;
        let is_done = |entry: &mut (u32, _)| (id as u32).wrapping_sub(entry.0) as i32 >= 0;
        while let Some((_, in_use)) = sends.in_use.pop_front_if(is_done) {
            match in_use {
                InUse::Buffer(buffer, pool) => {
                    assert!(pool.push(buffer).is_ok(), "a pool has room for its own buffers")
                }
                InUse::Probe => sends.probing = false,
                InUse::Piece(transfer) => {
                    sends.pieces -= 1;
                    transfer.into_iter().for_each(Transfer::finish);
                }
            }
        }
        self.post_pieces(sends)
    }
}

impl Sends {
    fn next(&self) -> u32 {
        self.posted.wrapping_add(1)
    }

    fn outstanding(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }
}
