use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::relay::{Action, Relay};
use super::schedule::{Move, Schedule};

const SCHEDULES: [Schedule; 4] =
    [Schedule::Sequential, Schedule::Chain, Schedule::BinomialTree, Schedule::BinomialPipeline];

/// Returns all moves in step order, after checking that both ends of each know of it.
fn all_moves(schedule: Schedule, n: usize, k: usize) -> Vec<Move> {
    let seen_by = |end: fn(&Move) -> usize| {
        let of_member = |me| {
            let own: Vec<_> = schedule.moves(n, k, me).filter(|found| end(found) == me).collect();
            assert!(own.is_sorted_by(|a, b| a.step < b.step), "at most one in a step, in order");
            own
        };
        let mut all: Vec<_> = (0..n).flat_map(of_member).collect();
        all.sort_unstable();
        all
    };
    let moves = seen_by(|found| found.from);
    assert!(moves == seen_by(|found| found.to), "{schedule:?}, n = {n}, k = {k}");
    moves
}

#[test]
fn each_member_gets_each_block_once_in_the_promised_steps() {
    let small = (2..=64).flat_map(|n| (1..=20).map(move |k| (n, k)));
    let large = [100, 255, 256, 257, 513, 1000, 1023, 1024]
        .into_iter()
        .flat_map(|n| [1, 7, 33].map(|k| (n, k)));
    for (n, k) in small.chain(large) {
        let rounds = usize::next_power_of_two(n).ilog2() as usize;
        for (schedule, steps) in
            SCHEDULES.into_iter().zip([k * (n - 1), k + n - 2, k * rounds, k - 1 + rounds])
        {
            let moves = all_moves(schedule, n, k);
            let mut arrival = vec![None; n * k];
            for &Move { step, from, to, block } in &moves {
                assert!(
                    from == 0 || arrival[from * k + block].is_some_and(|then| then < step),
                    "sent before it was held"
                );
                assert!(
                    to != 0 && arrival[to * k + block].replace(step).is_none(),
                    "received twice"
                );
            }
            assert_eq!(
                (moves.len(), moves.last().unwrap().step + 1),
                ((n - 1) * k, steps),
                "{schedule:?}, n = {n}, k = {k}"
            );
        }
    }
}

#[test]
fn the_pipeline_matches_its_vectors() {
    let vectors = [
        (3, 2, "0>1:0 | 0>2:1 | 1>2:0 2>1:1"),
        (4, 3, "0>1:0 | 0>2:1 1>3:0 | 0>1:2 2>3:1 3>2:0 | 0>2:2 1>3:2 3>1:1"),
        (
            6,
            3,
            "0>1:0 | 0>2:1 1>3:0 | 0>4:2 2>3:1 3>5:0 | 0>5:2 4>3:2 3>1:1 1>4:0 5>2:0 | 1>4:1 4>1:2 2>5:1 5>2:2",
        ),
    ];
    for (n, k, vector) in vectors {
        let expected = vector.split('|').enumerate().flat_map(|(step, moves)| {
            moves.split_whitespace().map(move |text| (step, text.to_owned()))
        });
        let moves = all_moves(Schedule::BinomialPipeline, n, k).into_iter();
        let found =
            moves.map(|Move { step, from, to, block }| (step, format!("{from}>{to}:{block}")));
        assert_eq!(found.collect::<BTreeSet<_>>(), expected.collect());
    }
}

enum Event {
    Start,
    Ready(usize),
    Sent(usize),
    Received(usize, usize),
}

/// Runs the real state machines, and returns when the last one ended. As in the product, a block's
/// completion takes a round trip, and only then is its receiver told. A block has its sender's and
/// its receiver's link to itself for `block_time`.
fn simulate(schedule: Schedule, n: usize, k: usize, block_time: u64, latency: u64) -> u64 {
    let mut relays: Vec<_> = (0..n).map(|me| Relay::new(schedule, n, k, me)).collect();
    let (mut events, mut order) = (BTreeMap::new(), 0..);
    for me in 0..n {
        events.insert((if me == 0 { 0 } else { latency }, order.next()), (me, Event::Start));
    }
    let (mut started, mut out_free, mut in_free) = (vec![false; n], vec![0; n], vec![0; n]);
    let (mut received, mut ready, mut end) = (BTreeSet::new(), HashMap::new(), 0);
    while let Some(((now, _), (me, event))) = events.pop_first() {
        end = now;
        match event {
            Event::Start => started[me] = true,
            Event::Ready(from) => {
                *ready.entry((me, from)).or_insert(0) += 1;
                relays[me].handle_ready(from);
            }
            Event::Sent(to) => relays[me].handle_sent(to),
            Event::Received(from, block) => {
                assert!(received.insert((me, block)));
                relays[me].handle_received(from, block);
            }
        }
        while let Some(action) = started[me].then(|| relays[me].poll_action()).flatten() {
            let mut at =
                |time: u64, member, event| events.insert((time, order.next()), (member, event));
            match action {
                Action::Ready { to } => at(now + latency, to, Event::Ready(me)),
                Action::Send { to, block } => {
                    assert!(
                        me == 0 || received.contains(&(me, block)),
                        "a block was sent before it was held"
                    );
                    let ready_blocks: &mut usize = ready.entry((me, to)).or_default();
                    *ready_blocks = ready_blocks.checked_sub(1).expect("the receiver is ready");
                    let gone = now.max(out_free[me]).max(in_free[to]) + block_time;
                    (out_free[me], in_free[to]) = (gone, gone);
                    let completed = gone + 2 * latency;
                    at(completed, me, Event::Sent(to));
                    at(completed + latency, to, Event::Received(me, block))
                }
            };
        }
    }
    assert!(
        relays.iter_mut().all(|relay| relay.awaited().is_none()),
        "stuck: {schedule:?}, n = {n}, k = {k}"
    );
    assert_eq!(received.len(), (n - 1) * k);
    end
}

/// Simulates 256 MiB in the default blocks of 1 MiB, over links of 100 Gb/s and 2 µs. No real time
/// is involved.
#[test]
fn on_simulated_links_512_members_take_little_longer_than_two() {
    let nanoseconds = |n| simulate(Schedule::default(), n, 256, (8 << 20) / 100, 2000) as f64;
    let (one, many) = (nanoseconds(2), nanoseconds(512));
    println!(
        "simulated: {:.2} ms to one receiver, {:.2} ms to 511, ratio {:.3}",
        one / 1e6,
        many / 1e6,
        many / one
    );
    assert!(many <= 1.15 * one);
}
