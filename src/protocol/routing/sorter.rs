//! The sorter, which turns the batches for one host into a bundle for each target there.
//!
//! It is the only step between a call's two ends that touches every call.

use super::batch::{self, Tag};
use super::bundle::{self, MAX_ITEM_OVERHEAD};
use super::record::{self, Header, Kind, Record};
use crate::protocol::frame;

/// The room that a bucket starts with. Each time that it grows, it opens a new item.
const MIN_BUCKET_BYTES: usize = 256;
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

/// The run that is being sorted.
#[derive(Clone, Copy)]
struct SortedRun<'a> {
    sort: &'a Sort,
    sender: u8,
    key: u64,
    number: u64,
}

/// The length of each call of a run of so many `bytes`, if all have the same.
fn common_length(tags: &[Tag], bytes: usize) -> Option<usize> {
    let len = bytes.checked_div(tags.len()).filter(|len| len * tags.len() == bytes)?;
    let steps = tags.iter().zip(&tags[1..]).map(|(tag, next)| next.start - tag.start);
    // Without an early exit, the loop is vectorised.
    (steps.fold(0, |bits, step| bits | (step ^ len as u16)) == 0).then_some(len)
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
            let (key, end) = (frame::key(run.handler, run.state), frame.len() - rest.len());
            self.runs += 1;
            let run_of = SortedRun { sort, sender, key, number: self.runs };
            // A copy of a known length is a load and a store, and any other a call.
            match common_length(of_run, run.calls.len()) {
                Some(4) => self.add_equal_calls::<4>(run_of, of_run, run.calls, emit),
                Some(8) => self.add_equal_calls::<8>(run_of, of_run, run.calls, emit),
                Some(16) => self.add_equal_calls::<16>(run_of, of_run, run.calls, emit),
                _ => {
                    let ends = of_run.iter().skip(1).map(|next| next.start.into()).chain([end]);
                    for (&Tag { slot, start }, end) in of_run.iter().zip(ends) {
                        self.add_call(run_of, slot, &frame[start.into()..end], emit);
                    }
                }
            }
        }
    }

    #[inline(never)]
    fn add_equal_calls<const LEN: usize>(
        &mut self,
        run: SortedRun<'_>,
        tags: &[Tag],
        calls: &[u8],
        emit: &mut dyn FnMut(Record<'_>),
    ) {
        for (tag, call) in tags.iter().zip(calls.as_chunks::<LEN>().0) {
            self.add_call(run, tag.slot, call, emit);
        }
    }

    #[inline(always)]
    fn add_call(
        &mut self,
        run: SortedRun<'_>,
        slot: u16,
        call: &[u8],
        emit: &mut dyn FnMut(Record<'_>),
    ) {
        let bucket = &mut self.buckets[usize::from(slot)];
        let Bucket { record, count, .. } = bucket;
        let has_room = call.len() <= record.capacity() - record.len()
            && record.len() + call.len() <= run.sort.max_bytes;
        if bucket.run == run.number && *count < u8::MAX && has_room {
            *count += 1;
            record.extend_from_slice(call);
        } else {
            self.open_item(&run, slot, call, emit);
        }
    }

    /// Adds a call that does not continue the open item of its bucket, or that the bucket must grow for.
    #[inline(never)]
    fn open_item(
        &mut self,
        run: &SortedRun<'_>,
        slot: u16,
        call: &[u8],
        emit: &mut dyn FnMut(Record<'_>),
    ) {
        let bucket = self.make_room(run.sort, slot, call.len(), emit);
        if bucket.key.replace(run.key) != Some(run.key) {
            bundle::write_key(&mut bucket.record, run.key);
        }
        bucket.start = bundle::open_calls(&mut bucket.record, run.sender) as u32;
        (bucket.run, bucket.count) = (run.number, 1);
        bucket.record.extend_from_slice(call);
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
            bucket.record.reserve(MIN_BUCKET_BYTES);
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
