//! Calls through a `Client`, from plain threads. They run last, since a client changes every later barrier
//! of its job.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use rankwire::{Buffer, ErrorKind, Parcel, View, Worker};

use crate::common::suite::{compute_until, far, scaled};
use crate::common::{Outcome, assert_error};

crate::cases![
    calls_of_a_client_keep_their_order_in_every_size,
    large_replies_and_errors_reach_a_client,
    a_barrier_covers_earlier_calls_under_a_steady_stream,
];

fn calls_of_a_client_keep_their_order_in_every_size(w: &Worker) -> Outcome {
    let (client, id, count) = (w.client()?, w.id(), scaled(600, 40));
    // For each sender and each of its two threads, the number of its next call.
    let next = w.state(vec![[0; 2]; w.size()])?;
    let take = |w: &Worker, next: &mut Vec<[usize; 2]>, (head, bytes): ([usize; 3], &[u8])| {
        let [id, thread, nth] = head;
        assert_eq!(w.caller(), w.service_of(w.rank_of(id)));
        assert_eq!(next[id][thread], nth);
        assert!(bytes.len() == size(nth) && bytes.iter().all(|&byte| byte == nth as u8));
        next[id][thread] += 1;
    };
    fn size(nth: usize) -> usize {
        if nth % 37 == 36 { 70_000 } else { [0, 1, 50, 3000][nth % 4] }
    }
    let stream = |thread: usize| -> Outcome {
        for (nth, to) in (0..count).flat_map(|nth| (0..client.size()).map(move |to| (nth, to))) {
            let bytes = vec![nth as u8; size(nth)];
            let call = View([id, thread, nth], &bytes[..]);
            match nth % 10 {
                0 => next.call_from(&client, to, take, call).wait()?,
                1 => drop(next.call_from(&client, to, take, call)),
                _ => next.send_from(&client, to, take, call)?,
            }
        }
        Ok(())
    };
    w.offload(|| {
        thread::scope(|scope| {
            let other = scope.spawn(|| stream(1));
            stream(0).and(other.join().unwrap())
        })
    })??;
    assert_eq!(next.into_inner(w)?, vec![[count; 2]; w.size()]);
    Ok(())
}

fn large_replies_and_errors_reach_a_client(w: &Worker) -> Outcome {
    let (client, to, buffer) = (w.client()?, far(w), w.buffer_from(&[7u32; 50_000])?);
    let (gone, service) = (w.state(0u8)?, w.service_of(w.rank_of(to)));
    gone.into_inner(w)?;
    w.offload(|| -> Outcome {
        let label = |w: &Worker, buffer: Buffer<u32>| Parcel(w.id(), buffer);
        let Parcel(id, back) = client.call(to, label, buffer).wait()?;
        assert_eq!((id, &back[..]), (to, &[7; 50_000][..]));
        assert_eq!(client.call(service, |_, n: usize| vec![1u8; n], 200_000).wait()?, [1; 200_000]);
        let relay = async |w: &Worker, ()| Ok(w.call(w.caller(), |w, ()| w.rank(), ()).await?);
        assert_eq!(client.call_async(to, relay, ()).wait()?, client.rank());
        let failed = client.call_fallible(to, |_, ()| "x".parse::<u8>(), ()).wait();
        assert_error(failed, ErrorKind::Handler, &["invalid digit"]);
        assert_error(
            gone.call_from(&client, to, |_, _, ()| (), ()).wait(),
            ErrorKind::State,
            &["into_inner"],
        );
        Ok(gone.send_from(&client, to, |_, _, ()| (), ())?)
    })??;
    match w.barrier() {
        outcome if w.index() == 0 => {
            assert_error(outcome, ErrorKind::State, &["calls were dropped"])
        }
        outcome => outcome?,
    }
    Ok(())
}

fn a_barrier_covers_earlier_calls_under_a_steady_stream(w: &Worker) -> Outcome {
    let (client, to, received) = (w.client()?, far(w), w.state(0u64)?);
    let (sent, stop) = (AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                received
                    .send_from(&client, to, |_, count, _: [u64; 32]| *count += 1, [0; 32])
                    .unwrap();
                sent.fetch_add(1, Relaxed);
            }
        });
        compute_until(|| sent.load(Relaxed) > 0);
        let barriers = (0..scaled(10, 2)).try_for_each(|_| {
            let before = sent.load(Relaxed);
            w.barrier()?;
            let arrived = received.with(w, |count| *count);
            let expected = w.all_gather(before)?[to];
            (arrived >= expected)
                .then_some(())
                .ok_or(format!("{arrived} of {expected} have run").into())
        });
        stop.store(true, Relaxed);
        // The thread may be waiting for a lane, which this barrier clears.
        w.barrier()?;
        barriers as Outcome
    })?;
    assert_eq!(received.into_inner(w)?, w.all_gather(sent.into_inner())?[to]);
    Ok(())
}
