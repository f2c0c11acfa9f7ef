//! Queue pairs that are made on first use, in a job of four ranks of one worker.
//!
//! No collective but a barrier joins rank 1 on `node1` with rank 2 on `node2`. So each case starts a
//! runtime, and makes the first contact between those two.

use std::mem::replace;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rankwire::testing::Job;
use rankwire::{CompletionQueues, Config, Connect, ErrorKind, Idle, Reply, Worker, mpi};

use crate::common::suite::compute_until;
use crate::common::{Outcome, assert_error, is_a_rank, shell};

/// The queue pairs of rank 1 or 2 that those collectives use.
const FOR_COLLECTIVES: usize = 2;

/// The reliable-connected queue pairs of rank 1 or 2, connected or not, as the kernel lists them.
fn queue_pairs(rank: usize) -> usize {
    let listed = Command::new("rdma").args(["resource", "show", "qp"]).output().unwrap().stdout;
    let device = format!("link rxe{rank}/");
    let is_counted = |line: &&str| line.contains(&device) && line.contains("type RC");
    String::from_utf8(listed).unwrap().lines().filter(is_counted).count()
}

/// The other of the ranks 1 and 2, on those two.
fn stranger(w: &Worker) -> Option<usize> {
    [None, Some(2), Some(1), None][w.rank()]
}

/// Makes the switch drop all packets between the ranks 1 and 2, or pass them again.
fn separate(is_on: bool) {
    let state = if is_on { "on" } else { "off" };
    shell(&format!(
        "for k in 1 2; do /bin/ip link set port$k type bridge_slave isolated {state}; done"
    ));
}

/// Runs `f` on rank 0 once all have come here. Unlike a barrier, it does not wait for calls.
fn meet(w: &Worker, f: impl FnOnce()) -> Outcome {
    w.all_reduce(0, |a, b| a + b)?;
    w.broadcast(0, (w.id() == 0).then(f))?;
    Ok(())
}

fn an_unused_pair_has_no_queue_pair_until_both_ends_begin_and_lose_requests(w: &Worker) -> Outcome {
    const CALLS: usize = 20;
    let (next, borrowed) = (w.state(0)?, w.state(())?);
    // The sleep is long enough for a check of the links.
    meet(w, || {
        separate(true);
        std::thread::sleep(Duration::from_secs(1));
    })?;
    if let Some(other) = stranger(w) {
        assert_eq!(queue_pairs(w.rank()), FOR_COLLECTIVES);
        let in_order = |_: &Worker, next: &mut usize, n: usize| assert_eq!(replace(next, n + 1), n);
        for n in 0..CALLS {
            // Outside a borrow, the send would wait for room on the lane.
            borrowed.with(w, |()| next.send(w, other, in_order, n));
            w.flush();
        }
        compute_until(|| queue_pairs(w.rank()) == FOR_COLLECTIVES + 1);
    }
    meet(w, || separate(false))?;
    assert_eq!(next.into_inner(w)?, stranger(w).map_or(0, |_| CALLS));
    assert!(stranger(w).is_none() || queue_pairs(w.rank()) == FOR_COLLECTIVES + 1);
    Ok(w.barrier()?)
}

/// Of three queue pairs, one takes the first access to the owner's service thread, and one brings the
/// lease. RDMA is the first use of the third.
fn an_access_is_the_first_contact_with_a_rank_that_computes_and_answers_are_lost(
    w: &Worker,
) -> Outcome {
    const WORDS: usize = 5000;
    // Relaxed: the flag guards nothing.
    static IS_READ: AtomicBool = AtomicBool::new(false);
    let exposed = w.expose(w.buffer::<usize>(WORDS)?)?;
    let region = w.all_gather(exposed.region())?[2];
    if w.id() == 1 {
        shell("tc qdisc add dev port1 root netem loss 100%");
        let get = region.get(w, 0..1);
        w.flush();
        // Rank 2 makes its queue pair when it has had a request.
        compute_until(|| queue_pairs(2) > FOR_COLLECTIVES);
        shell("tc qdisc del dev port1 root");
        assert_eq!(*get.wait()?, [0]);
        w.send(w.service_of(2), |_, ()| IS_READ.store(true, Ordering::Relaxed), ());
    } else if w.id() == 2 {
        compute_until(|| IS_READ.load(Ordering::Relaxed));
    }
    meet(w, || ())?;
    if w.id() == 1 {
        compute_until(|| queue_pairs(1) == FOR_COLLECTIVES + 2);
        // Until the lease has come, the service thread makes the copies.
        let mut last = 0;
        compute_until(|| {
            let puts = [1, 2, 3].map(|nth| region.put(w, 0, &[last + nth; WORDS]));
            puts.into_iter().try_for_each(Reply::wait).unwrap();
            last += 3;
            assert!(*region.get(w, 0..WORDS).wait().unwrap() == [last; WORDS]);
            queue_pairs(1) == FOR_COLLECTIVES + 3
        });
    }
    meet(w, || ())?;
    Ok(w.barrier()?)
}

/// The connection comes long after the flusher has last found anything to send.
fn a_first_call_leaves_while_both_ends_compute(w: &Worker) -> Outcome {
    // Relaxed: the flag guards nothing.
    static HAS_HEARD: AtomicBool = AtomicBool::new(false);
    fn hear(_: &Worker, (): ()) {
        HAS_HEARD.store(true, Ordering::Relaxed);
    }
    if w.id() == 1 {
        let answer = |w: &Worker, ()| (hear(w, ()), w.send(w.service_of(1), hear, ())).1;
        w.send(w.service_of(2), answer, ());
    }
    compute_until(|| stranger(w).is_none() || HAS_HEARD.load(Ordering::Relaxed));
    Ok(())
}

/// The ranks 0 and 3 hear of it from rank 1's watcher.
fn a_silent_peer_ends_the_job_with_the_cure(w: &Worker) -> Outcome {
    meet(w, || separate(true))?;
    let error = match w.id() {
        1 => w.call(2, |_, ()| (), ()).wait(),
        _ => w.wait_until(|| false),
    };
    let words =
        ["rank 1 on node1 cannot connect", "rank 2 on node2", "not answered", "RANKWIRE_DEVICE"];
    assert_error(error, ErrorKind::Transport, &words);
    println!("worker {} was told", w.id());
    loop {
        std::thread::park();
    }
}

/// Runs the job in a lab of three hosts, and leaves the ranks 1 and 2 joined again.
pub fn on_three_hosts() {
    let told = [0, 1, 3].map(|id| format!("worker {id} was told"));
    let job = told.iter().fold(Job::new(4).workers(1), |job, line| job.expect_output(line));
    job.time_limit(Duration::from_secs(200)).expect_failure().main(|| {
        let _mpi = mpi::initialize();
        // With 7 retries, Soft-RoCE waits for a cut link however long that takes.
        let config = || Config::new().connect(Connect::FirstUse).retries(7);
        let run = |config, case: fn(&Worker) -> Outcome| {
            let start = Instant::now();
            rankwire::run(config, case).map(|_| println!("passed in {:.1?}", start.elapsed()))
        };
        run(
            config().idle(Idle::Sleep(Duration::from_millis(5))).service_threads(2),
            an_unused_pair_has_no_queue_pair_until_both_ends_begin_and_lose_requests,
        )?;
        run(
            config().queue_pairs(3).completion_queues(CompletionQueues::PerQueuePair),
            an_access_is_the_first_contact_with_a_rank_that_computes_and_answers_are_lost,
        )?;
        run(
            config().flush_interval(Duration::from_micros(50)),
            a_first_call_leaves_while_both_ends_compute,
        )?;
        Ok(run(config().retries(2), a_silent_peer_ends_the_job_with_the_cure)?)
    });
    if !is_a_rank() {
        separate(false);
    }
}
