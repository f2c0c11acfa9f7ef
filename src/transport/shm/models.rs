//! Loom's models of the lanes inside a host: the rings, the fast box, the pending bitmap and the
//! doorbell, as [`RingLink`] and [`RingSource`] use them.
#![allow(unsafe_code)]

use std::array::from_fn;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use loom::thread;

use super::lanes::{RingLink, RingSource};
use super::segment::LaneMemory;
use crate::error::Result;
use crate::memory::{Block, HeapLimits, HostMemory};
use crate::protocol::packet::Flags;
use crate::sync::doorbell::{Doorbell, Found};
use crate::sync::fastbox::{self, MAX_BYTES};
use crate::sync::models::{model, wait, wait_until};
use crate::sync::primitives::{AtomicU32, AtomicU64, Ordering, UnsafeCell};
use crate::sync::spsc::{HEADER, LINE, Pushed, Reader, RingMemory, Writer};
use crate::sys::mapping::Mapping;
use crate::transport::link::{Link, Sink, Source};

/// The memory for blocks, which every lane needs and no model uses.
static HOST_MEMORY: LazyLock<Arc<HostMemory>> = LazyLock::new(|| {
    let limits = [HeapLimits::new(Some(2 << 20), 1)];
    HostMemory::new(Mapping::private(limits[0].address_space()).unwrap(), &limits, 0, &[None])
});

/// A ring of eight lines, whose payload is checked for races line by line. The first word of a line
/// is an atomic even when it holds payload, so that the reader can mistake it for a header.
struct Ring {
    words: [AtomicU64; 8],
    rests: [UnsafeCell<[u8; LINE - HEADER]>; 8],
    consumed: AtomicU32,
    polled: AtomicU32,
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Ring {}

/// The rings between the thread 0 and one other, and their fast box. The arrays are indexed by the
/// receiver: 0 for the thread 0, and 1 for the other.
struct Pair {
    rings: [Ring; 2],
    line: [AtomicU64; 8],
    received: [AtomicU32; 2],
}

/// A host whose lanes all begin or end at the thread 0.
struct Host {
    pairs: Vec<Pair>,
    doorbells: Vec<AtomicU32>,
    pending: Vec<[AtomicU64; 1]>,
}

impl Host {
    fn new(threads: usize) -> Arc<Self> {
        let ring = |_| Ring {
            words: Default::default(),
            rests: from_fn(|_| UnsafeCell::new([0; LINE - HEADER])),
            consumed: AtomicU32::new(0),
            polled: AtomicU32::new(0),
        };
        let pair = |_| Pair {
            rings: from_fn(ring),
            line: Default::default(),
            received: Default::default(),
        };
        Arc::new(Self {
            pairs: (1..threads).map(pair).collect(),
            doorbells: (0..threads).map(|_| Default::default()).collect(),
            pending: (0..threads).map(|_| Default::default()).collect(),
        })
    }

    /// The ring from `from` to `to`, as the thread `viewer` sees it.
    fn end(self: &Arc<Self>, from: usize, to: usize, viewer: usize) -> End {
        End { host: self.clone(), pair: from.max(to) - 1, ring: to.min(1), side: viewer.min(1) }
    }
}

impl LaneMemory for Host {
    type Ring = End;

    fn threads(&self) -> usize {
        self.doorbells.len()
    }

    fn doorbell(&self, local_id: usize) -> Doorbell<'_> {
        Doorbell(&self.doorbells[local_id])
    }

    fn pending(&self, local_id: usize) -> &[AtomicU64] {
        &self.pending[local_id]
    }

    fn writer(self: &Arc<Self>, from: usize, to: usize) -> Writer<End> {
        Writer::new(self.end(from, to, from), from < to)
    }

    fn reader(self: &Arc<Self>, from: usize, to: usize) -> Reader<End> {
        Reader::new(self.end(from, to, to), to < from)
    }
}

/// A ring, as the thread at one of its ends sees it.
struct End {
    host: Arc<Host>,
    pair: usize,
    ring: usize,
    side: usize,
}

impl std::ops::Deref for End {
    type Target = Ring;

    fn deref(&self) -> &Ring {
        &self.host.pairs[self.pair].rings[self.ring]
    }
}

// SAFETY: each model makes one `Endpoint` for each thread.
unsafe impl RingMemory for End {
    fn fastbox(&self) -> fastbox::Slot<'_> {
        let pair = &self.host.pairs[self.pair];
        fastbox::Slot { line: &pair.line, received: &pair.received[self.side] }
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

    fn polled(&self) -> &AtomicU32 {
        &self.polled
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

/// The packets that a thread has received and not yet checked: their sender, flags and bytes.
#[derive(Default)]
struct Received(RefCell<VecDeque<(usize, u8, Vec<u8>)>>);

impl Sink for Received {
    fn admits(&self, _: usize, _: Flags, _: &[u8]) -> bool {
        true
    }

    fn take(&self, from: usize, flags: Flags, bytes: &[u8]) {
        self.0.borrow_mut().push_back((from, flags.0, bytes.to_vec()));
    }

    fn take_block(&self, _: usize, _: Flags, _: Result<Block>) {
        unreachable!("no model sends a block");
    }
}

/// A thread's source, and its link to one other thread.
struct Endpoint {
    host: Arc<Host>,
    id: usize,
    link: RingLink<Host>,
    source: RingSource<Host>,
    received: Received,
}

impl Endpoint {
    fn new(host: &Arc<Host>, id: usize, target: usize) -> Self {
        let link = RingLink::new(host, id, target, &HOST_MEMORY);
        let source = RingSource::new(host, id, (0..host.threads()).collect(), &HOST_MEMORY);
        Self { host: host.clone(), id, link, source, received: Received::default() }
    }

    /// Sends a packet by whichever way the link chooses, and sleeps while the lane is full.
    fn send(&mut self, bytes: &[u8]) {
        wait_until(self.host.doorbell(self.id), || self.link.push(Flags::default(), bytes));
    }

    /// Sends a packet by the way that `push` chooses, and sleeps while the lane is full.
    fn send_with(&mut self, mut push: impl FnMut(&mut Writer<End>) -> Pushed) {
        wait_until(self.host.doorbell(self.id), || {
            let pushed = push(&mut self.link.writer);
            self.link.notify_if_idle(pushed)
        });
    }

    /// Returns the next packet, and sleeps while there is none.
    fn receive(&mut self) -> (usize, u8, Vec<u8>) {
        wait(self.host.doorbell(self.id), |is_last| {
            if let Some(packet) = self.received.0.get_mut().pop_front() {
                return Found::Done(packet);
            }
            if is_last {
                Source::<Received>::prepare_to_sleep(&mut self.source);
            }
            if self.source.poll(&self.received) { Found::Work } else { Found::Nothing }
        })
    }

    fn expect(&mut self, flags: u8, bytes: &[u8]) {
        let (_, found, packet) = self.receive();
        assert_eq!((found, &*packet), (flags, bytes));
    }
}

/// The lines that each packet takes. They fill the ring, skip its last line, and go round to where
/// the first packet's payload lay.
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
        let host = Host::new(2);
        let (mut sender, mut receiver) = (Endpoint::new(&host, 0, 1), Endpoint::new(&host, 1, 0));
        let sending = thread::spawn(move || {
            for nth in 0..PACKETS.len() {
                sender.send_with(|writer| writer.push(nth as u8, &packet(nth), packet(nth).len()));
            }
        });
        (0..PACKETS.len()).for_each(|nth| receiver.expect(nth as u8, &packet(nth)));
        sending.join().unwrap();
    });
}

#[test]
fn the_fast_box_keeps_its_place_in_both_rings_while_both_ends_sleep() {
    fn by_fastbox(end: &mut Endpoint, nth: u8) {
        end.send_with(|writer| writer.push_fastbox(nth, &[nth; MAX_BYTES]).expect("its turn"));
    }
    fn by_ring(end: &mut Endpoint, nth: u8) {
        end.send_with(|writer| writer.push(nth, &[nth; MAX_BYTES], MAX_BYTES));
    }
    model(Some(2), || {
        let host = Host::new(2);
        let (mut first, mut second) = (Endpoint::new(&host, 0, 1), Endpoint::new(&host, 1, 0));
        let answering = thread::spawn(move || {
            assert_eq!(second.link.writer.push_fastbox(0, &[]), None);
            second.expect(1, &[1; MAX_BYTES]);
            by_ring(&mut second, 3);
            by_fastbox(&mut second, 4);
            second.expect(2, &[2; MAX_BYTES]);
        });
        by_fastbox(&mut first, 1);
        assert_eq!(first.link.writer.push_fastbox(0, &[]), None);
        by_ring(&mut first, 2);
        (3..=4).for_each(|nth| first.expect(nth, &[nth; MAX_BYTES]));
        answering.join().unwrap();
    });
}

/// A bit may come late, for a packet that the target has already read. The target then polls an
/// empty ring, and must make it idle again before it sleeps.
#[test]
fn a_target_that_gets_a_late_pending_bit_misses_no_packet() {
    model(Some(3), || {
        let host = Host::new(2);
        let (mut target, mut sender) = (Endpoint::new(&host, 0, 1), Endpoint::new(&host, 1, 0));
        let sending = thread::spawn(move || (1..=3).for_each(|nth| sender.send(&[nth; MAX_BYTES])));
        (1..=3).for_each(|nth| target.expect(0, &[nth; MAX_BYTES]));
        sending.join().unwrap();
    });
}

#[test]
fn two_senders_that_share_a_word_of_the_pending_bitmap_both_reach_a_sleeping_target() {
    model(Some(2), || {
        let host = Host::new(3);
        let mut target = Endpoint::new(&host, 0, 1);
        let senders = [1, 2].map(|id| {
            let mut sender = Endpoint::new(&host, id, 0);
            thread::spawn(move || sender.send(&[id as u8; MAX_BYTES]))
        });
        let mut packets = [target.receive(), target.receive()];
        packets.sort();
        assert_eq!(packets, [1, 2].map(|id| (id, 0, vec![id as u8; MAX_BYTES])));
        senders.into_iter().for_each(|sender| sender.join().unwrap());
    });
}
