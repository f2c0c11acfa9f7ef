//! The sorter, which turns the batches for one host into a bundle for each target there.
//!
//! It is the only step between a call's two ends that touches every call.

use super::batch::{self, Tag};
use super::bundle::{self, MAX_ITEM_OVERHEAD};
use super::record::{self, Header, Kind, Record};
use crate::protocol::frame;

/// The memory that a sorter's buckets may keep between two uses.
const MAX_KEPT_BYTES: usize = 256 << 10;

/// The bundle that is being made for one target.
#[derive(Default)]
struct Bucket {
    /// The record, or nothing.
    record: Vec<u8>,
    /// The number of the run that the open item is of.
    run: u64,
    /// The key of the last calls.
    key: Option<u64>,
    /// Where the open item's calls start, and how many there are. It is open if there are any.
    start: u32,
    count: u8,
}

/// A thread's memory for sorting.
#[derive(Default)]
pub(crate) struct Sorter {
    /// The buckets, by slot.
    buckets: Vec<Bucket>,
    /// The slots of the buckets that may hold something.
    used: Vec<u16>,
    /// The number of runs so far.
    runs: u64,
    /// The capacity of the buckets that are not in use.
    kept_bytes: usize,
}

/// What all bundles of one sort have in common.
#[derive(Clone, Copy)]
pub(crate) struct Sort {
    /// Their header, but for the target and the lengths.
    pub header: Header,
    /// The slot of the stripe's first thread.
    pub first_sender: u16,
    /// The number of threads on the target host.
    pub slots: usize,
    /// The most bytes in a bundle's record.
    pub max_bytes: usize,
}

impl Sorter {
    /// Sorts `records`, which are batches and packets of this host's threads, and passes each bundle
    /// to `emit`. What one sender has for one target keeps its order.
    pub fn sort(&mut self, sort: &Sort, mut records: &[u8], emit: &mut dyn FnMut(Record<'_>)) {
        if self.buckets.len() < sort.slots {
            self.buckets.resize_with(sort.slots, Bucket::default);
        }
        while let Some(record) = Record::next(&mut records) {
            let sender = (record.header.slot - sort.first_sender) as u8;
            if record.header.kind == Kind::PACKET {
                self.add_packet(sort, sender, record, emit);
            } else if let Some((tags, frame)) = batch::read_batch(record.body()) {
                self.add_batch(sort, sender, tags, frame, emit);
            }
        }
        for slot in self.used.drain(..) {
            let bucket = &mut self.buckets[usize::from(slot)];
            bucket.emit(sort, slot, 0, emit);
            bucket.record.clear();
            if self.kept_bytes + bucket.record.capacity() > MAX_KEPT_BYTES {
                bucket.record = Vec::new();
            }
            self.kept_bytes += bucket.record.capacity();
        }
    }

    fn add_batch(
        &mut self,
        sort: &Sort,
        sender: u8,
        mut tags: &[Tag],
        frame: &[u8],
        emit: &mut dyn FnMut(Record<'_>),
    ) {
        let mut rest = frame;
        while let Some(run) = frame::next_run(&mut rest) {
            let of_run = tags.split_off(..run.count as usize).expect("each call has a tag");
            let (key, run_end) = (frame::key(run.handler, run.state), frame.len() - rest.len());
            self.runs += 1;
            let (number, max_bytes) = (self.runs, sort.max_bytes);
            for (nth, &Tag { slot, start }) in of_run.iter().enumerate() {
                let end = of_run.get(nth + 1).map_or(run_end, |next| next.start.into());
                let call = &frame[start.into()..end];
                let mut bucket = &mut self.buckets[usize::from(slot)];
                if bucket.run != number
                    || bucket.count == u8::MAX
                    || bucket.record.len() + call.len() > max_bytes
                {
                    bucket = self.make_room(sort, slot, call.len(), emit);
                    bucket.open_calls(sender, key, number);
                }
                bucket.count += 1;
                // A copy of a known length is a load and a store, and any other a call.
                match call.len() {
                    8 => bucket.record.extend_from_slice(&call[..8]),
                    16 => bucket.record.extend_from_slice(&call[..16]),
                    _ => bucket.record.extend_from_slice(call),
                }
            }
        }
    }

    fn add_packet(
        &mut self,
        sort: &Sort,
        sender: u8,
        record: Record<'_>,
        emit: &mut dyn FnMut(Record<'_>),
    ) {
        let (slot, flags, bytes) = batch::read_packet(record.body()).expect("a thread wrote it");
        let bucket = self.make_room(sort, slot, bytes.len(), emit);
        bundle::write_packet(&mut bucket.record, sender, flags, bytes);
        // A bundle has one block at most, which bounds the credit that it takes.
        if record.header.amount > 0 {
            bucket.emit(sort, slot, record.header.amount, emit);
        }
    }

    /// Returns the bucket of `slot`, with no open item, and with room for one of `len` bytes.
    #[inline]
    fn make_room(
        &mut self,
        sort: &Sort,
        slot: u16,
        len: usize,
        emit: &mut dyn FnMut(Record<'_>),
    ) -> &mut Bucket {
        let bucket = &mut self.buckets[usize::from(slot)];
        if bucket.record.is_empty() {
            self.used.push(slot);
            self.kept_bytes -= bucket.record.capacity();
            record::open(&mut bucket.record);
        } else if bucket.record.len() + MAX_ITEM_OVERHEAD + len > sort.max_bytes {
            bucket.emit(sort, slot, 0, emit);
        }
        bucket.close_calls();
        bucket
    }
}

impl Bucket {
    #[inline]
    fn open_calls(&mut self, sender: u8, key: u64, run: u64) {
        if self.key.replace(key) != Some(key) {
            bundle::write_key(&mut self.record, key);
        }
        (self.start, self.run) = (bundle::open_calls(&mut self.record, sender) as u32, run);
    }

    #[inline]
    fn close_calls(&mut self) {
        if self.count > 0 {
            bundle::close_calls(&mut self.record, self.start as usize, self.count);
            self.count = 0;
        }
    }

    /// Passes on the bundle, unless it is empty, and begins another.
    fn emit(&mut self, sort: &Sort, slot: u16, weight: u32, emit: &mut dyn FnMut(Record<'_>)) {
        if self.record.len() > Header::BYTES {
            self.close_calls();
            let amount = self.record.len().next_multiple_of(8) as u32 + weight;
            emit(record::close(&mut self.record, Header { slot, amount, ..sort.header }));
            self.record.truncate(Header::BYTES);
            self.key = None;
        }
    }
}
