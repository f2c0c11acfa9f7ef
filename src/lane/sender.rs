//! From sealed frames to a link: as one packet, in pieces, or as a block, now or when there is room.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::flags::ThreadFlags;
use super::payload::OutgoingBlocks;
use super::pool::VecPool;
use crate::memory::{Allocator, Block, Purpose};
use crate::metrics::ThreadMetrics;
use crate::protocol::packet::{EPOCH_BYTES, Envelope, Flags};
use crate::sync::spsc::total_len;
use crate::transport::Link;

/// The size near which a frame is full, and at which it still stays in the sender's first-level cache.
pub(super) const BATCH_BYTES: usize = 16 << 10;
/// The size of the stages in which a frame gets its room. At each, the link prefetches the memory
/// that this part will be copied to, which would otherwise stall the copy.
const STAGE_BYTES: usize = 1 << 10;

/// What an entry of a backlog sends.
enum Content {
    /// Some bytes, and how many of them have left.
    Bytes(Vec<u8>, usize),
    Block(Block),
}

/// The limit that a frame counts against while it waits for a full lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BacklogLimit {
    SpillLimit,
    /// The budget for replies, past which the calls that ask for more are paused.
    Replies,
    /// The in-flight limit of the thread that began the call to many, or a collective's own bound.
    InFlight,
}

/// An entry of a backlog.
struct Queued {
    content: Content,
    flags: Flags,
    /// What the entry counts for against the spill limit.
    spill_bytes: usize,
    /// What it counts for against the budget for replies.
    reply_bytes: usize,
    /// True for a frame, and false for an attached block or a control packet.
    is_frame: bool,
}

impl Queued {
    fn control(flags: Flags, bytes: &[u8]) -> Self {
        let content = Content::Bytes(bytes.to_vec(), 0);
        Self { content, flags, spill_bytes: 0, reply_bytes: 0, is_frame: false }
    }
}

/// The sending side of one lane.
pub(super) struct LaneSender {
    link: Box<dyn Link>,
    max_packet_bytes: usize,
    /// The size at which a frame is full.
    batch_bytes: usize,
    /// The number of the target's reasons for the lane to count as full.
    throttles: u8,
    /// The epoch that the target was last told.
    epoch: u64,
    /// How much of a batch the open frame may fill so far.
    stage_end: usize,
    /// What waits for room on the link.
    backlog: VecDeque<Queued>,
    /// The `spill_bytes` of the largest entry since the backlog was last empty.
    max_queued_bytes: usize,
    reply_bytes: usize,
    /// The entries of the backlog that are collectives' messages.
    messages: u32,
    /// What `frames_sealed` was when `try_send_parts` last returned.
    frames_at_last_try: u64,
    /// The blocks of the open frame.
    pub outgoing: OutgoingBlocks,
    /// The frames that have been sealed, and those of them that the link has taken.
    pub frames_sealed: u64,
    pub frames_departed: u64,
    /// True if the lane is in its outbox's list of those that may hold something.
    pub is_listed: bool,
}

/// The totals over the backlogs of one thread's lanes.
pub(super) struct Backlogs {
    pub(super) pool: VecPool,
    entries: usize,
    /// The entries that are collectives' messages.
    messages: usize,
    throttled_lanes: usize,
    reply_bytes: usize,
    bytes: usize,
    /// The sum of each lane's largest entry.
    exempt_bytes: usize,
    /// What waits in the thread's port, in a routed job.
    port_bytes: usize,
    flags: Arc<ThreadFlags>,
    metrics: Arc<ThreadMetrics>,
}

impl Backlogs {
    pub fn new(flags: Arc<ThreadFlags>, metrics: Arc<ThreadMetrics>) -> Self {
        let (pool, [entries, messages, throttled_lanes, reply_bytes, bytes, exempt_bytes]) =
            Default::default();
        Self {
            pool,
            entries,
            messages,
            throttled_lanes,
            reply_bytes,
            bytes,
            exempt_bytes,
            port_bytes: 0,
            flags,
            metrics,
        }
    }

    fn publish(&self) {
        self.flags.set_blocked(self.entries + self.throttled_lanes + self.port_bytes > 0);
    }

    #[inline]
    pub fn port_bytes(&self) -> usize {
        self.port_bytes
    }

    pub fn set_port_bytes(&mut self, bytes: usize) {
        if mem::replace(&mut self.port_bytes, bytes) != bytes {
            self.publish();
        }
    }

    pub fn reply_bytes(&self) -> usize {
        self.reply_bytes
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries == 0
    }

    /// Whether a collective's message waits for a full lane.
    pub fn holds_messages(&self) -> bool {
        self.messages > 0
    }

    /// Whether the backlogs hold more than `limit` bytes. Each lane's largest entry does not count, so
    /// that a single call may have any size.
    pub fn exceed(&self, limit: usize) -> bool {
        self.bytes.saturating_sub(self.exempt_bytes) + self.port_bytes > limit
    }
}

impl LaneSender {
    #[cold]
    pub fn new(link: Box<dyn Link>, allocator: &Allocator) -> Box<Self> {
        let max_packet_bytes = link.max_packet_bytes();
        let (allocator, zero_copy) = (allocator.clone(), link.zero_copy());
        let outgoing = OutgoingBlocks { blocks: Vec::new(), allocator, zero_copy };
        let backlog = VecDeque::new();
        Box::new(Self {
            link,
            max_packet_bytes,
            // A little under a packet, so that the call that fills a frame mostly fits in the same one.
            batch_bytes: max_packet_bytes.min(BATCH_BYTES) / 16 * 15,
            throttles: 0,
            epoch: 0,
            stage_end: 0,
            backlog,
            max_queued_bytes: 0,
            reply_bytes: 0,
            messages: 0,
            frames_at_last_try: 0,
            outgoing,
            frames_sealed: 0,
            frames_departed: 0,
            is_listed: false,
        })
    }

    /// Returns the room that a new frame gets at first.
    #[inline]
    pub fn first_stage(&mut self) -> usize {
        self.stage_end = self.batch_bytes.min(STAGE_BYTES);
        self.stage_end
    }

    /// Returns where the open frame is full next, now that its `len` bytes have reached `full_at`, or
    /// `None` if it has had a whole batch, its blocks included.
    #[inline]
    pub fn next_stage(&mut self, len: usize, full_at: usize) -> Option<usize> {
        let (before, batch) = (self.stage_end, self.batch_bytes);
        let blocks = self.outgoing.blocks.iter().map(Block::size).sum::<usize>();
        if before >= batch || len + blocks >= batch {
            return None;
        }
        self.stage_end = batch.min(before.max(len + blocks) + STAGE_BYTES);
        if blocks > 0 {
            return Some(self.stage_end - blocks);
        }
        let prefetched = if before > STAGE_BYTES { before } else { 0 };
        self.link.prefetch_part(prefetched..self.stage_end, batch);
        Some(full_at + self.stage_end - before)
    }

    pub fn skip_stages(&mut self) {
        self.stage_end = self.batch_bytes;
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog.iter().map(|queued| queued.spill_bytes).sum()
    }

    pub fn holds_replies(&self) -> bool {
        self.reply_bytes > 0
    }

    pub fn is_throttled(&self) -> bool {
        self.throttles > 0
    }

    pub fn set_throttled(&mut self, throttled: bool, totals: &mut Backlogs) {
        totals.throttled_lanes -= usize::from(self.is_throttled());
        self.throttles = self.throttles.saturating_add_signed(if throttled { 1 } else { -1 });
        totals.throttled_lanes += usize::from(self.is_throttled());
        totals.publish();
    }

    /// Throttles the opposite lane, or lets it go on. The packet passes the whole backlog.
    pub fn throttle_peer(&mut self, throttled: bool, totals: &mut Backlogs) {
        let earlier = self.backlog.iter().take_while(|queued| queued.flags.has(Flags::THROTTLE));
        self.backlog.insert(earlier.count(), Queued::control(Flags::THROTTLE, &[throttled.into()]));
        totals.entries += 1;
        totals.publish();
        self.drain(totals);
    }

    #[inline]
    pub fn prefetch(&self) {
        self.link.prefetch();
    }

    /// Sends or queues a frame, behind its blocks, and leaves `frame` empty.
    #[inline(always)]
    pub fn send(
        &mut self,
        frame: &mut Vec<u8>,
        flags: Flags,
        limit: BacklogLimit,
        totals: &mut Backlogs,
    ) {
        let len = frame.len();
        let is_alone = self.backlog.is_empty() && self.outgoing.blocks.is_empty();
        let has_left = if self.epoch == totals.flags.epoch() {
            is_alone && len <= self.max_packet_bytes && self.link.push_frame(flags, frame)
        } else {
            self.send_epoch(frame, flags, is_alone, totals)
        };
        if has_left {
            self.frames_departed += 1;
            frame.clear();
        } else {
            self.queue(mem::take(frame), flags, limit, totals);
        }
        self.frames_sealed += 1;
        totals.metrics.batches.add(1);
        totals.metrics.bytes_copied.add(len as u64);
    }

    /// Whether a collective's message waits in the backlog.
    pub fn holds_messages(&self) -> bool {
        self.messages > 0
    }

    /// Sends or queues a collective's message that holds `parts`. Returns false if it must be tried again.
    ///
    /// A ring takes the parts with one copy, so a full one refuses them. But if calls have been sent since
    /// the last try, the message is queued: they could otherwise take all room for ever.
    pub fn try_send_parts(&mut self, parts: &[&[u8]], totals: &mut Backlogs) -> bool {
        let len = total_len(parts);
        let has_competitors =
            mem::replace(&mut self.frames_at_last_try, self.frames_sealed) != self.frames_sealed;
        if self.backlog.is_empty()
            && len <= self.max_packet_bytes
            && self.epoch == totals.flags.epoch()
        {
            match self.link.push_parts(Flags::COLLECTIVE, parts) {
                Some(true) => {
                    totals.metrics.batches.add(1);
                    totals.metrics.bytes_copied.add(len as u64);
                    return true;
                }
                Some(false) if !has_competitors => return false,
                _ => {}
            }
        }
        let mut message = totals.pool.take();
        // A network appends its envelope.
        message.reserve(len + EPOCH_BYTES + Envelope::BYTES);
        parts.iter().for_each(|part| message.extend_from_slice(part));
        self.send(&mut message, Flags::COLLECTIVE, BacklogLimit::InFlight, totals);
        self.frames_at_last_try = self.frames_sealed;
        totals.pool.give(message);
        true
    }

    /// Sends the thread's new epoch in one packet with `frame`, and returns true. If that cannot be
    /// done at once, it queues a packet with the epoch alone, to go before any part of the frame. A link
    /// that carries epochs itself is only told.
    #[inline(never)]
    fn send_epoch(
        &mut self,
        frame: &mut Vec<u8>,
        flags: Flags,
        is_alone: bool,
        totals: &mut Backlogs,
    ) -> bool {
        self.epoch = totals.flags.epoch();
        if self.link.set_epoch(self.epoch) {
            return false;
        }
        let (len, epoch) = (frame.len(), self.epoch.to_le_bytes());
        if is_alone && len + EPOCH_BYTES <= self.max_packet_bytes {
            frame.extend(epoch);
            if self.link.push_frame(flags.with(Flags::EPOCH, true), frame) {
                return true;
            }
            frame.truncate(len);
        }
        self.backlog.push_back(Queued::control(Flags::EPOCH, &epoch));
        totals.entries += 1;
        false
    }

    #[inline(never)]
    fn queue(&mut self, frame: Vec<u8>, flags: Flags, limit: BacklogLimit, totals: &mut Backlogs) {
        let whole = self.outgoing.copy_if_large(&frame);
        let under = |counted: BacklogLimit, bytes: usize| if limit == counted { bytes } else { 0 };
        let attached = self.outgoing.blocks.drain(..).map(|block| {
            // The memory limit bounds the program's own buffers, so they are no spill.
            let is_buffer = block.purpose() == Purpose::Buffers;
            let ThreadMetrics { bytes_moved, bytes_copied, .. } = &*totals.metrics;
            if is_buffer { bytes_moved } else { bytes_copied }.add(block.len() as u64);
            Queued {
                spill_bytes: if is_buffer {
                    0
                } else {
                    under(BacklogLimit::SpillLimit, block.len())
                },
                reply_bytes: under(BacklogLimit::Replies, block.size()),
                content: Content::Block(block),
                flags: flags.with(Flags::MORE, true),
                is_frame: false,
            }
        });
        let (spill_bytes, reply_bytes) = (
            under(BacklogLimit::SpillLimit, frame.len()),
            under(BacklogLimit::Replies, frame.len()),
        );
        let content = match whole {
            Some(block) => {
                totals.pool.give(frame);
                Content::Block(block)
            }
            None => Content::Bytes(frame, 0),
        };
        let last = Queued { content, flags, spill_bytes, reply_bytes, is_frame: true };
        for queued in attached.chain([last]) {
            totals.entries += 1;
            totals.bytes += queued.spill_bytes;
            totals.exempt_bytes += queued.spill_bytes.saturating_sub(self.max_queued_bytes);
            self.max_queued_bytes = self.max_queued_bytes.max(queued.spill_bytes);
            totals.reply_bytes += queued.reply_bytes;
            self.reply_bytes += queued.reply_bytes;
            self.backlog.push_back(queued);
        }
        totals.messages += usize::from(flags.has(Flags::COLLECTIVE));
        self.messages += u32::from(flags.has(Flags::COLLECTIVE));
        totals.publish();
        self.drain(totals);
    }

    /// Sends as much of the backlog as there is room for. Returns true if it sent anything.
    pub fn drain(&mut self, totals: &mut Backlogs) -> bool {
        let mut moved = false;
        while let Some(queued) = self.backlog.pop_front() {
            let flags = queued.flags;
            let left_over = match queued.content {
                Content::Block(block) => {
                    self.link.push_block(flags, block).err().map(Content::Block)
                }
                Content::Bytes(mut frame, offset) => {
                    let reached = self.push_pieces(&mut frame, offset, flags);
                    moved |= reached != Some(offset);
                    match reached {
                        Some(offset) => Some(Content::Bytes(frame, offset)),
                        None => {
                            totals.pool.give(frame);
                            None
                        }
                    }
                }
            };
            if let Some(content) = left_over {
                self.backlog.push_front(Queued { content, ..queued });
                return moved;
            }
            moved = true;
            self.frames_departed += u64::from(queued.is_frame);
            totals.entries -= 1;
            totals.bytes -= queued.spill_bytes;
            totals.reply_bytes -= queued.reply_bytes;
            self.reply_bytes -= queued.reply_bytes;
            totals.messages -= usize::from(flags.has(Flags::COLLECTIVE));
            self.messages -= u32::from(flags.has(Flags::COLLECTIVE));
        }
        totals.exempt_bytes -= mem::take(&mut self.max_queued_bytes);
        totals.publish();
        moved
    }

    /// Sends `frame` from `offset` on. Returns where the lane filled up, or `None` if the whole
    /// frame has left.
    fn push_pieces(
        &mut self,
        frame: &mut Vec<u8>,
        mut offset: usize,
        flags: Flags,
    ) -> Option<usize> {
        if frame.len() <= self.max_packet_bytes {
            return (!self.link.push_frame(flags, frame)).then_some(0);
        }
        loop {
            let end = frame.len().min(offset + self.max_packet_bytes);
            if !self.link.push(flags.with(Flags::MORE, end < frame.len()), &frame[offset..end]) {
                return Some(offset);
            }
            offset = (end < frame.len()).then_some(end)?;
        }
    }
}
