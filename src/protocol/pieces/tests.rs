//! The schedules of all members together, run on words in place of bytes.

use std::collections::{BTreeMap, VecDeque};

use super::{Action, Flow, Piece, Schedule};
use crate::protocol::butterfly::{Butterfly, Stage};
use crate::protocol::hosts::Hosts;

const BYTES: usize = 8 << 20;

/// Hosts of three members in blocks, three hosts dealt round-robin, and hosts of growing sizes.
fn layouts(members: usize) -> [Hosts; 3] {
    let layouts: [fn(usize) -> usize; 3] = [|member| member / 3, |member| member % 3, usize::isqrt];
    layouts.map(|host| Hosts::new(&Vec::from_iter((0..members).map(host))))
}

/// The brackets in which the rounds of a small reduction combine the members.
fn butterfly_order(members: usize) -> String {
    let mut words = Vec::from_iter((0..members).map(|member| member.to_string()));
    let swaps = (0..members.ilog2()).map(|bit| Stage::Swap { bit });
    for stage in [Stage::Fold].into_iter().chain(swaps) {
        let after = |me: usize| {
            let mut steps = Butterfly::new(members, me).steps();
            match steps.find(|step| step.stage == stage && step.receives) {
                Some(step) => {
                    format!("({} {})", words[me.min(step.peer)], words[me.max(step.peer)])
                }
                None => words[me].clone(),
            }
        };
        words = (0..members).map(after).collect();
    }
    words.pop().unwrap()
}

/// The bytes that have gone from member to member.
type Traffic = BTreeMap<(usize, usize), usize>;

/// Runs the routes of one piece, and returns what each member then has. Each starts with its index.
fn run_piece(pieces: &[Piece], traffic: &mut Traffic) -> Vec<String> {
    let mut words = Vec::from_iter((0..pieces.len()).map(|member| member.to_string()));
    let mut routes = Vec::from_iter(pieces.iter().map(|piece| VecDeque::from(piece.route.clone())));
    let (mut in_flight, mut due) = (BTreeMap::new(), Vec::from_iter(0..pieces.len()));
    while let Some(me) = due.pop() {
        while let Some(&action) = routes[me].front() {
            let peer = action.peer();
            if action.is_outgoing() {
                let word = (action == Action::Send(peer)).then(|| words[me].clone());
                *traffic.entry((me, peer)).or_default() +=
                    word.as_ref().map_or(0, |_| pieces[me].bytes.len());
                let earlier = in_flight.insert((me, peer), word);
                assert!(earlier.is_none(), "the receiver could not tell two messages apart");
                due.push(peer);
            } else {
                match (action, in_flight.remove(&(peer, me))) {
                    (_, None) => break,
                    (Action::Receive(_), Some(Some(word))) => words[me] = word,
                    (Action::Combine(_), Some(Some(word))) if peer < me => {
                        words[me] = format!("({word} {})", words[me]);
                    }
                    (Action::Combine(_), Some(Some(word))) => {
                        words[me] = format!("({} {word})", words[me]);
                    }
                    (Action::AwaitAcknowledgement(_), Some(None)) => {}
                    wrong => panic!("{wrong:?}"),
                }
            }
            routes[me].pop_front();
        }
    }
    assert!(in_flight.is_empty() && routes.iter().all(VecDeque::is_empty), "{pieces:?}");
    words
}

/// Runs flows that all members have a part in, and checks what their targets get.
fn run(hosts: &Hosts, flows: &[Flow]) -> Traffic {
    let (members, mut traffic) = (hosts.ranks(), Traffic::new());
    let new_schedule = |me| Schedule::new(hosts, me, flows.iter().copied(), 8);
    let mut schedules = Vec::from_iter((0..members).map(new_schedule));
    let (combined, mut ends) = (butterfly_order(members), vec![0; flows.len()]);
    for first in 0..members {
        while let Some(started) = schedules[first].start_next() {
            let (flow, nth, bytes) = (started.flow, started.nth, started.bytes.clone());
            assert!(
                bytes.start == ends[flow] && !bytes.is_empty() && bytes.len().is_multiple_of(8)
            );
            ends[flow] = bytes.end;
            let mut started = Some(started);
            let pieces = Vec::from_iter(schedules.iter_mut().enumerate().map(|(me, schedule)| {
                let piece = started.take_if(|_| me == first);
                let piece = piece.or_else(|| schedule.start_on_arrival(flow, nth));
                let piece = piece.or_else(|| schedule.start_next()).unwrap();
                assert_eq!((piece.flow, piece.nth, &piece.bytes), (flow, nth, &bytes));
                piece
            }));
            let (Flow { source, target, .. }, words) =
                (flows[flow], run_piece(&pieces, &mut traffic));
            let expected = source.map_or(combined.clone(), |source| source.to_string());
            let targets = target.map_or(&words[..], |target| &words[target..=target]);
            assert!(
                targets.iter().all(|word| *word == expected),
                "{words:?} for {:?}",
                flows[flow]
            );
        }
    }
    assert!(flows.iter().map(|flow| flow.bytes).eq(ends));
    traffic
}

/// The most bytes that any member sends, and that any receives, as multiples of `BYTES`.
fn heaviest(traffic: &Traffic) -> [f64; 2] {
    [0, 1].map(|end| {
        let mut loads = BTreeMap::<_, usize>::new();
        traffic
            .iter()
            .for_each(|(&(from, to), bytes)| *loads.entry([from, to][end]).or_default() += bytes);
        *loads.values().max().unwrap() as f64 / BYTES as f64
    })
}

/// The bytes that enter each host.
fn entering(hosts: &Hosts, traffic: &Traffic) -> Vec<usize> {
    let mut bytes = vec![0; hosts.count()];
    for (&(from, to), len) in traffic {
        bytes[hosts.of_rank(to)] += len * usize::from(hosts.of_rank(from) != hosts.of_rank(to));
    }
    bytes
}

fn sizes() -> impl Iterator<Item = usize> {
    (2..=17).chain([60, 64])
}

#[test]
fn reductions_combine_in_the_butterflys_order_and_spread_their_load() {
    assert_eq!(butterfly_order(7), "(((0 1) (2 3)) ((4 5) 6))");
    for members in sizes() {
        let [hosts, ..] = &layouts(members);
        let reduction = |target, bytes| Flow { source: None, target, bytes };
        let all = heaviest(&run(hosts, &[reduction(None, BYTES)]));
        assert!(all.iter().all(|&load| load < 2.1), "all-reduce among {members}: {all:?}");
        for root in [0, 1, members - 1] {
            let [sent, received] = heaviest(&run(hosts, &[reduction(Some(root), BYTES)]));
            assert!(sent < 1.1 && received < 3.0, "reduce among {members}: {sent}, {received}");
        }
        let part = |member| reduction(Some(member), BYTES / members / 8 * 8);
        let parts = heaviest(&run(hosts, &Vec::from_iter((0..members).map(part))));
        assert!(parts.iter().all(|&load| load < 1.5), "reduce-scatter among {members}: {parts:?}");
        run(hosts, &Vec::from_iter((0..members).map(|to| reduction(Some(to), to % 3 * 50_000))));
    }
}

#[test]
fn an_all_reduce_enters_a_host_about_twice_if_the_hosts_are_subcubes() {
    let hosts = Hosts::new(&Vec::from_iter((0..64).map(|member| member / 16)));
    let traffic = run(&hosts, &[Flow { source: None, target: None, bytes: BYTES }]);
    // Three of four hosts send each piece up, and three get it back.
    assert_eq!(entering(&hosts, &traffic).iter().sum::<usize>(), 6 * BYTES);
    assert!(entering(&hosts, &traffic).iter().all(|&bytes| bytes < BYTES * 16 / 10));
}

#[test]
fn broadcasts_and_all_gathers_enter_each_host_once() {
    for (members, hosts) in
        sizes().flat_map(|members| layouts(members).map(|hosts| (members, hosts)))
    {
        let spread = |source, bytes| Flow { source: Some(source), target: None, bytes };
        let root = members * 2 / 3;
        let traffic = run(&hosts, &[spread(root, BYTES)]);
        let expected =
            (0..hosts.count()).map(|host| BYTES * usize::from(host != hosts.of_rank(root)));
        assert!(expected.eq(entering(&hosts, &traffic)));
        // A member that serves its host sends once to other hosts, and once inside its own.
        let [sent, received] = heaviest(&traffic);
        assert!(sent < 2.1 && received == 1.0, "broadcast among {members}: {sent}, {received}");

        let flows = Vec::from_iter((0..members).map(|source| spread(source, source % 4 * 24_000)));
        let from_outside = |host| {
            let outside = (0..members).filter(|&source| hosts.of_rank(source) != host);
            outside.map(|source| flows[source].bytes).sum::<usize>()
        };
        assert!((0..hosts.count()).map(from_outside).eq(entering(&hosts, &run(&hosts, &flows))));
    }
}

#[test]
fn a_direct_flow_and_its_checkpoints_match_at_both_ends() {
    let flow = Flow { source: Some(1), target: Some(0), bytes: BYTES };
    let traffic = run(&Hosts::new(&[0, 1]), &[flow]);
    assert_eq!(traffic, [((1, 0), BYTES), ((0, 1), 0)].into());
}

#[test]
fn an_item_larger_than_a_piece_is_not_cut() {
    let (hosts, item) = (Hosts::new(&[0, 1]), 100_000);
    let mut schedule =
        Schedule::new(&hosts, 0, [Flow { source: None, target: None, bytes: 3 * item }], item);
    let pieces = std::iter::from_fn(|| Some(schedule.start_next()?.bytes));
    assert!(pieces.eq([0..item, item..2 * item, 2 * item..3 * item]));
}
