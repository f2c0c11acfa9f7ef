//! Models of the lock-free code. The product's own source files are built here on loom's
//! primitives, which try every interleaving and every stale read that the memory model allows.
#![allow(dead_code, unsafe_code)]

#[path = "../../src/transport/bell.rs"]
mod bell;
#[path = "../../src/sys/gate.rs"]
mod gate;
mod lanes;
#[path = "../../src/transport/shm/ring.rs"]
mod ring;
#[path = "../../src/transport/shm/shuttle.rs"]
mod shuttle;
mod sys;
#[path = "../../src/memory/turnstile.rs"]
mod turnstile;

use std::sync::Arc;
use std::time::Duration;

use bell::Bell;
use gate::News;
use loom::cell::UnsafeCell;
use loom::thread;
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
