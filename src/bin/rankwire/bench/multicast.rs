//! One large message from the first rank to all the others.

use std::cell::RefCell;

use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives, Root};
use rankwire::{GroupConfig, Schedule};

use super::mpi_side::{Body, MpiSide};
use super::{Bench, Figure, Outcome, check};

const WORDS: usize = (64 << 20) / 8;

/// Sets a word in every 64 KiB, so that each message differs from the one before.
fn stamp(words: &mut [u64], turn: u64) {
    words.iter_mut().step_by(8192).for_each(|word| *word = turn);
}

fn verify(what: &str, words: &[u64], turn: u64) -> Outcome {
    words.iter().step_by(8192).try_for_each(|&word| check(what, word, turn))
}

/// Each message is timed until every rank has it, in memory that the rank already had.
pub fn multicast(bench: &Bench<'_>) -> Outcome {
    let w = bench.w;
    let buffer = RefCell::new(w.buffer_from(&vec![1u64; WORDS])?);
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
        let figure = Figure::GigabytesPerSecond(8 * WORDS);
        bench.compare_with_mpi(&format!("multicast {name}"), figure, ours, MpiSide::Broadcast)?;
    }
    Ok(())
}

pub fn mpi_broadcast(world: &SimpleCommunicator, body: Body<'_>) -> Outcome {
    let words = &mut vec![1u64; WORDS][..];
    body(&mut |count| {
        for turn in 0..count {
            stamp(words, if world.rank() == 0 { turn } else { u64::MAX });
            world.process_at_rank(0).broadcast_into(words);
            verify("MPI_Bcast", words, turn)?;
            world.barrier();
        }
        Ok(())
    })
}
