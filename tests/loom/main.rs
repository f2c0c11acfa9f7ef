//! Models of the lock-free code. The product's own source files are built here on loom's
//! primitives, which try every interleaving and every stale read that the memory model allows.
#![allow(dead_code, unsafe_code)]

#[path = "../../src/transport/bell.rs"]
mod bell;
#[path = "../../src/sys/gate.rs"]
mod gate;
#[path = "../../src/transport/shm/ring.rs"]
mod ring;
mod sys;
#[path = "../../src/memory/turnstile.rs"]
mod turnstile;

use std::sync::Arc;
use std::time::Duration;

use bell::Bell;
use gate::News;
use loom::cell::UnsafeCell;
use loom::thread;
use ring::{HEADER, LINE, Pushed, Reader, RingMemory, Writer};
use sys::sync::{AtomicBool, AtomicU32, AtomicU64, Ordering};

fn model(preemptions: Option<usize>, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    builder.check(body);
}

/// A thread's loop in miniature. The model's futex has no time limit, so a lost wake-up is a
/// deadlock, which loom reports.
fn wait_until(bell: Bell<'_>, mut done: impl FnMut() -> bool) {
    while !done() {
        bell.arm();
        if done() {
            return bell.disarm();
        }
        bell.sleep(Duration::MAX);
    }
}

#[test]
fn a_sleeper_never_misses_its_wakers() {
    model(Some(3), || {
        let shared =
            Arc::new((AtomicU32::new(0), [AtomicBool::new(false), AtomicBool::new(false)]));
        let wakers = [0, 1].map(|nth| {
            let shared = shared.clone();
            thread::spawn(move || {
                shared.1[nth].store(true, Ordering::Relaxed);
                Bell(&shared.0).ring();
            })
        });
        wait_until(Bell(&shared.0), || shared.1.iter().all(|work| work.load(Ordering::Relaxed)));
        wakers.into_iter().for_each(|waker| waker.join().unwrap());
    });
}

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

// SAFETY: each model makes one writer and one reader.
unsafe impl RingMemory for Arc<Memory> {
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
        let memory = Arc::new(Memory {
            words: std::array::from_fn(|_| AtomicU64::new(0)),
            rests: std::array::from_fn(|_| UnsafeCell::new([0; LINE - HEADER])),
            consumed: AtomicU32::new(0),
            watched: AtomicU32::new(0),
        });
        let signals = Arc::new((AtomicU32::new(0), AtomicU32::new(0), AtomicBool::new(false)));
        let mut reader = Reader::new(memory.clone());
        let writing = thread::spawn({
            let signals = signals.clone();
            move || {
                let (reader_bell, writer_bell, notice) = &*signals;
                let mut writer = Writer::new(memory);
                for nth in 0..PACKETS.len() {
                    let mut pushed = Pushed::No;
                    wait_until(Bell(writer_bell), || {
                        pushed = writer.push(nth as u8, &packet(nth), packet(nth).len());
                        pushed != Pushed::No
                    });
                    if pushed == Pushed::Unwatched {
                        notice.fetch_or(true, Ordering::Release);
                        Bell(reader_bell).ring();
                    }
                }
            }
        });

        let (reader_bell, writer_bell, notice) = &*signals;
        let mut next = 0;
        while next < PACKETS.len() {
            wait_until(Bell(reader_bell), || notice.swap(false, Ordering::Acquire));
            reader.watch();
            loop {
                let is_next = |flags, bytes: &[u8]| {
                    assert_eq!((usize::from(flags), bytes), (next, &packet(next)[..]));
                    true
                };
                if reader.pop(is_next) {
                    next += 1;
                    if reader.give_back() {
                        Bell(writer_bell).ring();
                    }
                } else if reader.unwatch() {
                    break;
                }
            }
        }
        writing.join().unwrap();
    });
}

#[test]
fn the_gate_lets_one_side_in_at_a_time_and_loses_no_news() {
    for heavy_fence_works in [true, false] {
        model(None, move || {
            sys::sync::HEAVY_FENCE_WORKS.set(heavy_fence_works);
            let (owner, visitor) = gate::gate(0);
            assert_eq!(owner.enter(true, |_, news| news), Some(News::Deserted));
            let visiting = thread::spawn(move || {
                [false, true].map(|desert| visitor.visit(desert, |count| *count += 1).is_some())
            });
            let enter = |listen| {
                let add = |count: &mut usize, news| {
                    *count += 1;
                    assert!(owner.enter(true, |_, _| ()).is_none());
                    news
                };
                owner.enter(listen, add).unwrap()
            };
            enter(false);
            let heard = enter(true);
            let visits = visiting.join().unwrap();
            let (count, heard_last) = owner.enter(true, |count, news| (*count, news)).unwrap();
            assert_eq!(count, 2 + visits.iter().filter(|&&visited| visited).count());
            assert_eq!([heard, heard_last].contains(&News::Deserted), visits[1]);
        });
    }
}

#[test]
fn no_access_overlaps_a_regions_retirement_or_reaches_its_successor() {
    struct Region(AtomicU64, UnsafeCell<u32>);
    // SAFETY: loom checks every access to the cell.
    unsafe impl Sync for Region {}

    model(Some(3), || {
        let region = Arc::new(Region(AtomicU64::new(0), UnsafeCell::new(0)));
        let users = [1, 2].map(|generation| {
            let region = region.clone();
            thread::spawn(move || {
                let turnstile = turnstile::Turnstile(&region.0);
                if turnstile.enter(generation) {
                    // SAFETY: loom checks it.
                    assert_eq!(region.1.with(|contents| unsafe { *contents }), generation);
                    turnstile.leave();
                }
            })
        });
        let turnstile = turnstile::Turnstile(&region.0);
        for generation in [1, 2] {
            // SAFETY: loom checks it.
            region.1.with_mut(|contents| unsafe { *contents = generation });
            turnstile.open(generation);
            turnstile.close();
            while !turnstile.is_empty() {
                thread::yield_now();
            }
        }
        users.into_iter().for_each(|user| user.join().unwrap());
    });
}
