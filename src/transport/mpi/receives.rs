//! The receives that are posted ahead for packets.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::memory::{PacketBuffer, PacketBufferPool};
use crate::protocol::packet::Envelope;
use crate::sys::mpi::{Comm, FIRST_FREE_TAG, Request, Status};
use crate::transport::net::{Demux, Lender, Polling};

pub(super) const PACKET_TAG: u32 = FIRST_FREE_TAG;
/// The size of a receive buffer, and so of the largest message on a lane.
pub(super) const MESSAGE_BYTES: usize = 64 << 10;
/// The number of receives. It is below 256, so that an envelope's sequence number tells their order.
pub(super) const RECEIVES: usize = 8;
/// The most receive buffers, with those that threads have. Past that, messages are copied.
const MAX_BUFFERS: usize = 64;
/// The empty polls after which all receives are tested, and not only the oldest.
const POLLS_PER_FULL_TEST: u32 = 32;

/// The memory of one receive.
struct Slot {
    /// `None` from when a thread gets it until the slot is posted again.
    buffer: Option<PacketBuffer>,
    /// The status of the message, from its completion until its delivery.
    message: Option<Status>,
}

/// The receives, which MPI matches in the order of their posting.
///
/// They may complete in another order, since a message over MPI's eager limit needs its sender's help.
/// Such a message holds up later ones from its own rank only.
pub(super) struct Receives {
    comm: Arc<Comm>,
    requests: [Request; RECEIVES],
    slots: [Slot; RECEIVES],
    /// The slots that are posted or hold a message, oldest first.
    posted: VecDeque<usize>,
    /// The others. They are posted at the next poll, so that a reply can leave first.
    free: Vec<usize>,
    /// The number of slots that hold a message.
    complete: usize,
    /// The sequence number of each rank's next message.
    expected: Vec<u8>,
    /// Buffers for the slots that have none, and for one more.
    spare: Vec<PacketBuffer>,
    /// The number of buffers that have been taken from the pool.
    buffers: usize,
    pool: Arc<PacketBufferPool>,
    lender: Lender,
    empty_polls: u32,
}

impl Receives {
    pub fn new(comm: Arc<Comm>, demux: &Demux, pool: Arc<PacketBufferPool>) -> io::Result<Self> {
        let spare = (0..RECEIVES).map(|_| pool.take(MESSAGE_BYTES)).collect::<io::Result<_>>()?;
        let mut receives = Self {
            comm,
            requests: std::array::from_fn(|_| Request::none()),
            slots: std::array::from_fn(|_| Slot { buffer: None, message: None }),
            posted: VecDeque::new(),
            free: (0..RECEIVES).collect(),
            complete: 0,
            expected: vec![0; demux.local.shape.ranks],
            spare,
            buffers: RECEIVES,
            pool,
            lender: demux.add_lender(),
            empty_polls: 0,
        };
        receives.post(demux);
        Ok(receives)
    }

    /// Delivers the next message, and any that waited for it. Returns true if one has come.
    #[inline(always)]
    pub fn poll(&mut self, demux: &Demux, polling: &mut Polling) -> bool {
        if !self.free.is_empty() {
            self.post(demux);
        }
        // The oldest holds no message, since nothing can have held it up.
        let oldest = self.posted[0];
        let Some(status) = (0..polling.tries.max(1)).find_map(|_| self.requests[oldest].test())
        else {
            self.empty_polls = self.empty_polls.wrapping_add(1);
            return self.empty_polls.is_multiple_of(POLLS_PER_FULL_TEST) && self.poll_all(demux);
        };
        self.empty_polls = 0;
        self.posted.pop_front();
        self.deliver(demux, polling, oldest, status);
        if self.complete > 0 {
            self.deliver_complete(demux);
        }
        true
    }

    /// As `poll`, and looks behind the oldest receive too.
    #[inline(never)]
    pub fn poll_all(&mut self, demux: &Demux) -> bool {
        self.post(demux);
        let Some((slot, status)) = Request::test_any(&mut self.requests) else { return false };
        self.slots[slot].message = Some(status);
        self.complete += 1;
        self.deliver_complete(demux);
        true
    }

    #[inline(never)]
    fn post(&mut self, demux: &Demux) {
        while let Some(slot) = self.free.pop() {
            let spare = || self.spare.pop().expect("one was kept for it");
            let bytes = NonNull::from(&mut **self.slots[slot].buffer.get_or_insert_with(spare));
            // SAFETY: the buffer is left alone until the request completes, or `drop` cancels it.
            self.requests[slot] = unsafe { self.comm.start_receive(None, PACKET_TAG, bytes) };
            self.posted.push_back(slot);
        }
        self.find_spare(demux);
    }

    /// Returns true if, after the free slots have theirs, a buffer is left for one more.
    #[inline(never)]
    fn find_spare(&mut self, demux: &Demux) -> bool {
        while self.spare.len() <= self.free.len() {
            let fresh = || {
                let buffer = (self.buffers < MAX_BUFFERS).then(|| self.pool.take(MESSAGE_BYTES));
                buffer?.ok().inspect(|_| self.buffers += 1)
            };
            let Some(buffer) = demux.take_returned(self.lender).or_else(fresh) else {
                return false;
            };
            self.spare.push(buffer);
        }
        true
    }

    /// Delivers the messages in slots that are next from their ranks.
    #[inline(never)]
    fn deliver_complete(&mut self, demux: &Demux) {
        let mut nth = 0;
        while let Some(&slot) = self.posted.get(nth) {
            let Slot { buffer, message } = &mut self.slots[slot];
            let is_next = |&mut Status { source, bytes }: &mut Status| {
                let message =
                    buffer.as_ref().and_then(|buffer| Envelope::split(&buffer[..bytes as usize]));
                let expected = self.expected[source as usize];
                nth == 0 || message.is_none_or(|(envelope, _)| envelope.sequence == expected)
            };
            match message.take_if(is_next) {
                Some(status) => {
                    self.posted.remove(nth);
                    self.complete -= 1;
                    self.deliver(demux, &mut Polling::all(), slot, status);
                }
                None => nth += 1,
            }
        }
    }

    /// Passes a slot's message on, and frees the slot.
    #[inline(always)]
    fn deliver(&mut self, demux: &Demux, polling: &mut Polling, slot: usize, status: Status) {
        let (expected, len) = (&mut self.expected[status.source as usize], status.bytes as usize);
        *expected = expected.wrapping_add(1);
        let can_lend = self.spare.len() > self.free.len() || self.find_spare(demux);
        let own = &mut self.slots[slot].buffer;
        match own.take_if(|_| can_lend) {
            Some(buffer) => demux.deliver_for(polling, buffer, len, self.lender),
            None => own.iter().for_each(|buffer| demux.deliver_copy(&buffer[..len])),
        }
        self.free.push(slot);
    }
}

impl Drop for Receives {
    fn drop(&mut self) {
        let open = self.posted.iter().filter(|&&slot| self.slots[slot].message.is_none());
        open.for_each(|&slot| self.requests[slot].cancel());
    }
}
