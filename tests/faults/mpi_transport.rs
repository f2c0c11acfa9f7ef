//! The MPI transport's own work, by counters: its messages, its copies, and its polling when idle.

use std::fs;
use std::time::Duration;

use rankwire::internals::parts::messages_copied;
use rankwire::testing::Job;
use rankwire::{Buffer, View, Worker};

use crate::common::Outcome;

fn job(ranks: usize) -> Job {
    Job::new(ranks).env("RANKWIRE_TRANSPORT", "mpi").time_limit(Duration::from_secs(120))
}

#[test]
fn a_small_call_is_one_message_and_is_not_copied_on_receipt() {
    job(2).env("RANKWIRE_FLUSH_INTERVAL", "1min").run(|w| {
        w.barrier()?;
        let before = w.stats();
        if w.id() == 0 {
            (0..1000).try_fold(0, |value, _| w.call(1, |_, value: u64| value + 1, value).wait())?;
            assert_eq!(w.stats().messages_sent - before.messages_sent, 1000);
        }
        w.barrier()?;
        assert_eq!(messages_copied(w), 0);
        Ok(())
    });
}

#[test]
fn messages_are_copied_once_the_target_has_all_spare_buffers() {
    job(2).run(|w| {
        let next = w.state(0u64)?;
        w.barrier()?;
        for number in 0..if w.id() == 0 { 100 } else { 0 } {
            let check = |_: &Worker, next: &mut u64, number: u64| {
                assert_eq!(std::mem::replace(next, number + 1), number);
            };
            next.send(w, 1, check, number);
            w.flush();
        }
        if w.id() == 1 {
            crate::common::suite::compute_until(|| messages_copied(w) > 0);
        }
        assert_eq!(next.into_inner(w)?, [0, 100][w.id()]);
        Ok(())
    });
}

/// Several senders mix sizes on both sides of MPI's eager limit, so receives complete out of order.
#[test]
fn lanes_keep_their_order_whatever_the_sizes() {
    // Without the single copy, a large message needs both ends, piece by piece.
    job(4).env("OMPI_MCA_btl_vader_single_copy_mechanism", "none").run(|w| {
        let next = w.state(vec![0u64; w.size()])?;
        let (mut random, bytes) = (fastrand::Rng::with_seed(w.id() as u64), vec![1u8; 100_000]);
        for number in 0..2000 {
            let bytes = &bytes[..[0, 3000, 20_000, 60_000, 100_000][random.usize(..5)]];
            next.send(
                w,
                0,
                |w, next, ((number, len), bytes): ((u64, usize), &[u8])| {
                    assert_eq!(std::mem::replace(&mut next[w.caller()], number + 1), number);
                    assert!(bytes.len() == len && bytes.last().is_none_or(|&last| last == 1));
                },
                View((number, bytes.len()), bytes),
            );
            w.flush();
        }
        assert_eq!(next.into_inner(w)?, [[2000, 0][w.id().min(1)]; 4]);
        Ok(())
    });
}

#[test]
fn accesses_of_several_pieces_arrive_whole_or_are_refused() {
    const LEN: usize = (40 << 20) / 8 + 1;
    job(2).run(|w| {
        let mine = w.expose(w.buffer::<u64>(LEN)?)?;
        let region = w.broadcast(1, Some(mine.region()))?;
        let mut words = w.buffer::<u64>(LEN)?;
        if w.id() == 0 {
            words.iter_mut().zip(1..).for_each(|(word, number)| *word = number);
            words = region.put_buffer(w, 0, words).wait()?;
            assert!(*region.get(w, ..).wait()? == *words);
        }
        w.barrier()?;
        mine.release(w).wait()?;
        w.barrier()?;
        assert!(region.put(w, 0, &words).wait().is_err() && region.get(w, ..).wait().is_err());
        Ok(())
    });
}

/// A sender that has room for one buffer can send any number, one after the other.
#[test]
fn a_buffer_under_way_does_not_count_against_the_memory_limit() {
    job(2).env("RANKWIRE_MEMORY_LIMIT", "2M").run(|w| {
        for _ in 0..if w.id() == 0 { 50 } else { 0 } {
            w.send(1, |_, _: Buffer<u8>| (), w.buffer::<u8>(3 << 19)?);
        }
        Ok(())
    });
}

/// MPI delivers the bytes anyway, in several pieces, and the refusal comes only after the last.
#[test]
fn a_buffer_that_the_target_has_no_room_for_is_refused_and_freed() {
    const LEN: usize = 40 << 20;
    job(2).env("RANKWIRE_MEMORY_LIMIT", "64M").run(|w| {
        let held = w.buffer_unfilled::<u8>([1, LEN][w.id()])?;
        w.barrier()?;
        for _ in 0..if w.id() == 0 { 3 } else { 0 } {
            let refused = w.call(1, |_, _: Buffer<u8>| (), w.buffer_unfilled::<u8>(LEN)?);
            let message = refused.wait().expect_err("there is no room").to_string();
            assert!(message.contains("RANKWIRE_MEMORY_LIMIT"), "{message}");
            assert_eq!(w.call(1, |_, n: u64| n + 1, 1).wait()?, 2);
        }
        w.barrier()?;
        drop(held);
        Ok(())
    });
}

/// How often the poller has gone to sleep.
fn poller_sleeps() -> Outcome<u64> {
    for task in fs::read_dir("/proc/self/task")? {
        let status = fs::read_to_string(task?.path().join("status")).unwrap_or_default();
        if status.starts_with("Name:\trankwire-mpi") {
            let count =
                status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            return Ok(count.ok_or("no count of switches")?.trim().parse()?);
        }
    }
    Err("there is no poller".into())
}

/// Rank 0 waits for a second while rank 1 stays outside the runtime, with or without a transfer that
/// rank 1 has yet to take. The bounds are on sleeps for each millisecond, which a slow machine lowers.
fn assert_quiet(w: &Worker, has_transfer: bool, most_sleeps: f64) -> Outcome {
    w.barrier()?;
    if w.id() == 1 {
        std::thread::sleep(Duration::from_secs(1));
    } else {
        let (polled, worker, start) = (poller_sleeps()?, w.stats(), std::time::Instant::now());
        let buffer = w.buffer::<u8>(if has_transfer { 1 << 20 } else { 1 })?;
        w.call(1, |_, _: Buffer<u8>| (), buffer).wait()?;
        let sleeps = (poller_sleeps()? - polled) as f64 / start.elapsed().as_millis() as f64;
        assert!(sleeps <= most_sleeps, "the poller woke {sleeps} times in a millisecond");
        assert!(w.stats().sleeps > worker.sleeps, "the worker never slept");
    }
    Ok(w.barrier()?)
}

#[test]
fn an_idle_rank_polls_as_seldom_as_its_setting_says() {
    job(2).run(|w| [false, true].into_iter().try_for_each(|open| assert_quiet(w, open, 3.0)));
    job(2).env("RANKWIRE_IDLE", "20ms").run(|w| assert_quiet(w, false, 0.1));
}
