//! From sealed frames to a link: as one packet, in pieces, or as a block, now or when there is room.

use std::collections::VecDeque;
use std::sync::Arc;

use super::activity::Activity;
use super::cargo::Hold;
use crate::memory::{Allocator, Block, Purpose};
use crate::protocol::packet::{EPOCH_BYTES, Flags};
use crate::transport::{Link, ZeroCopy};

/// A frame is full near this size, at which it still stays in the sender's first-level cache.
pub(super) const BATCH_BYTES: usize = 16 << 10;
/// A frame gets its room in stages. At each, the link starts to fetch the memory that this part will
/// be copied to, which would otherwise stall the copy.
const STAGE_BYTES: usize = 1 << 10;
/// Below this, the round trip of a pull costs more than the copies that it saves.
const MIN_BULK_BYTES: usize = 32 << 10;
const SPARE_BYTES: usize = 4 << 20;

enum Load {
    /// With how much of it has left.
    Bytes(Vec<u8>, usize),
    Block(Block),
}

/// What bounds a frame while it waits for a full lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Bound {
    SpillLimit,
    /// The budget for replies, past which the calls that ask for more are paused.
    Replies,
    /// The window of the thread that began the call to many.
    Window,
}

struct Queued {
    load: Load,
    flags: Flags,
    /// What it counts for against the spill limit.
    spill_bytes: usize,
    reply_bytes: usize,
    /// This is a frame, or stands for one, and is no mere attachment.
    is_frame: bool,
}

impl Queued {
    fn control(flags: Flags, bytes: &[u8]) -> Self {
        let load = Load::Bytes(bytes.to_vec(), 0);
        Self { load, flags, spill_bytes: 0, reply_bytes: 0, is_frame: false }
    }
}

/// The sending side of one lane.
pub(super) struct Route {
    link: Box<dyn Link>,
    max_packet_bytes: usize,
    /// The size at which a frame is full.
    batch_bytes: usize,
    is_throttled: bool,
    /// The epoch that the target was last told.
    epoch: u64,
    /// How much of a batch the open frame may fill so far.
    granted: usize,
    backlog: VecDeque<Queued>,
    /// The largest entry since the backlog was last empty.
    largest_queued: usize,
    reply_bytes: usize,
    pub hold: Option<Box<Hold>>,
    pub frames_sent: u64,
    pub frames_departed: u64,
    pub listed: bool,
}

/// The totals over one thread's lanes.
pub(super) struct Backlogs {
    pub spare: Spare,
    entries: usize,
    letters: usize,
    throttled_lanes: usize,
    reply_bytes: usize,
    bytes: usize,
    /// The sum of each lane's largest entry.
    exempt: usize,
    activity: Arc<Activity>,
}

impl Backlogs {
    pub fn new(activity: Arc<Activity>) -> Self {
        let (spare, [entries, letters, throttled_lanes, reply_bytes, bytes, exempt]) =
            Default::default();
        Self { spare, entries, letters, throttled_lanes, reply_bytes, bytes, exempt, activity }
    }

    fn publish(&self) {
        self.activity.set_blocked(self.entries + self.throttled_lanes > 0);
    }

    pub fn reply_bytes(&self) -> usize {
        self.reply_bytes
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries == 0
    }

    /// Whether a collective's message waits for a full lane.
    pub fn hold_letters(&self) -> bool {
        self.letters > 0
    }

    /// Each lane's largest entry does not count, so that a single call may have any size.
    pub fn exceed(&self, limit: usize) -> bool {
        self.bytes.saturating_sub(self.exempt) > limit
    }
}

impl Route {
    #[cold]
    pub fn new(link: Box<dyn Link>, allocator: &Allocator) -> Box<Self> {
        let max_packet_bytes = link.max_packet_bytes();
        let bulk_from = match link.zero_copy() {
            ZeroCopy::None => None,
            ZeroCopy::Buffers => Some(usize::MAX),
            ZeroCopy::All => Some(MIN_BULK_BYTES.max(max_packet_bytes + 1)),
        };
        let hold = bulk_from.map(|bulk_from| {
            Box::new(Hold { blocks: Vec::new(), allocator: allocator.clone(), bulk_from })
        });
        let backlog = VecDeque::new();
        Box::new(Self {
            link,
            max_packet_bytes,
            // A little under a packet, so that the call that fills a frame mostly fits in the same one.
            batch_bytes: max_packet_bytes.min(BATCH_BYTES) / 16 * 15,
            is_throttled: false,
            epoch: 0,
            granted: 0,
            backlog,
            largest_queued: 0,
            reply_bytes: 0,
            hold,
            frames_sent: 0,
            frames_departed: 0,
            listed: false,
        })
    }

    /// The room that a new frame gets at first.
    #[inline]
    pub fn first_stage(&mut self) -> usize {
        self.granted = self.batch_bytes.min(STAGE_BYTES);
        self.granted
    }

    /// Where the open frame is full next, now that its `len` bytes have reached `full_at`. `None`
    /// if it has had a whole batch, its blocks included.
    #[inline]
    pub fn next_stage(&mut self, len: usize, full_at: usize) -> Option<usize> {
        let (before, batch) = (self.granted, self.batch_bytes);
        let blocks = self.hold.iter().flat_map(|hold| &hold.blocks).map(Block::size).sum::<usize>();
        if before >= batch || len + blocks >= batch {
            return None;
        }
        self.granted = batch.min(before.max(len + blocks) + STAGE_BYTES);
        if blocks > 0 {
            return Some(self.granted - blocks);
        }
        let warmed = if before > STAGE_BYTES { before } else { 0 };
        self.link.prefetch_part(warmed..self.granted, batch);
        Some(full_at + self.granted - before)
    }

    pub fn skip_stages(&mut self) {
        self.granted = self.batch_bytes;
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
        self.is_throttled
    }

    pub fn set_throttled(&mut self, throttled: bool, totals: &mut Backlogs) {
        totals.throttled_lanes += usize::from(throttled);
        totals.throttled_lanes -= usize::from(std::mem::replace(&mut self.is_throttled, throttled));
        totals.publish();
    }

    /// Throttles the opposite lane, or lets it go on. The message passes the whole backlog.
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

    /// Sends or queues a frame, behind the blocks in the hold, and leaves `frame` empty.
    #[inline(always)]
    pub fn send(&mut self, frame: &mut Vec<u8>, flags: Flags, bound: Bound, totals: &mut Backlogs) {
        let len = frame.len();
        let is_alone =
            self.backlog.is_empty() && self.hold.as_ref().is_none_or(|hold| hold.blocks.is_empty());
        let has_left = if self.epoch == totals.activity.epoch() {
            is_alone && len <= self.max_packet_bytes && self.link.push(flags, frame)
        } else {
            self.tell_epoch(frame, flags, is_alone, totals)
        };
        if has_left {
            self.frames_departed += 1;
            frame.clear();
        } else {
            self.queue(std::mem::take(frame), flags, bound, totals);
        }
        self.frames_sent += 1;
        totals.activity.batches.add(1);
        totals.activity.bytes_copied.add(len as u64);
    }

    /// Sends the thread's new epoch in one packet with `frame`, and returns true. If that cannot be
    /// done at once, it queues a packet with the epoch alone, to go before any part of the frame.
    #[inline(never)]
    fn tell_epoch(
        &mut self,
        frame: &mut Vec<u8>,
        flags: Flags,
        is_alone: bool,
        totals: &mut Backlogs,
    ) -> bool {
        self.epoch = totals.activity.epoch();
        let (len, epoch) = (frame.len(), self.epoch.to_le_bytes());
        if is_alone && len + EPOCH_BYTES <= self.max_packet_bytes {
            frame.extend(epoch);
            if self.link.push(flags.with(Flags::EPOCH, true), frame) {
                return true;
            }
            frame.truncate(len);
        }
        self.backlog.push_back(Queued::control(Flags::EPOCH, &epoch));
        totals.entries += 1;
        false
    }

    #[inline(never)]
    fn queue(&mut self, frame: Vec<u8>, flags: Flags, bound: Bound, totals: &mut Backlogs) {
        let whole = self.hold.as_ref().and_then(|hold| hold.copy_if_large(&frame));
        let under = |counted: Bound, bytes: usize| if bound == counted { bytes } else { 0 };
        let attached = self.hold.iter_mut().flat_map(|hold| hold.blocks.drain(..)).map(|block| {
            // The memory limit bounds the program's own buffers, so they are no spill.
            let is_buffer = block.purpose() == Purpose::Buffers;
            let Activity { bytes_moved, bytes_copied, .. } = &*totals.activity;
            if is_buffer { bytes_moved } else { bytes_copied }.add(block.len() as u64);
            Queued {
                spill_bytes: if is_buffer { 0 } else { under(Bound::SpillLimit, block.len()) },
                reply_bytes: under(Bound::Replies, block.size()),
                load: Load::Block(block),
                flags: flags.with(Flags::MORE, true),
                is_frame: false,
            }
        });
        let (spill_bytes, reply_bytes) =
            (under(Bound::SpillLimit, frame.len()), under(Bound::Replies, frame.len()));
        let load = match whole {
            Some(block) => {
                totals.spare.give(frame);
                Load::Block(block)
            }
            None => Load::Bytes(frame, 0),
        };
        let last = Queued { load, flags, spill_bytes, reply_bytes, is_frame: true };
        for queued in attached.chain([last]) {
            totals.entries += 1;
            totals.bytes += queued.spill_bytes;
            totals.exempt += queued.spill_bytes.saturating_sub(self.largest_queued);
            self.largest_queued = self.largest_queued.max(queued.spill_bytes);
            totals.reply_bytes += queued.reply_bytes;
            self.reply_bytes += queued.reply_bytes;
            self.backlog.push_back(queued);
        }
        totals.letters += usize::from(flags.has(Flags::COLLECTIVE));
        totals.publish();
        self.drain(totals);
    }

    /// Sends as much of the backlog as there is room for. Returns true if it sent anything.
    pub fn drain(&mut self, totals: &mut Backlogs) -> bool {
        let mut moved = false;
        while let Some(queued) = self.backlog.pop_front() {
            let flags = queued.flags;
            let left_over = match queued.load {
                Load::Block(block) => self.link.push_block(flags, block).err().map(Load::Block),
                Load::Bytes(frame, offset) => {
                    let reached = self.push_pieces(&frame, offset, flags);
                    moved |= reached != Some(offset);
                    match reached {
                        Some(offset) => Some(Load::Bytes(frame, offset)),
                        None => {
                            totals.spare.give(frame);
                            None
                        }
                    }
                }
            };
            if let Some(load) = left_over {
                self.backlog.push_front(Queued { load, ..queued });
                return moved;
            }
            moved = true;
            self.frames_departed += u64::from(queued.is_frame);
            totals.entries -= 1;
            totals.bytes -= queued.spill_bytes;
            totals.reply_bytes -= queued.reply_bytes;
            self.reply_bytes -= queued.reply_bytes;
            totals.letters -= usize::from(flags.has(Flags::COLLECTIVE));
        }
        totals.exempt -= std::mem::take(&mut self.largest_queued);
        totals.publish();
        moved
    }

    /// Returns where the lane filled up, or `None` if the whole frame has left.
    fn push_pieces(&mut self, frame: &[u8], mut offset: usize, flags: Flags) -> Option<usize> {
        loop {
            let end = frame.len().min(offset + self.max_packet_bytes);
            if !self.link.push(flags.with(Flags::MORE, end < frame.len()), &frame[offset..end]) {
                return Some(offset);
            }
            offset = (end < frame.len()).then_some(end)?;
        }
    }
}

/// Emptied buffers. The last one given is the first taken, while it is still in the cache.
#[derive(Default)]
pub(super) struct Spare {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spare {
    #[inline]
    pub fn take(&mut self) -> Vec<u8> {
        let Some(buffer) = self.buffers.pop() else { return Vec::with_capacity(256) };
        self.bytes -= buffer.capacity();
        buffer
    }

    #[inline]
    pub fn give(&mut self, mut buffer: Vec<u8>) {
        if (1..=SPARE_BYTES - self.bytes).contains(&buffer.capacity()) {
            self.bytes += buffer.capacity();
            buffer.clear();
            self.buffers.push(buffer);
        }
    }
}
