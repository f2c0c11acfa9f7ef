//! Resident memory: it follows what is in use, and goes back to the system afterwards.
#![cfg(feature = "mpi")]

use rankwire::testing::Job;
use rankwire::{Buffer, View, Worker};

use crate::common::suite::{compute_until, job};
use crate::common::{Outcome, status_field};
use crate::limits::shuffled_buffers;

const MIB: usize = 1 << 20;

fn mebibytes(field: &str) -> usize {
    status_field(field) as usize >> 10
}

/// A job that looks for idle memory often, since its stall time is short.
fn impatient(job: Job, transport: &str) -> Job {
    job.env("RANKWIRE_TRANSPORT", transport).env("RANKWIRE_STALL_TIME", "500ms")
}

/// Worker 0 calls `send` with ever larger payloads, 584 MiB in all, and keeps none.
fn grow(send: fn(&Worker, &[u8]) -> rankwire::Result<usize>) {
    const LARGEST: usize = 80;
    for transport in ["shm", "mpi"] {
        job(2, 1).env("RANKWIRE_TRANSPORT", transport).run(|w| {
            let data = vec![1; if w.id() == 0 { LARGEST * MIB } else { 0 }];
            let before = mebibytes("VmRSS");
            for len in (66..=LARGEST).step_by(2).map(|len| len * MIB) {
                if w.id() == 0 {
                    assert_eq!(send(w, &data[..len])?, len);
                }
                w.barrier()?;
            }
            let grown = mebibytes("VmHWM") - before;
            println!("worker {} grew by {grown} MiB over {transport}", w.id());
            assert!(grown < 5 * LARGEST);
            Ok(())
        });
    }
}

#[test]
fn growing_views_take_a_small_multiple_of_the_largest() {
    grow(|w, data| w.call(1, |_, ((), bytes): ((), &[u8])| bytes.len(), View((), data)).wait());
}

#[test]
fn growing_buffers_take_a_small_multiple_of_the_largest() {
    grow(|w, data| w.call(1, |_, buffer: Buffer<u8>| buffer.len(), w.buffer_from(data)?).wait());
}

fn use_much_and_then_nothing(w: &Worker) -> Outcome {
    let before = mebibytes("VmRSS");
    w.barrier()?;
    if w.id() == 0 {
        let mut small = shuffled_buffers(w)?;
        small.iter_mut().for_each(|buffer| buffer.fill(1));
        let data = vec![1u8; 100 * MIB];
        w.call(1, |_, ((), _): ((), &[u8])| (), View((), &data[..])).wait()?;
        w.call(1, |_, _: Buffer<u8>| (), w.buffer_from(&data)?).wait()?;
        let words = vec![1u64; 8 * MIB];
        assert_eq!(w.call(1, |_, words: Vec<u64>| words, words).wait()?.len(), 8 * MIB);
        assert!(mebibytes("VmRSS") > before + 200);
    }
    w.barrier()?;
    compute_until(|| mebibytes("VmRSS") < before + 50 && w.stats().memory_reserved <= 8 << 20);
    Ok(())
}

#[test]
fn free_memory_goes_back_while_the_workers_compute() {
    for transport in ["shm", "mpi"] {
        impatient(job(2, 1), transport).run(use_much_and_then_nothing);
    }
}

#[test]
fn the_receive_pool_shrinks_after_an_incast() {
    // A part that did not fit in a packet would wait at its sender.
    static PART: [u8; 60 << 10] = [1; 60 << 10];
    const PARTS: usize = 64;
    impatient(job(3, 8), "mpi").env("RANKWIRE_LANE_BYTES", "32M").run(|w| {
        let intact = w.state(0)?;
        w.barrier()?;
        let before = mebibytes("RssAnon");
        // The second round uses what the first has left of the pool.
        for _ in 0..2 {
            w.barrier()?;
            if w.rank() != 0 {
                let count = |_: &Worker, intact: &mut usize, ((), part): ((), &[u8])| {
                    *intact += usize::from(part == PART);
                };
                (0..PARTS).for_each(|_| intact.send(w, 0, count, View((), &PART[..])));
            } else if w.id() == 0 {
                compute_until(|| mebibytes("RssAnon") > before + 36);
            }
            w.barrier()?;
            if w.id() == 0 {
                compute_until(|| mebibytes("RssAnon") < before + 16);
            }
        }
        assert_eq!(intact.into_inner(w)?, if w.id() == 0 { 2 * 16 * PARTS } else { 0 });
        Ok(())
    });
}
