//! Clients and `offload`, on the threads that a simulation has.

use std::thread;

use rankwire::testing::Simulation;
use rankwire::{Client, ErrorKind, Worker};

use crate::common::assert_error;

fn cluster() -> Simulation {
    Simulation::new(3).workers(2).seeds(0..15)
}

#[test]
fn a_barrier_covers_the_calls_of_clients_in_order() {
    cluster().run(|w| {
        let (id, next) = (w.id(), w.state(vec![0; w.size()])?);
        let take = |_: &Worker, next: &mut Vec<usize>, (id, nth, _): (usize, usize, Vec<u8>)| {
            assert_eq!(std::mem::replace(&mut next[id], nth + 1), nth);
        };
        // The first client is made while other workers are inside the barrier already.
        w.barrier()?;
        for round in 0..3 {
            if w.index() == 1 {
                let client = w.client()?;
                w.offload(|| {
                    let mut calls = (10 * round..10 * round + 10)
                        .flat_map(|nth| (0..6).map(move |to| (nth, to)));
                    calls.try_for_each(|(nth, to)| match (id, nth, vec![0; nth % 10 * 300]) {
                        call if nth == 13 => next.call_from(&client, to, take, call).wait(),
                        call => next.send_from(&client, to, take, call),
                    })
                })??;
            }
            w.barrier()?;
            assert_eq!(next.with(w, |next| next.clone()), [0, 10 * round + 10].repeat(3));
        }
        Ok(())
    });
}

#[test]
fn a_clients_call_never_runs_inside_the_collective_before_it() {
    cluster().run(|w| {
        let (client, left) = (w.client()?, w.state(0)?);
        for round in 1..=6 {
            w.all_reduce(1, |a, b| a + b)?;
            left.with(w, |left| *left = round);
            for to in 0..w.size() {
                left.send_from(&client, to, |_, left, round: u32| assert!(*left >= round), round)?;
            }
            client.flush()?;
        }
        Ok(())
    });
}

#[test]
fn the_end_of_a_body_waits_for_helpers_that_use_clients() {
    cluster().run(|w| {
        let client = w.client()?;
        let ask = |client: &Client, ()| {
            (0..6).map(|to| client.call(to, |w, ()| w.id(), ()).wait().ok()).sum()
        };
        let reply = w.rank_state(|| client)?.call_helper(w, (w.rank() + 1) % 3, ask, ());
        reply.then(|_, sum: rankwire::Result<Option<usize>>| assert_eq!(sum.unwrap(), Some(15)));
        Ok(())
    });
}

#[test]
fn a_thread_outside_the_simulation_is_refused() {
    Simulation::new(1).seeds(0..1).run(|w| {
        let client = w.client()?;
        let sent = thread::spawn(move || client.send(0, |_, ()| (), ())).join().unwrap();
        assert_error(sent, ErrorKind::Usage, &["Worker::offload"]);
        Ok(())
    });
}
