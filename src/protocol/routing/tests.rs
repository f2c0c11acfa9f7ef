//! Seeded tests of the routes, the sorter and the credit scheme.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use fastrand::Rng;

use super::batch::{self, Tag};
use super::bundle::{Cursor, Item};
use super::credit::{HopCredit, Outlet, TargetCredit};
use super::limits::Limits;
use super::record::{self, Header, Kind, Record};
use super::sorter::{Sort, Sorter};
use super::topology::{Place, Topology};
use crate::config::Routing;
use crate::protocol::frame::{self, StateKey};
use crate::protocol::hosts::Hosts;
use crate::protocol::packet::Flags;
use crate::protocol::shape::Shape;

/// A job whose ranks are dealt to its hosts in turn.
fn job(hosts: usize, ranks: usize, workers: usize, routing: Routing) -> Option<Topology> {
    let hosts = Hosts::new(&Vec::from_iter((0..ranks).map(|rank| rank % hosts)));
    Topology::new(Shape { ranks, workers }, &Arc::new(hosts), routing)
}

#[test]
fn wide_jobs_are_routed_and_small_ones_are_not() {
    for (hosts, ranks, workers) in [(4, 4, 16), (4, 32, 1), (1, 1, 500), (2000, 2000, 1)] {
        assert!(job(hosts, ranks, workers, Routing::Auto).is_some(), "{hosts} {ranks} {workers}");
        assert!(job(hosts, ranks, workers, Routing::Off).is_none());
    }
    for (hosts, ranks, workers) in [(1, 2, 64), (2, 2, 16), (4, 4, 4), (64, 64, 1)] {
        assert!(job(hosts, ranks, workers, Routing::Auto).is_none(), "{hosts} {ranks} {workers}");
        assert_eq!(job(hosts, ranks, workers, Routing::On).is_some(), hosts > 1);
    }
}

#[test]
fn every_thread_has_one_place_and_one_stripe() {
    for (hosts, ranks, workers) in [(1, 1, 1), (3, 7, 5), (2, 3, 300), (40, 2400, 1), (1, 500, 1)] {
        let job = job(hosts, ranks, workers, Routing::All).unwrap();
        for (id, &place) in job.places.iter().enumerate() {
            assert_eq!(job.id(place), id);
            let number = job.stripe_of(place);
            let stripe = &job.stripes()[number as usize];
            assert!(stripe.host == place.host && stripe.slots.contains(&place.slot));
            assert!(stripe.slots.len() <= 256 && job.stripes_of(place.host).contains(&number));
        }
    }
}

#[test]
fn the_ranks_of_a_host_share_its_hops_and_two_hosts_need_one_connection() {
    let job = job(120, 120 * 60, 1, Routing::Auto).unwrap();
    let mut hops = [0; 60];
    for to in 0..120 {
        hops[job.gateway(7, to)] += 1;
        let back = job.hosts.ranks_of(to.into())[job.gateway(to.into(), 7)];
        assert_eq!(job.receiver(7, to), back as usize);
    }
    assert_eq!(hops, [2; 60]);
}

/// A call's key and bytes, or a packet's flags and bytes.
type Sent = (Result<u64, u8>, Vec<u8>);

/// Each call of a run has the length that the run's handler says, so that a reader can split them.
#[test]
fn sorting_keeps_every_lane_whole_and_in_order() {
    let mut sorter = Sorter::default();
    for seed in 0..200 {
        let (mut random, mut records, mut record) = (Rng::with_seed(seed), Vec::new(), Vec::new());
        let (slots, mut sent) = (random.u16(1..20), BTreeMap::<_, VecDeque<Sent>>::new());
        for _ in 0..random.usize(..30) {
            let sender = random.u8(..3);
            let bytes = |random: &mut Rng, len| Vec::from_iter((0..len).map(|_| random.u8(..)));
            let mut header = Header::new(Kind::BATCH, 0, Place { host: 0, slot: 5 }, 0);
            header.slot += u16::from(sender);
            record::open(&mut record);
            if random.u8(..4) == 0 {
                let (slot, flags, len) = (random.u16(..slots), random.u8(..), random.usize(..977));
                let bytes = bytes(&mut random, len);
                batch::write_packet(&mut record, slot, Flags(flags), &bytes);
                sent.entry((sender, slot)).or_default().push_back((Err(flags), bytes));
                (header.kind, header.amount) = (Kind::PACKET, random.u32(..2));
            } else {
                let (mut tags, mut frame) = (Vec::new(), Vec::new());
                for _ in 0..random.usize(..4) {
                    let len = [0, 3, 4, 8, 16, 200][random.usize(..6)];
                    let count = random.usize(..5000 / (len + 8)) as u32;
                    let start = frame::open_run(&mut frame, len, StateKey::NONE);
                    for _ in 0..count {
                        let (slot, call) = (random.u16(..slots), bytes(&mut random, len));
                        tags.push(Tag { slot, start: frame.len() as u16 });
                        frame.extend(&call);
                        let key = frame::key(len, StateKey::NONE);
                        sent.entry((sender, slot)).or_default().push_back((Ok(key), call));
                    }
                    frame::close_run(&mut frame, start, count);
                }
                batch::write_batch(&mut record, &tags, &frame);
            }
            records.extend(record::close(&mut record, header).bytes);
        }

        let header = Header::new(Kind::BUNDLE, 0, Place::default(), 0);
        let sort = Sort { header, first_sender: 5, slots: slots.into(), max_bytes: 1024 };
        sorter.sort(&sort, &records, &mut |bundle| {
            assert!(bundle.bytes.len() <= 1024.min(bundle.header.amount as usize));
            let (body, mut cursor) = (bundle.body(), Cursor::default());
            while let Some((sender, item)) = cursor.next(body) {
                let lane = sent.get_mut(&(sender, bundle.header.slot)).unwrap();
                match item {
                    Item::Packet { flags, bytes } => {
                        assert!(bytes.as_ptr().addr().is_multiple_of(8));
                        assert_eq!(lane.pop_front(), Some((Err(flags.0), bytes.to_vec())));
                    }
                    Item::Calls { key, count, calls } => {
                        let (keys, bytes): (Vec<_>, Vec<_>) =
                            lane.drain(..usize::from(count)).unzip();
                        assert!(
                            keys.iter().all(|each| *each == Ok(key)) && bytes.concat() == calls
                        );
                    }
                }
            }
            assert!(cursor.is_at_end(body));
        });
        assert!(sent.values().all(VecDeque::is_empty), "seed {seed}");
    }
}

#[test]
fn calls_whose_lengths_only_average_a_word_are_cut_where_they_end() {
    let (mut frame, mut record, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
    let start = frame::open_run(&mut frame, 0, StateKey::NONE);
    frame.extend([0; 24]);
    frame::close_run(&mut frame, start, 3);
    let tags = [(0, 0), (1, 8), (2, 11)].map(|(slot, at)| Tag { slot, start: start as u16 + at });
    record::open(&mut record);
    batch::write_batch(&mut record, &tags, &frame);
    let header = Header::new(Kind::BATCH, 0, Place::default(), 0);
    let sort = Sort { header, first_sender: 0, slots: 3, max_bytes: 1024 };
    Sorter::default().sort(&sort, record::close(&mut record, header).bytes, &mut |bundle| {
        if let Some((_, Item::Calls { calls, .. })) = Cursor::default().next(bundle.body()) {
            lengths.push(calls.len());
        }
    });
    assert_eq!(lengths, [8, 3, 13]);
}

/// One stripe's side of a simulated hop.
#[derive(Default)]
struct Wire {
    /// What is on its way to the targets, and back.
    out: VecDeque<Header>,
    back: VecDeque<Header>,
    parked: usize,
    refused: BTreeSet<u16>,
}

impl Outlet for Wire {
    fn send(&mut self, record: Record<'_>) {
        self.out.push_back(record.header);
    }

    fn note_parked(&mut self, bundle: Record<'_>, is_parked: bool) {
        let cost = bundle.header.amount as usize;
        self.parked = if is_parked { self.parked + cost } else { self.parked - cost };
    }

    fn is_crowded(&self) -> bool {
        self.parked > 100_000
    }

    fn set_refused(&mut self, _: u32, target: Place, is_refused: bool) {
        assert_eq!(self.refused.remove(&target.slot), !is_refused);
        self.refused.extend(is_refused.then_some(target.slot));
    }
}

/// Many stripes flood three targets, in any order of events. Target 0 reads nothing until the others
/// have run everything. A bundle's epoch is its number on its channel.
#[test]
fn a_held_target_stops_no_other_and_bounds_what_waits_for_it() {
    const TARGETS: usize = 3;
    const BUNDLES: u64 = 60;
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let (stripes, lane) = (random.usize(1..12), [Some(4096), None][random.usize(..2)]);
        let limits = Limits::new(lane, [stripes, 5000][random.usize(..2)], 32 << 10);
        let max_cost = limits.message + limits.weight(usize::MAX);
        let new_hop = |_| (HopCredit::new(limits, TARGETS), Wire::default(), [0; TARGETS]);
        let mut hops = Vec::from_iter((0..stripes).map(new_hop));
        let new_target =
            |_| (TargetCredit::new(limits, stripes), VecDeque::new(), vec![0; stripes]);
        let mut targets = Vec::from_iter((0..TARGETS).map(new_target));
        let (mut is_held, mut steps) = (true, 0);
        while is_held || targets[0].2 != vec![BUNDLES; stripes] {
            steps += 1;
            assert!(steps < 1_000_000, "seed {seed} is stuck");
            let (stripe, slot) = (random.usize(..stripes), random.usize(..TARGETS));
            let (credit, wire, sent) = &mut hops[stripe];
            match random.u8(..4) {
                0 if sent[slot] < BUNDLES && !wire.refused.contains(&(slot as u16)) => {
                    let cost = [32, 900, max_cost][random.usize(..3)];
                    let target = Place { host: 0, slot: slot as u16 };
                    let header = Header::new(Kind::BUNDLE, stripe as u32, target, cost);
                    let header = Header { epoch: sent[slot], ..header };
                    credit.offer(Record { header, bytes: header.bytes() }, wire);
                    sent[slot] += 1;
                    assert!(wire.parked <= TARGETS * (limits.refusal() + max_cost));
                }
                1 if let Some(header) = wire.out.pop_front() => {
                    let queue = &mut targets[usize::from(header.slot)].1;
                    queue.push_back(header);
                    let size = |header: &Header| match header.kind {
                        Kind::BUNDLE => header.amount as usize,
                        _ => Header::BYTES,
                    };
                    assert!(queue.iter().map(size).sum::<usize>() <= limits.queue(stripes));
                }
                2 if let Some(header) = wire.back.pop_front() => _ = credit.add(header, wire),
                3 if slot > 0 || !is_held => {
                    let (credit, queue, ran) = &mut targets[slot];
                    let Some(header) = queue.pop_front() else { continue };
                    if header.kind == Kind::BUNDLE {
                        assert_eq!(header.epoch, ran[header.stripe as usize]);
                        ran[header.stripe as usize] += 1;
                    }
                    credit
                        .consume(header, |back| hops[back.stripe as usize].1.back.push_back(back));
                    is_held &= targets[1..].iter().any(|(.., ran)| *ran != vec![BUNDLES; stripes]);
                }
                _ => {}
            }
        }
        assert!(hops.iter().all(|(_, wire, _)| wire.parked == 0 && wire.refused.is_empty()));
        assert!(targets.iter().all(|(credit, ..)| credit.granted() == 0), "seed {seed}");
    }
}
