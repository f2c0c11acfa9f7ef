//! The ring, and the shuttle beside it.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use crate::bell::Bell;
use crate::ring::{HEADER, LINE, Pushed, Reader, RingMemory, Writer};
use crate::shuttle::{Berth, MAX_BYTES};
use crate::sys::sync::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use crate::{model, wait_until};

/// Eight lines, whose payload is checked for races line by line. The first word of a line is an
/// atomic even when it holds payload, so that the reader can mistake it for a header.
struct Memory {
    words: [AtomicU64; 8],
    rests: [UnsafeCell<[u8; LINE - HEADER]>; 8],
    consumed: AtomicU32,
    watched: AtomicU32,
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Memory {}

/// Two threads' rings, by their reader, and their shuttle.
struct Pair {
    rings: [Memory; 2],
    line: [AtomicU64; 8],
    unloaded: [AtomicU32; 2],
    bells: [AtomicU32; 2],
    notices: [AtomicBool; 2],
}

impl Pair {
    fn new() -> Arc<Self> {
        use std::array::from_fn;
        let zero = |_| AtomicU32::new(0);
        let ring = |_| Memory {
            words: from_fn(|_| AtomicU64::new(0)),
            rests: from_fn(|_| UnsafeCell::new([0; LINE - HEADER])),
            consumed: AtomicU32::new(0),
            watched: AtomicU32::new(0),
        };
        Arc::new(Self {
            rings: from_fn(ring),
            line: from_fn(|_| AtomicU64::new(0)),
            unloaded: from_fn(zero),
            bells: from_fn(zero),
            notices: from_fn(|_| AtomicBool::new(false)),
        })
    }
}

/// A ring, as the thread `side` sees it.
struct End {
    pair: Arc<Pair>,
    ring: usize,
    side: usize,
}

impl std::ops::Deref for End {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.pair.rings[self.ring]
    }
}

// SAFETY: each model makes one `Side` for each thread.
unsafe impl RingMemory for End {
    fn berth(&self) -> Berth<'_> {
        Berth { line: &self.pair.line, unloaded: &self.pair.unloaded[self.side] }
    }

    fn capacity(&self) -> usize {
        8 * LINE
    }

    fn header(&self, offset: usize) -> &AtomicU64 {
        &self.words[offset / LINE]
    }

    fn consumed(&self) -> &AtomicU32 {
        &self.consumed
    }

    fn watched(&self) -> &AtomicU32 {
        &self.watched
    }

    unsafe fn write(&self, offset: usize, mut bytes: &[u8]) {
        for line in offset / LINE.. {
            let rest = bytes.split_off(..LINE - HEADER).expect("packets fill their lines");
            // SAFETY: loom checks it.
            self.rests[line].with_mut(|cell| unsafe { (*cell).copy_from_slice(rest) });
            let Some(word) = bytes.split_off(..HEADER) else { return };
            self.words[line + 1]
                .store(u64::from_le_bytes(word.try_into().unwrap()), Ordering::Relaxed);
        }
    }

    unsafe fn read<R>(&self, offset: usize, len: usize, f: impl FnOnce(&[u8]) -> R) -> R {
        let mut bytes = Vec::new();
        for line in offset / LINE..(offset + len) / LINE {
            if !bytes.is_empty() {
                bytes.extend(self.words[line].load(Ordering::Relaxed).to_le_bytes());
            }
            // SAFETY: loom checks it.
            self.rests[line].with(|cell| bytes.extend(unsafe { *cell }));
        }
        f(&bytes)
    }
}

/// A thread's two ends, used as the transport uses them.
struct Side {
    pair: Arc<Pair>,
    index: usize,
    writer: Writer<End>,
    reader: Reader<End>,
    is_watching: bool,
}

impl Side {
    fn new(pair: &Arc<Pair>, index: usize) -> Self {
        let end = |ring| End { pair: pair.clone(), ring, side: index };
        let writer = Writer::new(end(1 - index), index == 0);
        let reader = Reader::new(end(index), index == 0);
        Self { pair: pair.clone(), index, writer, reader, is_watching: false }
    }

    fn push(&mut self, mut push: impl FnMut(&mut Writer<End>) -> Pushed) {
        let mut pushed = Pushed::No;
        wait_until(Bell(&self.pair.bells[self.index]), || {
            pushed = push(&mut self.writer);
            pushed != Pushed::No
        });
        if pushed == Pushed::Unwatched {
            self.pair.notices[1 - self.index].fetch_or(true, Ordering::Release);
            Bell(&self.pair.bells[1 - self.index]).ring();
        }
    }

    fn expect(&mut self, flags: u8, bytes: &[u8]) {
        let Pair { bells, notices, .. } = &*self.pair;
        loop {
            if !std::mem::replace(&mut self.is_watching, true) {
                let is_noticed = || notices[self.index].swap(false, Ordering::Acquire);
                wait_until(Bell(&bells[self.index]), is_noticed);
                self.reader.watch();
            }
            let is_next = |found, packet: &[u8]| {
                assert_eq!((found, packet), (flags, bytes));
                true
            };
            if self.reader.pop(is_next) {
                if self.reader.give_back() {
                    Bell(&bells[1 - self.index]).ring();
                }
                return;
            }
            self.is_watching = !self.reader.unwatch();
        }
    }
}

/// Lines taken by each packet. They fill the ring, skip its last line, and go round to where the
/// first packet's payload lay.
const PACKETS: [usize; 6] = [1, 2, 2, 2, 2, 1];

fn packet(nth: usize) -> Vec<u8> {
    // Packet 1's second line is line 2, where packet 5 starts, with the sequence number 4.
    let forged_header = 4u64 << 32 | 1 << 11;
    let word = if nth == 1 { forged_header } else { nth as u64 };
    word.to_le_bytes().repeat(PACKETS[nth] * LINE / 8 - 1)
}

#[test]
fn a_ring_delivers_in_order_while_both_ends_sleep() {
    model(Some(2), || {
        let pair = Pair::new();
        let (mut sender, mut receiver) = (Side::new(&pair, 0), Side::new(&pair, 1));
        let sending = thread::spawn(move || {
            for nth in 0..PACKETS.len() {
                sender.push(|writer| writer.push(nth as u8, &packet(nth), packet(nth).len()));
            }
        });
        (0..PACKETS.len()).for_each(|nth| receiver.expect(nth as u8, &packet(nth)));
        sending.join().unwrap();
    });
}

#[test]
fn the_shuttle_keeps_its_place_in_both_rings_while_both_ends_sleep() {
    fn by_shuttle(side: &mut Side, nth: u8) {
        side.push(|writer| writer.push_by_shuttle(nth, &[nth; MAX_BYTES]).expect("it is here"));
    }
    fn by_ring(side: &mut Side, nth: u8) {
        side.push(|writer| writer.push(nth, &[nth; MAX_BYTES], MAX_BYTES));
    }
    model(Some(2), || {
        let pair = Pair::new();
        let (mut first, mut second) = (Side::new(&pair, 0), Side::new(&pair, 1));
        let answering = thread::spawn(move || {
            assert_eq!(second.writer.push_by_shuttle(0, &[]), None);
            second.expect(1, &[1; MAX_BYTES]);
            by_ring(&mut second, 3);
            by_shuttle(&mut second, 4);
            second.expect(2, &[2; MAX_BYTES]);
        });
        by_shuttle(&mut first, 1);
        assert_eq!(first.writer.push_by_shuttle(0, &[]), None);
        by_ring(&mut first, 2);
        (3..=4).for_each(|nth| first.expect(nth, &[nth; MAX_BYTES]));
        answering.join().unwrap();
    });
}
