//! The runtime's protocols under many schedules. Each test has one cluster and one range of seeds, so
//! that a failing seed replays alone.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use rankwire::testing::Simulation;
use rankwire::{BoxError, Buffer, Config, ErrorKind, GroupConfig, Schedule, State, Transport};
use rankwire::{View, Worker};

use crate::mix;

type Outcome = Result<(), BoxError>;

fn seed() -> u64 {
    Simulation::current_seed().expect("a body is in its simulation")
}

/// Returns a generator that differs for each seed and worker.
fn own_random(w: &Worker) -> Rng {
    Rng::with_seed(seed() << 16 | w.id() as u64).fork()
}

/// How many barriers a worker has left.
struct Phase {
    this: State<Phase>,
    number: u32,
}

/// Runs one call of a tree of calls, some of which pass through a service thread.
fn branch(w: &Worker, phase: &mut Phase, (number, depth, key): (u32, u32, u64)) {
    assert_eq!(number, phase.number, "a call ran on the wrong side of a barrier");
    let mut random = Rng::with_seed(key);
    for _ in 0..random.u32(..3).min(depth * 2) {
        let (to, next) = (random.usize(..w.size()), (number, depth - 1, random.u64(..)));
        if random.u8(..8) > 0 {
            phase.this.send(w, to, branch, next);
            continue;
        }
        let relay = |w: &Worker, (this, to, next): (State<Phase>, usize, (u32, u32, u64))| {
            this.send(w, to, branch, next);
        };
        w.send(w.service_of(random.usize(..w.ranks())), relay, (phase.this, to, next));
    }
}

/// Phases with few calls, which fool a barrier most easily. Some have none, so that their barrier
/// relies on the wave before.
fn sparse_phases(w: &Worker, count: u32) -> Outcome {
    let (phase, mut random) = (w.state_cyclic(|this| Phase { this, number: 0 })?, own_random(w));
    for number in 0..count {
        if random.usize(..w.size()) < 2 {
            phase.send(w, random.usize(..w.size()), branch, (number, 4, random.u64(..)));
        }
        w.barrier()?;
        phase.with(w, |phase| phase.number += 1);
    }
    Ok(())
}

#[test]
fn barriers_are_never_early_and_never_stuck() {
    Simulation::new(3).seeds(0..40).run(|w| sparse_phases(w, 40));
}

#[test]
fn barriers_of_any_size() {
    for (ranks, workers) in (1..=9).map(|ranks| (ranks, 1)).chain([(1, 5), (11, 3), (10, 10)]) {
        Simulation::new(ranks).workers(workers).seeds(0..2).run(|w| sparse_phases(w, 4));
    }
}

#[test]
fn barriers_by_host_are_never_early_and_never_stuck() {
    Simulation::new(5).hosts(3).round_robin().seeds(0..10).run(|w| sparse_phases(w, 20));
}

/// Worker 1 receives a fold, so it begins the butterfly by waiting.
#[test]
fn a_barrier_by_host_meets_any_other_collective() {
    Simulation::new(3).hosts(2).seeds(0..10).run(|w| {
        for odd in (0..w.size()).chain(0..w.size()) {
            let result = if w.id() == odd { w.all_reduce((), |(), ()| ()) } else { w.barrier() };
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Mismatch);
            sparse_phases(w, 2)?;
        }
        Ok(())
    });
}

/// Sends numbered calls of all sizes to random workers, faster than the lanes carry them.
fn numbered_calls(w: &Worker) -> Outcome {
    fn check(w: &Worker, next: &mut [u32], number: u32, bytes: &[u8]) {
        assert_eq!(number, next[w.caller()], "the lane from worker {} is out of order", w.caller());
        assert!(bytes.iter().all(|&byte| byte == number as u8), "a call's bytes have changed");
        next[w.caller()] += 1;
    }

    let (next, mut sent) = (w.state(vec![0; w.size()])?, vec![0; w.size()]);
    let mut random = own_random(w);
    for _ in 0..100 {
        let to = random.usize(..w.size());
        let bytes = vec![sent[to] as u8; random.usize(..40_000) >> random.u32(..12)];
        if random.u8(..8) == 0 {
            let take = |w: &Worker, next: &mut Vec<u32>, bytes: Buffer<u8>| {
                let number = next[w.caller()];
                check(w, next, number, &bytes);
            };
            next.send(w, to, take, w.buffer_from(&bytes)?);
        } else {
            let take = |w: &Worker, next: &mut Vec<u32>, (number, bytes): (u32, &[u8])| {
                check(w, next, number, bytes);
            };
            // A borrow never waits, so its calls pile up behind a full lane.
            match random.bool() {
                true => next.with(w, |_| next.send(w, to, take, View(sent[to], &bytes[..]))),
                false => next.send(w, to, take, View(sent[to], &bytes[..])),
            }
        }
        sent[to] += 1;
    }
    let received = next.into_inner(w)?;
    assert_eq!(received, w.all_to_all(sent)?);
    Ok(())
}

#[test]
fn full_lanes_keep_their_order_and_get_their_credit_back() {
    let waits = AtomicU64::new(0);
    Simulation::new(3).workers(2).seeds(0..40).config(Config::new().lane_bytes(4096)).run(|w| {
        numbered_calls(w)?;
        waits.fetch_add(w.stats().lane_waits, Relaxed);
        Ok(())
    });
    assert!(waits.into_inner() > 0, "no lane was ever full, so credit was not tested");
}

/// Nothing else is under way that could wake a worker by chance.
#[test]
fn a_lone_call_always_wakes_its_target() {
    Simulation::new(2).workers(2).seeds(0..40).run(|w| {
        let mut random = own_random(w);
        for number in (0..50u32).filter(|_| w.id() == 0) {
            let to = random.usize(1..w.size() + w.ranks());
            assert_eq!(w.call(to, |_, number: u32| number + 1, number).wait()?, number + 1);
        }
        Ok(w.all_reduce((), |(), ()| ())?)
    });
}

/// The frames are small, so that taking one seldom makes room and wakes the sender by chance.
fn fill_a_lane_again_and_again(w: &Worker) -> Outcome {
    for _ in (0..40).filter(|_| w.id() == 0) {
        // The bound is for a target that keeps up.
        for _ in (0..200).take_while(|_| !w.has_backlog()) {
            w.send(1, |_, _: [u64; 16]| (), [0; 16]);
            w.flush();
        }
        w.catch_up()?;
    }
    Ok(w.all_reduce((), |(), ()| ())?)
}

#[test]
fn a_full_lane_always_wakes_its_sender() {
    let config = Config::new().lane_bytes(4096);
    Simulation::new(2).seeds(0..20).config(config).run(fill_a_lane_again_and_again);
}

/// The flusher tries a backlog again, which would hide a lost wake-up.
#[test]
fn room_wakes_a_sender_without_the_flusher() {
    let config = Config::new().lane_bytes(4096).flush_interval(Duration::from_secs(3600));
    Simulation::new(2).seeds(0..20).config(config).run(fill_a_lane_again_and_again);
}

#[test]
fn a_call_never_runs_inside_the_collective_before_it() {
    Simulation::new(3).workers(2).seeds(0..20).run(|w| {
        let (left, mut random) = (w.state(0u32)?, own_random(w));
        for number in 1..=10 {
            w.all_reduce((), |(), ()| ())?;
            left.with(w, |left| *left = number);
            let check = |_: &Worker, left: &mut u32, number: u32| {
                assert!(*left >= number, "a call ran inside the collective before it");
            };
            left.send(w, random.usize(..w.size()), check, number);
            w.flush();
        }
        Ok(())
    });
}

/// The replies pass their budget, so each worker pauses and throttles the others.
#[test]
fn workers_that_pause_each_other_go_on() {
    Simulation::new(3).seeds(0..10).config(Config::new().spill_limit(1 << 20)).run(|w| {
        let (next, mut random) = (w.state(vec![0u32; w.size()])?, own_random(w));
        let make = |w: &Worker, next: &mut Vec<u32>, number: u32| {
            assert_eq!(std::mem::replace(&mut next[w.caller()], number + 1), number);
            vec![number as u8; 40_000]
        };
        let to = random.usize(..w.size());
        // Each call has a frame of its own, so that some arrive on a paused lane.
        let call = |number| (next.call(w, to, make, number), w.flush()).0;
        let replies = Vec::from_iter((0..24).map(call));
        for (number, reply) in replies.into_iter().enumerate() {
            assert!(reply.wait()? == [number as u8; 40_000]);
        }
        Ok(())
    });
}

/// A stale key would fail the rank that used it.
#[test]
fn a_release_waits_for_rdma_under_way() {
    let by_rdma = AtomicU64::new(0);
    let config = Config::new().transport(Transport::Verbs);
    Simulation::new(3).hosts(3).seeds(0..30).config(config).run(|w| {
        let exposed = w.expose(w.buffer_from(&[0u64; 3])?)?;
        let region = w.broadcast(0, Some(exposed.region()).filter(|_| w.id() == 0))?;
        let mut last = 0;
        for number in (1..=20).filter(|_| w.id() > 0) {
            match region.put(w, w.id(), &[number]).wait() {
                Ok(()) => last = number,
                Err(error) if error.kind() == ErrorKind::Region => {}
                Err(error) => return Err(error.into()),
            }
            if number == 4 {
                w.all_reduce((), |(), ()| ())?;
            }
        }
        if w.id() == 0 {
            w.all_reduce((), |(), ()| ())?;
        }
        let contents = exposed.release(w).wait()?;
        let lasts = w.all_gather(last)?;
        assert!(w.id() > 0 || contents[..] == lasts, "a put that succeeded is not in the buffer");
        by_rdma.fetch_add(w.stats().bytes_by_rdma, Relaxed);
        Ok(())
    });
    assert!(by_rdma.into_inner() > 0, "no put used a lease");
}

#[test]
fn multicasts_finish_with_every_schedule() {
    use Schedule::{BinomialPipeline, BinomialTree, Chain, Sequential};
    Simulation::new(13).seeds(0..10).run(|w| {
        let mut common = Rng::with_seed(seed()).fork();
        for schedule in [Sequential, Chain, BinomialTree, BinomialPipeline] {
            let members = common.usize(1..=w.ranks());
            let message = Vec::from_iter(0..common.u32(..12 << 10));
            let config = GroupConfig::new(0..members).block_bytes(4096).schedule(schedule);
            let group = w.group::<u32>(config)?;
            match w.rank() {
                0 => drop(group.send(w, w.buffer_from(&message)?).wait()?),
                rank if rank < members => assert!(group.receive(w).wait()?[..] == message),
                _ => {}
            }
        }
        Ok(())
    });
}

#[test]
fn a_mix_of_all_operations_matches_its_model() {
    Simulation::new(3).workers(2).seeds(0..30).run(|w| mix::body(w, seed()));
}

#[test]
fn the_mix_on_five_ranks() {
    Simulation::new(5).seeds(1_000_000..1_000_015).run(|w| mix::body(w, seed()));
}
