//! Calls around collectives: a newer one waits for its target to leave, and an older one never does.

use rankwire::{State, Targets, Team, View, Worker};

use crate::common::Outcome;
use crate::common::suite::{far, scaled};

crate::cases![
    a_call_sent_after_a_collective_does_not_run_inside_it,
    a_call_made_before_collectives_is_answered_after_them,
    large_broadcasts_finish_while_others_go_on_to_call,
];

type Collective = fn(&Worker, &Team) -> rankwire::Result<()>;

const COLLECTIVES: &[(&str, Collective)] = &[
    ("all_reduce", |w, _| w.all_reduce(1.0, |a, b| a + b).map(drop)),
    ("broadcast", |w, _| w.broadcast(0, Some(1)).map(drop)),
    ("gather", |w, _| w.gather(1, 1).map(drop)),
    ("scan", |w, _| w.scan(1, |a, b| a + b).map(drop)),
    ("all_to_all", |w, _| w.all_to_all(vec![1; w.size()]).map(drop)),
    ("all_to_all of nothing", |w, _| w.all_to_all(vec![(); w.size()]).map(drop)),
    ("a large gather", |w, _| {
        w.gather(1, vec![0u8; if w.id() == 2 { 32_000 } else { 0 }]).map(drop)
    }),
    ("state", |w, _| w.state(()).map(drop)),
    ("barrier", |w, _| w.barrier()),
    ("sync of a team of all", |w, all| all.sync(w)),
];

fn a_call_sent_after_a_collective_does_not_run_inside_it(w: &Worker) -> Outcome {
    /// The last round that the worker has left, and how many calls of later rounds have run.
    type Rounds = (usize, usize);
    fn arrive(_: &Worker, (left, early): &mut Rounds, round: usize) {
        *early += usize::from(round > *left);
    }
    fn forward(w: &Worker, (rounds, to, round): (State<Rounds>, usize, usize)) {
        rounds.send(w, to, arrive, round);
    }

    let (rounds, all) = (w.state((0, 0))?, w.split(0, w.size() - w.id())?);
    let (mut round, large) = (0, vec![0u8; 40_000]);
    for (name, collective) in COLLECTIVES {
        for nth in 0..scaled(100, 4) {
            collective(w, &all)?;
            round += 1;
            rounds.with(w, |(left, _)| *left = round);
            for to in 0..w.size() {
                match nth % 4 {
                    0 => rounds.send(w, to, arrive, round),
                    1 => w.send(w.service_of(w.rank()), forward, (rounds, to, round)),
                    2 => rounds.send_all(w, Targets::Workers, arrive, round),
                    _ => rounds.send(
                        w,
                        to,
                        |w, rounds, (round, _): (usize, &[u8])| arrive(w, rounds, round),
                        View(round, &large[..]),
                    ),
                }
            }
            w.flush();
        }
        w.barrier()?;
        assert_eq!(rounds.with(w, |(_, early)| *early), 0, "calls ran inside {name}");
    }
    Ok(())
}

fn a_call_made_before_collectives_is_answered_after_them(w: &Worker) -> Outcome {
    let ask_service =
        async |w: &Worker, n: usize| Ok(w.call(w.service_of(0), |_, n: usize| n, n).await?);
    // Counts around powers of two, at which a narrow epoch would take an old call for a new one.
    for count in [1, 2, 3, 4, 7, 8, scaled(255, 1), scaled(256, 1)] {
        let direct = w.call(far(w), |_, n: usize| n + 1, count);
        let nested = w.call_async(far(w), ask_service, count);
        let many = w.call_all(Targets::Workers, |w, ()| w.id(), ());
        for _ in 0..count {
            w.all_reduce((), |(), ()| ())?;
        }
        assert_eq!((direct.wait()?, nested.wait()?), (count + 1, count));
        assert!(many.wait()?.into_iter().eq(0..w.size()));
    }
    Ok(())
}

/// The first to leave goes on to a new epoch, while the others still relay pieces.
fn large_broadcasts_finish_while_others_go_on_to_call(w: &Worker) -> Outcome {
    for round in 0..scaled(60, 2) {
        let (root, value) = (round % w.size(), vec![round as u8; 300 << 10]);
        assert!(w.broadcast(root, (w.id() == root).then(|| value.clone()))? == value);
        (0..w.ranks()).for_each(|rank| w.send(w.service_of(rank), |_, ()| (), ()));
        w.flush();
    }
    Ok(())
}
