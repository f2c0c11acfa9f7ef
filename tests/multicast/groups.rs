//! The cases. Only each rank's first worker uses a group, unless a case says otherwise.

use std::sync::atomic::{AtomicBool, Ordering};

use rankwire::{Buffer, ErrorKind, Group, GroupConfig, Schedule, Worker};

use crate::common::suite::{compute_until, scaled};
use crate::common::{Outcome, assert_error};

crate::cases![
    every_schedule_delivers_exact_lengths,
    a_destination_is_filled_in_place_or_refused,
    a_refused_receive_does_not_mislead_next_len,
    subscriptions_end_and_outlive_their_states,
    sends_queue_and_arrive_in_order,
    members_relay_while_their_workers_compute,
    a_free_buffer_does_not_mean_delivered,
    overlapping_groups_run_at_once,
    misuse_is_an_error_that_changes_nothing,
    a_closed_group_cancels_and_its_successor_works,
    large_broadcasts_among_all_and_in_teams,
];

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

fn takes_part<T: bytemuck::Pod>(w: &Worker, group: &Group<T>) -> bool {
    w.index() == 0 && group.members().contains(&w.rank())
}

/// Sends one message, and checks it on every member.
pub fn pass(w: &Worker, group: &Group<u8>, seed: usize, len: usize) -> Outcome {
    if takes_part(w, group) {
        let expected = pattern(seed, len);
        let reply = if w.rank() == group.root() {
            group.send(w, w.buffer_from(&expected)?)
        } else {
            group.receive(w)
        };
        assert!(*reply.wait()? == expected, "{len} bytes in {group:?}");
    }
    Ok(())
}

fn every_schedule_delivers_exact_lengths(w: &Worker) -> Outcome {
    for schedule in
        [Schedule::Sequential, Schedule::Chain, Schedule::BinomialTree, Schedule::BinomialPipeline]
    {
        for members in (1..=w.ranks()).filter(|&members| members >= scaled(1, w.ranks() - 1)) {
            let ranks: Vec<_> = (0..w.ranks()).rev().take(members).collect();
            let group = w.group(
                GroupConfig::new(ranks.clone())
                    .root(ranks[members / 2])
                    .block_bytes(1024)
                    .schedule(schedule),
            )?;
            assert_eq!(group.members(), [&ranks[members / 2..], &ranks[..members / 2]].concat());
            for len in [1124, 100, 0, scaled(40_000, 4096)] {
                pass(w, &group, members, len)?;
            }
        }
    }
    pass(w, &w.group(GroupConfig::new([1]))?, 1, 5000)?;
    pass(w, &w.group(GroupConfig::new(0..w.ranks()))?, 2, scaled(20 << 20, 1 << 20) + 3)
}

pub fn more_than_65535_blocks(w: &Worker) -> Outcome {
    pass(w, &w.group(GroupConfig::new(0..w.ranks()).block_bytes(3))?, 3, 3 * 66_000 + 1)
}

fn a_destination_is_filled_in_place_or_refused(w: &Worker) -> Outcome {
    let group = w.group::<u32>(GroupConfig::new(0..w.ranks()))?;
    if w.id() == 0 {
        for len in [16, 16, 3] {
            group.send(w, w.buffer_from(&vec![7; len])?).wait()?;
        }
    } else if takes_part(w, &group) {
        // Among these, the destinations have neighbours that a stray byte would hit.
        let mut row = (0..12).map(|_| w.buffer::<u32>(16)).collect::<Result<Vec<_>, _>>()?;
        assert_eq!(group.next_len(w).wait()?, 16);
        let mut short = row.remove(3);
        short.truncate(15);
        assert_error(group.receive_into(w, short).wait(), ErrorKind::Usage, &["60 bytes", "64"]);
        for len in [16, 16, 3] {
            assert_eq!(group.next_len(w).wait()?, len);
            let destination = row.remove(5);
            let address = destination.as_ptr();
            let message = group.receive_into(w, destination).wait()?;
            assert!(message.as_ptr() == address && *message == vec![7; len]);
        }
        assert!(row.iter().all(|neighbour| **neighbour == [0; 16]));
    }
    Ok(())
}

fn a_refused_receive_does_not_mislead_next_len(w: &Worker) -> Outcome {
    let group = w.group::<u8>(GroupConfig::new([0, 1]))?;
    let early = (w.id() == w.workers())
        .then(|| (group.receive_into(w, Buffer::default()), group.next_len(w)));
    w.call(w.service_of(w.rank()), |_, ()| (), ()).wait()?;
    w.all_gather(())?;
    if let Some((refused, len)) = early {
        assert_eq!(len.wait()?, 9);
        assert_error(refused.wait(), ErrorKind::Usage, &["too short"]);
    }
    pass(w, &group, 7, 9)
}

fn subscriptions_end_and_outlive_their_states(w: &Worker) -> Outcome {
    let (group, listens) = (w.group::<u8>(GroupConfig::new([0, 1]))?, w.id() == w.workers());
    let count = |_: &Worker, count: &mut usize, message: rankwire::Result<Buffer<u8>>| {
        *count += message.unwrap().len()
    };
    let send = || (w.id() == 0).then(|| group.send(w, w.buffer(5).unwrap()).wait().unwrap());
    for _ in 0..2 {
        let bytes = w.state(0)?;
        if listens {
            group.subscribe(w, bytes, count).wait()?;
        }
        send();
        assert_eq!(bytes.into_inner(w)?, if listens { 5 } else { 0 });

        send();
        if listens {
            assert_error(w.barrier(), ErrorKind::State, &["a subscription dropped"]);
            group.unsubscribe(w).wait()?;
            assert_error(group.subscribe(w, bytes, count).wait(), ErrorKind::State, &[]);
        } else {
            w.barrier()?;
        }
    }
    // The subscription must have ended before the next message is sent.
    w.barrier()?;
    pass(w, &group, 8, 5)
}

fn sends_queue_and_arrive_in_order(w: &Worker) -> Outcome {
    const MESSAGES: usize = 8;
    fn message(nth: usize) -> Vec<u8> {
        pattern(nth, nth % 3 * 2500)
    }
    fn send_from_the_callback(w: &Worker, group: Group<u8>, nth: usize) {
        group.send(w, w.buffer_from(&message(nth)).unwrap()).then(move |w, sent| {
            if sent.is_ok() && nth + 1 < MESSAGES {
                send_from_the_callback(w, group, nth + 1);
            }
        });
    }

    let (group, seen) =
        (w.group::<u8>(GroupConfig::new(0..w.ranks()).block_bytes(1000))?, w.state(Vec::new())?);
    if w.id() == 0 {
        (0..3).try_for_each(|nth| {
            w.buffer_from(&message(nth)).map(|buffer| drop(group.send(w, buffer)))
        })?;
        send_from_the_callback(w, group, 3);
    } else if w.rank() == 1 && w.index() == 0 {
        let receives: Vec<_> = (0..MESSAGES).map(|_| group.receive(w)).collect();
        let messages = w.block_on(futures::future::try_join_all(receives))??;
        seen.with(w, |seen| seen.extend(messages.iter().map(|message| message.to_vec())));
    } else if w.rank() > 1 && w.index() == w.workers() - 1 {
        group.subscribe(w, seen, |_, seen, message| seen.push(message.unwrap().to_vec())).wait()?;
        assert_error(group.subscribe(w, seen, |_, _, _| ()).wait(), ErrorKind::Usage, &["already"]);
    }
    let all = w.all_gather(seen.into_inner(w)?)?;
    let lists: Vec<_> = all.into_iter().filter(|list| !list.is_empty()).collect();
    assert!(lists == vec![(0..MESSAGES).map(message).collect::<Vec<_>>(); w.ranks() - 1]);
    Ok(())
}

fn members_relay_while_their_workers_compute(w: &Worker) -> Outcome {
    let group = w.group::<u8>(
        GroupConfig::new(0..w.ranks()).schedule(Schedule::Chain).block_bytes(10_000),
    )?;
    let done = w.rank_state(AtomicBool::default)?;
    let (flag, expected) = (done.with(w, |flag| flag.clone()), pattern(4, 55_000));
    if w.id() == 0 {
        drop(group.send(w, w.buffer_from(&expected)?));
        group.delivered(w).wait()?;
        done.send_all(
            w,
            rankwire::Targets::Services,
            |_, flag, ()| flag.store(true, Ordering::SeqCst),
            (),
        );
    } else {
        let message = (w.rank() > 0 && w.index() == 0).then(|| group.receive(w));
        compute_until(|| flag.load(Ordering::SeqCst));
        assert!(message.is_none_or(|message| *message.wait().unwrap() == expected));
    }
    Ok(())
}

fn a_free_buffer_does_not_mean_delivered(w: &Worker) -> Outcome {
    let group = w.group::<u8>(GroupConfig::new(0..3).schedule(Schedule::Chain))?;
    let go = w.state(false)?;
    if w.id() == 0 {
        let mut buffer = group.send(w, w.buffer_from(&[1, 2, 3])?).wait()?;
        buffer.fill(0);
        assert_error(
            group.delivered(w).timeout(std::time::Duration::from_millis(50)).wait(),
            ErrorKind::Timeout,
            &[],
        );
        go.send(w, 2 * w.workers(), |_, go, ()| *go = true, ());
        group.delivered(w).wait()?;
    } else if takes_part(w, &group) {
        w.wait_until(|| w.rank() == 1 || go.with(w, |go| *go))?;
        assert_eq!(*group.receive(w).wait()?, [1, 2, 3]);
    }
    Ok(())
}

fn overlapping_groups_run_at_once(w: &Worker) -> Outcome {
    let len = scaled(500_000, 20_000);
    let config = |root| {
        GroupConfig::new((0..w.ranks()).filter(move |&rank| rank != (root + 1) % w.ranks()))
            .root(root)
            .block_bytes(7000)
    };
    let groups =
        (0..w.ranks()).map(|root| w.group::<u8>(config(root))).collect::<Result<Vec<_>, _>>()?;
    let mut replies = Vec::new();
    for group in groups.iter().filter(|group| takes_part(w, group)) {
        let is_root = w.rank() == group.root();
        replies.push((
            group.root(),
            if is_root {
                group.send(w, w.buffer_from(&pattern(w.rank(), len))?)
            } else {
                group.receive(w)
            },
        ));
    }
    for (root, reply) in replies {
        assert!(*reply.wait()? == pattern(root, len));
    }
    Ok(())
}

fn misuse_is_an_error_that_changes_nothing(w: &Worker) -> Outcome {
    let refused =
        |config, words: &[&str]| assert_error(w.group::<u8>(config), ErrorKind::Usage, words);
    refused(GroupConfig::new([0, 1]).block_bytes(0), &["block size is 0"]);
    refused(GroupConfig::new([1, 0, 1]), &["rank 1 is listed twice"]);
    refused(GroupConfig::new([]), &["no members"]);
    refused(GroupConfig::new([0, 99]), &["no rank 99"]);
    refused(GroupConfig::new([0, 1]).root(2), &["root"]);
    let mine = if w.rank() == 1 { [1, 0] } else { [0, 1] };
    assert_error(
        w.group::<u8>(GroupConfig::new(mine)),
        ErrorKind::Mismatch,
        &["another configuration"],
    );

    let group = w.group::<u8>(GroupConfig::new([0, 1]))?;
    match w.rank() {
        0 => assert_error(group.receive(w).wait(), ErrorKind::Usage, &["it is the root"]),
        1 => assert_error(group.send(w, w.buffer(1)?).wait(), ErrorKind::Usage, &["not the root"]),
        _ => assert_error(group.close(w).wait(), ErrorKind::Usage, &["no member"]),
    }
    pass(w, &group, 5, 10)
}

fn a_closed_group_cancels_and_its_successor_works(w: &Worker) -> Outcome {
    let config = GroupConfig::new(0..w.ranks()).block_bytes(64);
    for closer in [0, 2] {
        let (group, told) = (w.group::<u8>(config.clone())?, w.state(0)?);
        let cancelled = |result: rankwire::Result<Buffer<u8>>| {
            assert_error(result, ErrorKind::Cancelled, &["closed"])
        };
        // Too many blocks to finish, and the closer waits until they are flowing.
        let transfer = match (w.rank(), w.index()) {
            (0, 0) => Some(group.send(w, w.buffer_unfilled(scaled(64 << 20, 4 << 20))?)),
            (1, 0) => group
                .subscribe(w, told, move |_, told, message| {
                    cancelled(message);
                    *told += 1;
                })
                .wait()
                .map(|()| None)?,
            (_, 0) => Some(group.receive(w)),
            _ => None,
        };
        let sent_by_service = || w.call(w.service_of(1), |w, ()| w.stats().bytes_copied, ()).wait();
        w.all_gather(())?;
        if w.id() == closer * w.workers() {
            let before = sent_by_service()?;
            let mut polls = 0;
            // Each answer is 32 bytes of that itself.
            while sent_by_service()? < before + 2000 + 32 * polls {
                polls += 1;
            }
            group.close(w).wait()?;
        }
        // Made while the old group's blocks are still in flight.
        pass(w, &w.group(config.clone())?, 6, 1000)?;
        transfer.into_iter().for_each(|reply| cancelled(reply.wait()));
        assert_eq!(told.into_inner(w)?, usize::from(w.id() == w.workers()));
        cancelled(
            if w.rank() == 0 { group.send(w, w.buffer(1)?) } else { group.receive(w) }.wait(),
        );
    }
    Ok(())
}

fn large_broadcasts_among_all_and_in_teams(w: &Worker) -> Outcome {
    let team = w.split(usize::from(w.id() == 1), w.size() - w.id())?;
    for (root, len) in [(w.size() - 1, 256 << 10), (1, scaled(9 << 20, 300_000))] {
        let expected = pattern(root, len);
        let before = w.stats().bytes_copied;
        assert!(w.broadcast(root, (w.id() == root).then(|| expected.clone()))? == expected);
        // Each of the others is sent it once.
        let sent = w.all_reduce(w.stats().bytes_copied - before, |a, b| a + b)? as usize;
        assert!(((w.size() - 1) * len..(w.size() - 1) * (len + 10_000)).contains(&sent), "{sent}");
        assert!(team.broadcast(w, 0, Some(expected.clone()))? == expected);
    }
    Ok(())
}
