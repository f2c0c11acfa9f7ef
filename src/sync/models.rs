//! Loom's models of the doorbell, the room flag, the biased lock, the access count and the queue of
//! many writers, and the helpers of all models.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use loom::thread;

use super::access_count::AccessCount;
use super::biased_lock::{self, Signal};
use super::doorbell::{self, Doorbell, Found, Waiter};
use super::mpsc::{self, QueueMemory};
use super::primitives::{AtomicBool, AtomicU32, AtomicU64, HAS_HEAVY_FENCE, Ordering, UnsafeCell};
use super::room_flag::RoomFlag;

/// Runs `body` in every way that has at most that many preemptions.
pub(crate) fn model(preemptions: Option<usize>, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    builder.check(body);
}

/// Runs [`doorbell::wait`] with `look` as [`Waiter::look`], and with no pause before a sleep.
pub(crate) fn wait<T>(doorbell: Doorbell<'_>, look: impl FnMut(bool) -> Found<T>) -> T {
    struct Sleeper<'a, F>(Doorbell<'a>, F);

    impl<T, F: FnMut(bool) -> Found<T>> Waiter for Sleeper<'_, F> {
        type Output = T;

        fn doorbell(&self) -> Doorbell<'_> {
            self.0
        }

        fn look(&mut self, is_last: bool) -> Found<T> {
            self.1(is_last)
        }

        fn pause(&mut self) -> bool {
            true
        }

        fn sleep(&mut self) {
            self.0.sleep(Duration::MAX);
        }
    }

    doorbell::wait(&mut Sleeper(doorbell, look))
}

/// Runs [`doorbell::wait`] until `done` returns true.
pub(crate) fn wait_until(doorbell: Doorbell<'_>, mut done: impl FnMut() -> bool) {
    wait(doorbell, |_| if done() { Found::Done(()) } else { Found::Nothing });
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
                Doorbell(&shared.0).ring();
            })
        });
        wait_until(Doorbell(&shared.0), || {
            shared.1.iter().all(|work| work.load(Ordering::Relaxed))
        });
        wakers.into_iter().for_each(|waker| waker.join().unwrap());
    });
}

/// The network starts out full, and each completion makes room for one message. The sender tries
/// again after it has raised the flag, as a network's link does.
#[test]
fn a_sender_that_found_no_room_is_woken_each_time_that_there_is_some() {
    #[derive(Default)]
    struct Network {
        completed: AtomicU32,
        flag: RoomFlag,
        doorbell: AtomicU32,
    }

    model(Some(3), || {
        let network = Arc::new(Network::default());
        let poller = thread::spawn({
            let network = network.clone();
            move || {
                for completed in 1..=2 {
                    network.completed.store(completed, Ordering::Relaxed);
                    if network.flag.lower() {
                        Doorbell(&network.doorbell).ring();
                    }
                }
            }
        });
        for sent in 0..2 {
            let has_room = || network.completed.load(Ordering::Relaxed) > sent;
            wait_until(Doorbell(&network.doorbell), || {
                has_room() || {
                    network.flag.raise();
                    has_room()
                }
            });
        }
        poller.join().unwrap();
    });
}

#[test]
fn the_biased_lock_lets_one_side_in_at_a_time_and_loses_no_signal() {
    for has_heavy_fence in [true, false] {
        model(None, move || {
            HAS_HEAVY_FENCE.set(has_heavy_fence);
            let (owner, remote) = biased_lock::new(0);
            assert_eq!(owner.enter(true, |_, signal| signal), Some(Signal::Parked));
            let entering = thread::spawn(move || {
                [false, true].map(|park| remote.try_enter(park, |count| *count += 1).is_some())
            });
            let enter = |clear_signal| {
                let add = |count: &mut usize, signal| {
                    *count += 1;
                    assert!(owner.enter(true, |_, _| ()).is_none());
                    signal
                };
                owner.enter(clear_signal, add).unwrap()
            };
            enter(false);
            let first_signal = enter(true);
            let entries = entering.join().unwrap();
            let (count, last_signal) = owner.enter(true, |count, signal| (*count, signal)).unwrap();
            assert_eq!(count, 2 + entries.iter().filter(|&&entered| entered).count());
            assert_eq!([first_signal, last_signal].contains(&Signal::Parked), entries[1]);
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
                let count = AccessCount(&region.0);
                if count.enter(generation) {
                    // SAFETY: loom checks it.
                    assert_eq!(region.1.with(|contents| unsafe { *contents }), generation);
                    count.leave();
                }
            })
        });
        let count = AccessCount(&region.0);
        for generation in [1, 2] {
            // SAFETY: loom checks it.
            region.1.with_mut(|contents| unsafe { *contents = generation });
            count.open(generation);
            count.close();
            while !count.is_empty() {
                thread::yield_now();
            }
        }
        users.into_iter().for_each(|user| user.join().unwrap());
    });
}

/// A queue with two bytes on each side.
#[derive(Default)]
struct TinyQueue {
    words: [AtomicU64; 3],
    bytes: [[UnsafeCell<u8>; 2]; 2],
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for TinyQueue {}

// SAFETY: each model makes one reader.
unsafe impl QueueMemory for Arc<TinyQueue> {
    fn capacity(&self) -> usize {
        2
    }

    fn reserved(&self) -> &AtomicU64 {
        &self.words[0]
    }

    fn committed(&self, side: usize) -> &AtomicU64 {
        &self.words[1 + side]
    }

    unsafe fn write(&self, side: usize, offset: usize, bytes: &[u8]) {
        // SAFETY: loom checks it.
        self.bytes[side][offset].with_mut(|byte| unsafe { *byte = bytes[0] });
    }

    unsafe fn read<R>(
        &self,
        side: usize,
        offset: usize,
        len: usize,
        f: impl FnOnce(&[u8]) -> R,
    ) -> R {
        // SAFETY: loom checks it.
        let read = |cell: &UnsafeCell<u8>| cell.with(|byte| unsafe { *byte });
        f(&Vec::from_iter(self.bytes[side][offset..][..len].iter().map(read)))
    }
}

/// The third byte waits for credit, which orders no memory, and may land on a side that has been read.
#[test]
fn a_queue_gives_its_sleeping_reader_each_writers_bytes_once_and_in_order() {
    model(Some(2), || {
        let (queue, shared) = (Arc::<TinyQueue>::default(), Arc::<[AtomicU32; 2]>::default());
        let writers = [&[1, 3][..], &[2]].map(|bytes| {
            let (queue, shared) = (queue.clone(), shared.clone());
            thread::spawn(move || {
                for &byte in bytes {
                    while byte == 3 && shared[1].load(Ordering::Relaxed) == 0 {
                        thread::yield_now();
                    }
                    assert!(mpsc::push(&queue, &[byte]));
                    Doorbell(&shared[0]).ring();
                }
            })
        });
        let (mut reader, mut taken) = (mpsc::Reader::new(queue), Vec::new());
        wait(Doorbell(&shared[0]), |_| {
            let has_read = reader.read(|bytes| {
                taken.push(bytes[0]);
                shared[1].store(1, Ordering::Relaxed);
                1
            });
            match has_read {
                true if taken.len() == 3 => Found::Done(()),
                true => Found::Work,
                false => Found::Nothing,
            }
        });
        writers.into_iter().for_each(|writer| writer.join().unwrap());
        assert!([[1, 2, 3], [2, 1, 3], [1, 3, 2]].iter().any(|order| taken == order), "{taken:?}");
    });
}

/// Bytes may be the descriptor of a block, which must not get a second owner.
#[test]
fn a_queue_gives_no_bytes_again_to_a_reader_that_has_unwound() {
    model(None, || {
        let queue = Arc::<TinyQueue>::default();
        assert!(mpsc::push(&queue, &[1]));
        let mut reader = mpsc::Reader::new(queue);
        let unwind = || reader.read(|_| std::panic::resume_unwind(Box::new(())));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(unwind)).is_err());
        assert!(!reader.read(<[u8]>::len));
    });
}
