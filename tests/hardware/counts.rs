//! What one connection may hold and have in flight, by counters. Ranks 0 and 3 share `node0`.

use std::collections::BTreeSet;
use std::time::Duration;

use rankwire::internals::parts::messages_copied;
use rankwire::{Buffer, Config, Reply, Worker};

use crate::common::suite::{SPARES, compute_until};
use crate::common::{Outcome, shell};
use crate::harness::Row;

pub const ON_FOUR_RANKS: &[Row] = &[
    ("a_neighbours_buffers", || run(a_neighbours_buffers_are_registered_once_for_each_discard)),
    ("small_accesses", || run(small_accesses_are_in_flight_together)),
    ("a_stalled_peer", || run(a_stalled_peer_leaves_send_buffers_to_another)),
    ("messages_are_copied", || run(messages_are_copied_while_a_thread_holds_all_spares)),
];
inventory::submit!(crate::harness::Declared(ON_FOUR_RANKS));

fn run(body: fn(&Worker) -> Outcome) -> Outcome {
    // With 7 retries, Soft-RoCE waits for a cut link however long that takes.
    Ok(rankwire::run(Config::new().queue_pairs(2).retries(7), body).map(drop)?)
}

/// Runs `f` while no packet reaches `node1`, so that no request to it completes.
fn with_node1_cut_off<R>(f: impl FnOnce() -> R) -> R {
    shell("/bin/ip link set port1 nomaster");
    let result = f();
    shell("/bin/ip link set port1 master switch");
    result
}

fn a_neighbours_buffers_are_registered_once_for_each_discard(w: &Worker) -> Outcome {
    // Returns the address of a buffer that went from rank 3 through this one to rank 1.
    let forward = |mark: u8| -> Outcome<usize> {
        let make = |w: &Worker, mark: u8| w.buffer_from(&[mark; 50_000]).unwrap();
        let buffer = w.call(3, make, mark).wait()?;
        let address = buffer.as_ptr().addr();
        let marks = |_: &Worker, bytes: Buffer<u8>| {
            BTreeSet::from_iter(bytes.chunk_by(u8::eq).map(|run| run[0]))
        };
        assert_eq!(w.call(1, marks, buffer).wait()?, BTreeSet::from([mark]));
        Ok(address)
    };
    if w.id() == 0 {
        let before = w.stats().registrations;
        let first = forward(1)?;
        (2..=20).try_for_each(|mark| forward(mark).map(drop))?;
        let steady = w.stats().registrations - before;

        // A buffer that does not fit makes rank 3 discard its chunk, and put a larger one there.
        w.call(3, |w, ()| drop(w.buffer_unfilled::<u8>(3 << 20).unwrap()), ()).wait()?;
        assert_eq!(forward(21)?, first);
        (22..=30).try_for_each(|mark| forward(mark).map(drop))?;
        let more = w.stats().registrations - before - steady;
        println!("20 forwarded buffers took {steady} registration, and 10 after a discard {more}");
        assert_eq!([steady, more], [1, 1]);
    }
    Ok(w.barrier()?)
}

fn small_accesses_are_in_flight_together(w: &Worker) -> Outcome {
    const ACCESSES: usize = 80;
    fn count_posted<R>(w: &Worker, start: impl Fn(usize) -> Reply<R>) -> (Vec<Reply<R>>, usize) {
        with_node1_cut_off(|| {
            let before = w.stats().work_requests;
            let replies = (0..ACCESSES).map(start).collect();
            (replies, (w.stats().work_requests - before) as usize)
        })
    }
    let exposed = w.expose(w.buffer::<usize>(ACCESSES)?)?;
    let region = w.all_gather(exposed.region())?[1];
    // The first access brings the lease.
    region.get(w, 0..1).wait()?;
    w.barrier()?;
    if w.id() == 0 {
        let (puts, for_puts) = count_posted(w, |nth| region.put(w, nth, &[nth + 1]));
        puts.into_iter().try_for_each(Reply::wait)?;
        let (gets, for_gets) = count_posted(w, |nth| region.get(w, nth..=nth));
        for (nth, get) in gets.into_iter().enumerate() {
            assert_eq!(*get.wait()?, [nth + 1]);
        }
        println!(
            "with no completion, {ACCESSES} puts posted {for_puts} requests, and as many gets {for_gets}"
        );
        // The puts share a few flushing reads.
        assert!((ACCESSES + 1..ACCESSES + 8).contains(&for_puts) && for_gets >= ACCESSES);
    }
    Ok(w.barrier()?)
}

fn a_stalled_peer_leaves_send_buffers_to_another(w: &Worker) -> Outcome {
    // Too large to go inline.
    let bytes = || vec![7u8; 1000];
    let borrowed = w.state(())?;
    w.barrier()?;
    if w.id() == 0 {
        let before = w.stats().messages_sent;
        let (held, answers) = with_node1_cut_off(|| {
            // The credit of two lanes, on two queue pairs, allows more than all the send buffers.
            for to in [1, w.service_of(1)].repeat(100) {
                // Outside a borrow, the send would wait for room on the lane.
                borrowed.with(w, |()| w.send(to, |_, _: Vec<u8>| (), bytes()));
                w.flush();
            }
            let call = || w.call(2, |_, _: Vec<u8>| (), bytes()).timeout(Duration::from_secs(30));
            (w.stats().messages_sent - before, (0..100).try_for_each(|_| call().wait()))
        });
        answers?;
        println!("a stalled peer held {held} of 128 send buffers");
        assert!((32..=64).contains(&held));
    }
    Ok(w.barrier()?)
}

fn messages_are_copied_while_a_thread_holds_all_spares(w: &Worker) -> Outcome {
    const CALLS: u64 = 120;
    let next = w.state([0; 4])?;
    w.barrier()?;
    if w.id() == 1 {
        assert_eq!(messages_copied(w), 0);
        // Outside a borrow, a send may run the first calls that it has caused, and free their buffers.
        let start = |id| next.send(w, id, |_, next, ()| next[1] = 1, ());
        next.with(w, |_| [0, 2, 3].map(start));
        w.flush();
        compute_until(|| messages_copied(w) >= 3 * CALLS - SPARES - 32);
    } else {
        w.wait_until(|| next.with(w, |next| next[1] == 1))?;
        for n in 0..CALLS {
            let in_order = |w: &Worker, next: &mut [u64; 4], n: u64| {
                assert_eq!(std::mem::replace(&mut next[w.caller()], n + 1), n);
            };
            next.send(w, 1, in_order, n);
            w.flush();
        }
    }
    let next = next.into_inner(w)?;
    if w.id() == 1 {
        println!("of {} messages to a busy worker, {} were copied", 3 * CALLS, messages_copied(w));
        assert_eq!(next, [CALLS, 0, CALLS, CALLS]);
    }
    Ok(())
}
