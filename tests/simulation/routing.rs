//! Routed jobs under many schedules, mostly with the smallest buffers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use rankwire::testing::Simulation;
use rankwire::{Buffer, Config, ErrorKind, Exposed, Routing, State, View, Worker};

use crate::common::Outcome;
use crate::mix;

fn smallest() -> Config {
    Config::new().routing(Routing::All).lane_bytes(4096)
}

fn seed() -> u64 {
    Simulation::current_seed().expect("a body is in its simulation")
}

/// Lets a worker compute: time passes and others run, but it takes no part in anything.
struct Computer(Exposed<u8>);

impl Computer {
    fn new(w: &Worker) -> rankwire::Result<Self> {
        w.expose(w.buffer(1)?).map(Self)
    }

    fn compute_until(&self, mut done: impl FnMut() -> bool) {
        while !done() {
            self.0.read(0, &mut [0]).unwrap();
        }
    }
}

/// Sends numbered calls of every kind and size to random workers, and now and then computes.
fn numbered_calls(w: &Worker, calls: usize) -> Outcome {
    fn check(w: &Worker, next: &mut [u32], (from, number): (usize, u32), bytes: &[u8]) {
        assert_eq!((from, number), (w.caller(), next[from]), "a lane is out of order");
        assert!(bytes.iter().all(|&byte| byte == number as u8), "a call's bytes have changed");
        next[from] += 1;
    }

    let (next, mut sent) = (w.state(vec![0; w.size()])?, vec![0; w.size()]);
    let (mut random, all) = (Rng::with_seed(seed() << 16 | w.id() as u64).fork(), w.countdown());
    let (computer, is_slow) = (Computer::new(w)?, random.u8(..4) == 0);
    let mut to = 0;
    for _ in 0..calls {
        to = if random.u8(..4) == 0 { random.usize(..w.size()) } else { to };
        let head = (w.id(), sent[to]);
        let bytes = vec![sent[to] as u8; random.usize(..40_000) >> random.u32(..16)];
        match random.u8(..16) {
            0 => {
                let take = |w: &Worker, next: &mut Vec<u32>, bytes: Buffer<u8>| {
                    let number = next[w.caller()];
                    check(w, next, (w.caller(), number), &bytes);
                };
                next.send(w, to, take, w.buffer_from(&bytes)?);
            }
            1 => next.send(
                w,
                to,
                |w, next, (head, bytes)| check(w, next, head, bytes),
                View(head, &bytes[..]),
            ),
            2..5 => {
                let echo = |w: &Worker, next: &mut Vec<u32>, (head, bytes): (_, Vec<u8>)| {
                    check(w, next, head, &bytes);
                    bytes
                };
                all.add(next.call(w, to, echo, (head, bytes)));
            }
            // A borrow never waits, so its calls pile up.
            5 => {
                next.with(w, |_| next.send(w, to, |w, next, head| check(w, next, head, &[]), head))
            }
            _ => next.send(w, to, |w, next, head| check(w, next, head, &[]), head),
        }
        sent[to] += 1;
        let mut steps = 0..if is_slow && random.u8(..16) == 0 { random.u32(..300) } else { 0 };
        computer.compute_until(|| steps.next().is_none());
    }
    all.finished().wait()?;
    let received = next.into_inner(w)?;
    assert_eq!(received, w.all_to_all(sent)?);
    Ok(())
}

#[test]
fn lanes_keep_their_order_across_all_sizes_beside_slow_workers() {
    Simulation::new(4).workers(2).seeds(0..30).config(smallest()).run(|w| numbered_calls(w, 150));
}

/// A timed flush would hide a lost wake-up, and credit that waits for company.
#[test]
fn no_wait_depends_on_the_timed_flush() {
    let config = smallest().flush_interval(Duration::from_secs(3600));
    Simulation::new(4).workers(2).seeds(0..10).config(config).run(|w| numbered_calls(w, 150));
}

/// A host has several stripes, some of which span ranks.
#[test]
fn large_hosts_keep_that_order_too() {
    Simulation::new(8).workers(5).seeds(0..3).config(smallest()).run(|w| numbered_calls(w, 30));
}

#[test]
fn the_mix_of_all_operations_matches_its_model() {
    Simulation::new(4).workers(2).seeds(0..10).config(smallest()).run(|w| mix::body(w, seed()));
}

#[test]
fn a_cut_link_fails_the_job_and_names_the_peer() {
    let cluster = Simulation::new(4).hosts(2).workers(2).seeds(0..10).config(smallest());
    cluster.cut_link(0, 1, Duration::from_micros(200)).expect_error("the link is cut").run(|w| {
        loop {
            numbered_calls(w, 20)?;
        }
    });
}

type Flag = State<Arc<AtomicBool>>;

fn raise(w: &Worker, flag: Flag, rank: usize) {
    flag.send(w, w.service_of(rank), |_, flag, ()| flag.store(true, Relaxed), ());
}

/// All fill their lanes to the last worker, which computes until all have then called every other.
#[test]
fn a_held_target_bounds_its_senders_and_stops_no_other_call() {
    Simulation::new(4).workers(2).seeds(0..20).config(smallest()).run(|w| {
        let (held, computer) = (w.size() - 1, Computer::new(w)?);
        let (count, done) = (w.state(0)?, w.rank_state(|| AtomicUsize::new(0))?);
        let mut accepted = 0;
        if w.id() == held {
            let done = done.with(w, |done| done.clone());
            computer.compute_until(|| done.load(Relaxed) == held);
        } else {
            for _ in 0..10 {
                let calls = std::iter::repeat_with(|| {
                    count.try_send(w, held, |_, n, one: u64| *n += one, 1)
                });
                accepted += calls.take(5000).take_while(Result::is_ok).count() as u64;
                for to in 0..held {
                    assert_eq!(w.call(to, |w, ()| w.id(), ()).wait()?, to);
                }
            }
            assert!(accepted < 3000, "{accepted} calls of 8 bytes passed a lane of 4 KiB");
            done.send(
                w,
                w.service_of(w.ranks() - 1),
                |_, done, ()| _ = done.fetch_add(1, Relaxed),
                (),
            );
        }
        let (run, accepted) = (count.into_inner(w)?, w.all_reduce(accepted, |a, b| a + b)?);
        assert_eq!(run, if w.id() == held { accepted } else { 0 });
        Ok(())
    });
}

/// Rank 1 has the gateway to the last worker's host, and is stopped while worker 0 sends a burst there.
#[test]
fn a_burst_behind_a_late_gateway_stops_no_other_lane() {
    let cluster = Simulation::new(4).hosts(2).seeds(0..3).config(smallest());
    cluster.stop_rank(1, Duration::from_millis(20)..Duration::from_millis(60)).run(|w| {
        let (flag, computer) = (w.rank_state(AtomicBool::default)?, Computer::new(w)?);
        if w.id() == 0 {
            pass(w, Duration::from_millis(30));
            flag.with(w, |_| (0..150_000).for_each(|n| w.send(3, |_, _: u64| (), n)));
            pass(w, Duration::from_millis(100));
            raise(w, flag, 3);
        } else if w.id() == 3 {
            let own = flag.with(w, |flag| flag.clone());
            computer.compute_until(|| own.load(Relaxed));
        }
        Ok(())
    });
}

/// Runs calls for so long, by the simulation's clock.
fn pass(w: &Worker, time: Duration) {
    let never = w.countdown();
    let (keep, wait) = futures::channel::oneshot::channel::<()>();
    never.add(w.spawn(async |_| _ = wait.await));
    assert_eq!(never.finished().timeout(time).wait().unwrap_err().kind(), ErrorKind::Timeout);
    drop(keep);
}

/// Worker 0 fills its lane to each worker of the other host, while they compute, and then calls that
/// host's service thread.
#[test]
fn many_held_targets_leave_the_lanes_to_others_open() {
    Simulation::new(2).hosts(2).workers(12).seeds(0..2).config(smallest()).run(|w| {
        let (flag, computer) = (w.rank_state(AtomicBool::default)?, Computer::new(w)?);
        if w.id() == 0 {
            for to in w.workers()..w.size() {
                let accepted = (0..).take_while(|&n| w.try_send(to, |_, _: u64| (), n).is_ok());
                assert!(accepted.take(2000).count() < 2000, "the lane to {to} never filled");
            }
            w.call(w.service_of(1), |_, ()| (), ()).wait()?;
            raise(w, flag, 1);
        } else if w.rank() == 1 {
            let own = flag.with(w, |flag| flag.clone());
            computer.compute_until(|| own.load(Relaxed));
        }
        Ok(())
    });
}

/// Every worker computes, the gateways' too, so only the flusher and the router threads act.
#[test]
fn a_call_arrives_while_every_worker_computes() {
    Simulation::new(4).workers(2).seeds(0..20).config(Config::new().routing(Routing::All)).run(
        |w| {
            let (flag, computer) = (w.rank_state(AtomicBool::default)?, Computer::new(w)?);
            let own = flag.with(w, |flag| flag.clone());
            if w.index() == 0 {
                raise(w, flag, (w.rank() + 1 + seed() as usize % 3) % w.ranks());
            }
            computer.compute_until(|| own.load(Relaxed));
            Ok(())
        },
    );
}

#[test]
fn a_stall_report_says_where_routed_calls_wait() {
    let cluster =
        Simulation::new(2).hosts(2).config(smallest().stall_limit(Duration::from_millis(50)));
    let words = ["routed lanes: ", "worker 1 (rank 1) has 64 bytes of calls to read"];
    crate::failures::assert_fails(cluster, ErrorKind::Failed, &words, |w| {
        let computer = Computer::new(w)?;
        (0..3).filter(|_| w.id() == 0).for_each(|n| w.send(1, |_, _: u64| (), n));
        computer.compute_until(|| w.id() == 0);
        Ok(())
    });
}

/// One thread's flush has two calls for each host. Only what a host's threads have together fills a
/// message, whether they are one rank or many.
#[test]
fn the_workers_of_a_host_share_one_message_for_each_other_host() {
    const HOSTS: usize = 50;
    const WORKERS: usize = 12;
    for ranks in [1, 3, WORKERS] {
        let mut host = rankwire::internals::WideHost::new(HOSTS, ranks, WORKERS / ranks).unwrap();
        for from in 0..WORKERS {
            assert!((0..HOSTS * WORKERS).step_by(WORKERS / 2).all(|to| host.try_send(from, to)));
            host.flush_on_time(from);
            host.route(from + 1 == WORKERS);
        }
        let run: u64 = (0..WORKERS).map(|worker| host.poll(worker)).sum();
        assert_eq!((run as usize, host.messages as usize), (2 * HOSTS * WORKERS, HOSTS - 1));
    }
}
