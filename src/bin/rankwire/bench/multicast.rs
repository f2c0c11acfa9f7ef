//! One large message from the first rank to all the others.

use std::cell::RefCell;

use rankwire::mpi::traits::{Communicator, CommunicatorCollectives, Root};
use rankwire::{GroupConfig, Schedule};

use super::{Bench, Figure, Outcome, check};

const WORDS: usize = (64 << 20) / 8;

/// Each message is timed until every rank has it, in memory that the rank already had.
pub fn multicast(bench: &Bench<'_>) -> Outcome {
    let w = bench.w;
    // A word in every 64 KiB changes with each message.
    let stamp =
        |words: &mut [u64], turn: u64| words.iter_mut().step_by(8192).for_each(|word| *word = turn);
    let verify = |what, words: &[u64], turn: u64| {
        words.iter().step_by(8192).try_for_each(|&word| check(what, word, turn))
    };

    let plain = RefCell::new(vec![1u64; WORDS]);
    let theirs = |count| {
        let words = &mut plain.borrow_mut()[..];
        for turn in 0..count {
            stamp(words, if bench.is_first() { turn } else { u64::MAX });
            bench.world.process_at_rank(0).broadcast_into(words);
            verify("MPI_Bcast", words, turn)?;
            bench.world.barrier();
        }
        Ok(())
    };

    let buffer = RefCell::new(w.buffer_from(&plain.borrow())?);
    let schedules = [
        ("pipeline", Schedule::BinomialPipeline),
        ("tree", Schedule::BinomialTree),
        ("chain", Schedule::Chain),
        ("sequential", Schedule::Sequential),
    ];
    for (name, schedule) in schedules {
        let group = w.group::<u64>(GroupConfig::new(0..w.ranks()).schedule(schedule))?;
        let ours = |count| {
            for turn in 0..count {
                let mut words = buffer.take();
                stamp(&mut words, if bench.is_first() { turn } else { u64::MAX });
                let words = if bench.is_first() {
                    group.send(w, words)
                } else {
                    group.receive_into(w, words)
                }
                .wait()?;
                verify("multicast", &words, turn)?;
                buffer.replace(words);
                w.barrier()?;
            }
            Ok(())
        };
        bench.compare(
            &format!("multicast {name}"),
            Figure::GigabytesPerSecond(8 * WORDS),
            ours,
            ("MPI", theirs),
        )?;
    }
    Ok(())
}
