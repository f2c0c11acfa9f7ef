//! Clients beside barriers, the ends of bodies, and the end of the job.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rankwire::{Client, Config, ErrorKind, Runtime, State, Worker};

use crate::common::suite::far;
use crate::common::{Outcome, assert_error, with_time_limit};

crate::cases![
    a_barrier_covers_calls_made_before_the_ranks_last_worker_entered,
    clients_go_on_while_their_workers_wait_for_others,
    a_barrier_can_wait_for_a_helper_that_uses_a_client,
    a_barrier_can_wait_for_a_task_that_uses_a_client,
    overlapping_async_calls_do_not_hold_a_barrier,
    a_call_after_a_collective_does_not_run_inside_it,
];

fn a_barrier_covers_calls_made_before_the_ranks_last_worker_entered(w: &Worker) -> Outcome {
    let (client, count, is_last) = (w.client()?, w.state(0)?, w.index() == w.workers() - 1);
    for round in 1..=5 {
        w.barrier()?;
        if is_last {
            thread::sleep(Duration::from_millis(5));
            let slow = |_: &Worker, count: &mut usize, ()| {
                thread::sleep(Duration::from_millis(2));
                *count += 1;
            };
            w.offload(|| count.send_from(&client, 0, slow, ()))??;
        }
        w.barrier()?;
        assert_eq!(count.with(w, |count| *count), if w.id() == 0 { round * w.ranks() } else { 0 });
    }
    Ok(())
}

fn clients_go_on_while_their_workers_wait_for_others(w: &Worker) -> Outcome {
    let (client, count, last) = (w.client()?, w.state(0)?, w.size() - 1);
    let is_first = w.id() == 0;
    let thread = thread::spawn(move || {
        thread::sleep(Duration::from_millis(20));
        let call = |_| count.call_from(&client, last, |_, count, ()| *count += 1, ()).wait();
        (0..if is_first { 100 } else { 0 }).try_for_each(call)
    });
    w.wait_until(|| w.id() != last || count.with(w, |count| *count == 100))?;
    w.barrier()?;
    Ok(thread.join().unwrap()?)
}

fn a_barrier_can_wait_for_a_helper_that_uses_a_client(w: &Worker) -> Outcome {
    let client = w.client()?;
    let clients = w.rank_state(|| client)?;
    let ask = |client: &Client, to: usize| {
        thread::sleep(Duration::from_millis(15));
        (0..5).map(|_| client.call(to, |w, ()| w.id(), ()).wait().unwrap()).sum::<usize>()
    };
    let reply = clients.call_helper(w, w.rank(), ask, far(w));
    w.barrier()?;
    assert_eq!(reply.wait()?, 5 * far(w));
    Ok(())
}

async fn nap(w: &Worker, milliseconds: u64) -> Outcome {
    Ok(w.call_helper(
        w.rank(),
        |time: u64| thread::sleep(Duration::from_millis(time)),
        milliseconds,
    )
    .await?)
}

fn a_barrier_can_wait_for_a_task_that_uses_a_client(w: &Worker) -> Outcome {
    let client = w.client()?;
    let clients = w.rank_state(|| client)?;
    // The task on the worker begins after the first wave, which closes the gate.
    let later = async |w: &Worker, (to, clients): (usize, State<Arc<Client>>)| {
        nap(w, 3).await?;
        let on_worker = async |w: &Worker, clients: State<Arc<Client>>| {
            let ask = |client: &Client, ()| client.call(0, |_, ()| 7, ()).wait().unwrap();
            Ok(clients.call_helper(w, w.rank(), ask, ()).await?)
        };
        Ok(w.call_async(to, on_worker, clients).await?)
    };
    let reply = w.call_async(w.service_of(w.rank()), later, (far(w), clients));
    w.barrier()?;
    assert_eq!(reply.wait()?, 7);
    Ok(())
}

fn overlapping_async_calls_do_not_hold_a_barrier(w: &Worker) -> Outcome {
    let (client, to, stop) = (w.client()?, far(w), Arc::new(AtomicBool::new(false)));
    let (stopped, call) = (stop.clone(), move |time| client.call_async(to, nap, time));
    let mut window = VecDeque::from([20, 40, 60].map(&call));
    let stream = thread::spawn(move || {
        while let Some(oldest) = window.pop_front() {
            oldest.wait().unwrap();
            window.extend((!stopped.load(Relaxed)).then(|| call(60)));
        }
    });
    // From here on, the worker always has a suspended handler.
    let start = Instant::now();
    w.wait_until(|| start.elapsed() > Duration::from_millis(50))?;
    w.barrier()?;
    stop.store(true, Relaxed);
    w.offload(|| stream.join().unwrap())?;
    Ok(())
}

fn a_call_after_a_collective_does_not_run_inside_it(w: &Worker) -> Outcome {
    let (client, left, size) = (w.client()?, w.state(0)?, w.size());
    for round in 1..=100 {
        w.all_reduce(1, |a, b| a + b)?;
        left.with(w, |left| *left = round);
        for to in 0..size {
            left.send_from(&client, to, |_, left, round: u32| assert!(*left >= round), round)?;
        }
        client.flush()?;
    }
    Ok(())
}

#[test]
fn a_stream_of_async_calls_outlasts_runs_and_then_gets_an_error() {
    static RUN: AtomicU64 = AtomicU64::new(0);
    with_time_limit(|| {
        let mut runtime = Runtime::init(Config::new().standalone().workers(2))?;
        let client = runtime.run(|w| Ok(w.client()?))?.remove(0);
        let own = client.clone();
        let stream = thread::spawn(move || {
            // A handler that was suspended when a body ended would be lost with its reply.
            let relay =
                async |w: &Worker, ()| Ok(w.call(0, |_, ()| RUN.fetch_add(1, Relaxed), ()).await?);
            let mut answered = 0;
            loop {
                for reply in [(); 8].map(|()| own.call_async(1, relay, ())) {
                    match reply.wait() {
                        Ok(_) => answered += 1,
                        Err(error) => return (answered, error),
                    }
                }
            }
        });
        let mut runs = 0;
        while runs < 300 || RUN.load(Relaxed) < 3000 {
            runs += runtime.run(|_| Ok(()))?.len() / 2;
        }
        runtime.finish()?;
        let (answered, error) = stream.join().unwrap();
        assert_eq!((answered, error.kind()), (RUN.load(Relaxed), ErrorKind::Closed));
        assert_error(client.send(0, |_, ()| (), ()), ErrorKind::Closed, &["has ended"]);
        assert_error(
            futures::executor::block_on(client.ready(0)),
            ErrorKind::Closed,
            &["has ended"],
        );
        Ok(())
    });
}

#[test]
fn a_reply_can_be_taken_after_its_job() {
    with_time_limit(|| {
        let replies =
            rankwire::run(Config::new().standalone(), |w| Ok(w.client()?.call(0, |_, ()| 7, ())))?;
        assert_eq!(replies.into_iter().next().unwrap().wait()?, 7);
        Ok(())
    });
}

#[test]
fn a_failed_job_wakes_its_clients_with_the_cause() {
    with_time_limit(|| {
        let waiter = Arc::new(Mutex::new(None));
        let outcome = rankwire::run(Config::new().standalone(), |w| -> Outcome {
            let reply = w.client()?.call(0, |_, ()| (), ());
            *waiter.lock().unwrap() = Some(thread::spawn(|| reply.wait()));
            thread::sleep(Duration::from_millis(20));
            Err("no input".into())
        });
        assert_error(outcome, ErrorKind::Failed, &["no input"]);
        let waited = waiter.lock().unwrap().take().unwrap().join().unwrap();
        assert_error(waited, ErrorKind::Failed, &["no input"]);
        Ok(())
    });
}
