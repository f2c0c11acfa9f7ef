//! Jobs that rayon and tokio drive, with exact counts.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rankwire::{Client, ClientReply, Config, ErrorKind, State, View, Worker};
use rayon::prelude::*;

use crate::common::suite::{compute_until, far};
use crate::common::{Outcome, assert_error, with_time_limit};

crate::cases![rayon_drives_a_job, tokio_drives_a_job, workers_in_offload_clear_full_lanes];

const CALLS: u64 = 20_000;

/// The count and the sum of the numbers that a worker has been sent.
type Totals = State<(u64, u64)>;

fn add(_: &Worker, (count, sum): &mut (u64, u64), number: u64) -> u64 {
    (*count, *sum) = (*count + 1, *sum + number);
    2 * number
}

/// Checks that every worker has sent each number below `CALLS` to its owner, once.
fn assert_exact(w: &Worker, totals: Totals) -> Outcome {
    let (own, size) = ((w.id() as u64..CALLS).step_by(w.size()), w.size() as u64);
    assert_eq!(totals.into_inner(w)?, (size * own.clone().count() as u64, size * own.sum::<u64>()));
    Ok(())
}

fn owner(client: &Client, number: u64) -> usize {
    number as usize % client.size()
}

fn rayon_drives_a_job(w: &Worker) -> Outcome {
    let (totals, client) = (w.state((0, 0))?, w.client()?);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build()?;
    let make_call = |number: u64| {
        let to = owner(&client, number);
        if number.is_multiple_of(101) {
            totals
                .call_from(&client, to, add, number)
                .wait()
                .map(|twice| assert_eq!(twice, 2 * number))
        } else {
            totals.send_from(
                &client,
                to,
                |w, totals, number: u64| _ = add(w, totals, number),
                number,
            )
        }
    };
    w.offload(|| pool.install(|| (0..CALLS).into_par_iter().try_for_each(make_call)))??;
    assert_exact(w, totals)
}

fn tokio_drives_a_job(w: &Worker) -> Outcome {
    const TASKS: u64 = 200;
    let (totals, client) = (w.state((0, 0))?, w.client()?);
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build()?;
    let task = |first: u64| {
        let client = client.clone();
        tokio.spawn(async move {
            let mut replies = Vec::new();
            for number in (first..CALLS).step_by(TASKS as usize) {
                client.ready(owner(&client, number)).await?;
                replies
                    .push((number, totals.call_from(&client, owner(&client, number), add, number)));
                for (number, reply) in replies.drain(..replies.len() / 10 * 10).collect::<Vec<_>>()
                {
                    assert_eq!(reply.await?, 2 * number);
                }
            }
            Ok::<_, rankwire::Error>(replies.len())
        })
    };
    let tasks = futures::future::try_join_all((0..TASKS).map(task));
    // A worker can wait for tokio in either way.
    let ended = if w.id() == 0 { w.block_on(tasks)? } else { w.offload(|| tokio.block_on(tasks))? };
    for left in ended? {
        assert_eq!(left?, 0);
    }
    assert_exact(w, totals)
}

/// Sends 16 MiB, which no lane holds, from a pool of rayon's.
fn flood(
    client: &Client,
    to: usize,
    received: State<usize>,
    sent: &AtomicUsize,
) -> rankwire::Result<()> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let send = |_| {
        let count =
            |_: &Worker, received: &mut usize, ((), bytes): ((), &[u8])| *received += bytes.len();
        received.send_from(client, to, count, View((), &[0; 4096][..]))?;
        sent.fetch_add(4096, Relaxed);
        Ok(())
    };
    pool.install(|| (0..4096).into_par_iter().try_for_each(send))
}

fn workers_in_offload_clear_full_lanes(w: &Worker) -> Outcome {
    let (received, client, to) = (w.state(0)?, w.client()?, far(w));
    w.offload(|| flood(&client, to, received, &AtomicUsize::new(0)))??;
    assert_eq!(received.into_inner(w)?, 16 << 20);
    Ok(())
}

#[test]
fn without_offload_full_lanes_stall_the_job_and_the_report_says_so() {
    with_time_limit(|| {
        let sent = AtomicUsize::new(0);
        let config = Config::new().standalone().workers(2).stall_limit(Duration::from_millis(800));
        let outcome = rankwire::run(config, |w| {
            let (received, client) = (w.state(0)?, w.client()?);
            Ok(flood(&client, far(w), received, &sent)?)
        });
        let words =
            ["stalled", "a client of rank 0", "waiting for room on the lane to worker", "own code"];
        assert_error(outcome, ErrorKind::Failed, &words);
        assert!(
            (1..1 << 20).contains(&sent.into_inner()),
            "the lanes did not hold the senders back"
        );
        Ok(())
    });
}

#[test]
fn ready_waits_for_room_without_blocking() {
    with_time_limit(|| {
        rankwire::run(Config::new().standalone(), |w| {
            let (client, received) = (w.client()?, w.state(0)?);
            let is_ready = || futures::FutureExt::now_or_never(client.ready(0)).is_some();
            // This worker runs no calls while it joins the thread.
            let fill = || {
                let send = |_| {
                    received.send_from(&client, 0, |_, n, _: [u64; 32]| *n += 1, [0; 32]).unwrap()
                };
                (0..1 << 20).take_while(|_| is_ready()).map(send).count()
            };
            let sent = std::thread::scope(|scope| scope.spawn(fill).join().unwrap());
            assert!((100..2000).contains(&sent), "{sent}");
            w.block_on(client.ready(0))??;
            assert_eq!(received.into_inner(w)?, sent);
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_long_offload_is_no_stall_and_keeps_its_thread() {
    with_time_limit(|| {
        rankwire::run(Config::new().standalone().stall_limit(Duration::from_millis(200)), |w| {
            let (start, id) = (std::time::Instant::now(), || std::thread::current().id());
            let first = w.offload(id)?;
            w.offload(|| compute_until(|| start.elapsed() > Duration::from_millis(700)))?;
            let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                w.offload(|| panic!("no"))
            }));
            assert_eq!(panicked.map(drop).unwrap_err().downcast_ref(), Some(&"no"));
            assert!(first == w.offload(id)? && first != id());
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn clients_and_their_replies_can_go_to_any_thread() {
    fn is_shared<T: Send + Sync + Clone + 'static>() {}
    fn is_a_send_future<T: Future + Send + Unpin + 'static>() {}
    is_shared::<Client>();
    is_a_send_future::<ClientReply<String>>();
}
