//! The memory limit and `ulimit -f`: what is free can be had, and a refusal names its cause.

use std::sync::atomic::{AtomicBool, Ordering};

use rankwire::{Buffer, Config, Worker};

use crate::common::suite::compute_until;
use crate::common::with_time_limit;

const LIMIT: usize = 256 << 20;
const LARGE: usize = 200 << 20;

/// 200 MiB of small buffers, in an order that has nothing to do with their addresses.
pub fn shuffled_buffers(w: &Worker) -> rankwire::Result<Vec<Buffer<u8>>> {
    let mut all = (0..3200).map(|_| w.buffer_unfilled(64 << 10)).collect::<Result<Vec<_>, _>>()?;
    fastrand::Rng::with_seed(1).shuffle(&mut all);
    Ok(all)
}

fn two_workers() -> Config {
    Config::new().standalone().workers(2).memory_limit(LIMIT)
}

#[test]
fn the_cache_of_a_waiting_worker_causes_no_refusal() {
    with_time_limit(|| {
        rankwire::run(two_workers(), |w| {
            if w.id() == 1 {
                drop(shuffled_buffers(w)?);
            }
            w.barrier()?;
            if w.id() == 0 {
                assert_eq!(w.buffer_unfilled::<u8>(LIMIT)?.len(), LIMIT);
            }
            Ok(w.barrier()?)
        })?;
        Ok(())
    });
}

#[test]
fn the_cache_of_a_computing_worker_causes_no_refusal() {
    with_time_limit(|| {
        let [dropped, tried] = [const { AtomicBool::new(false) }; 2];
        let handed_over = std::sync::Mutex::new(None);
        rankwire::run(two_workers(), |w| {
            if w.id() == 0 {
                *handed_over.lock().unwrap() = Some(shuffled_buffers(w)?);
            }
            w.barrier()?;
            if w.id() == 1 {
                drop(handed_over.lock().unwrap().take());
                dropped.store(true, Ordering::SeqCst);
                compute_until(|| tried.load(Ordering::SeqCst));
            } else {
                compute_until(|| dropped.load(Ordering::SeqCst));
                let whole = w.buffer_unfilled::<u8>(LIMIT);
                tried.store(true, Ordering::SeqCst);
                assert_eq!(whole?.len(), LIMIT);
            }
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn a_few_small_buffers_do_not_hold_their_whole_chunks() {
    with_time_limit(|| {
        rankwire::run(two_workers().workers(1), |w| {
            let mut survivors = shuffled_buffers(w)?;
            survivors.truncate(20);
            survivors.iter_mut().for_each(|buffer| buffer.fill(7));
            w.buffer_unfilled::<u8>(LARGE)?.fill(1);
            assert!(survivors.iter().all(|buffer| buffer.iter().all(|&byte| byte == 7)));
            Ok(())
        })?;
        Ok(())
    });
}

#[cfg(feature = "mpi")]
mod ranks {
    use rankwire::ErrorKind;
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    use super::*;
    use crate::common::suite::job;
    use crate::common::{Outcome, assert_error};

    /// Of worker 1's buffers, half are dropped by the other rank, and half come back from it first.
    fn drop_on_both_ranks(w: &Worker) -> Outcome {
        if w.id() == 1 {
            for (nth, buffer) in shuffled_buffers(w)?.into_iter().enumerate() {
                match nth % 2 {
                    0 => w.send(3, |_, _: Buffer<u8>| (), buffer),
                    _ => drop(w.call(3, |_, buffer: Buffer<u8>| buffer, buffer).wait()?),
                }
            }
        }
        w.barrier()?;
        if w.id().is_multiple_of(2) {
            assert_eq!(w.buffer_unfilled::<u8>(LIMIT)?.len(), LIMIT);
        }
        Ok(w.barrier()?)
    }

    #[test]
    fn buffers_that_another_rank_dropped_cause_no_refusal() {
        for transport in ["shm", "mpi"] {
            job(2, 2)
                .env("RANKWIRE_TRANSPORT", transport)
                .env("RANKWIRE_MEMORY_LIMIT", "256M")
                .run(drop_on_both_ranks);
        }
    }

    #[test]
    fn a_job_fits_the_file_size_limit_or_names_it() {
        job(2, 1).env("RANKWIRE_TRANSPORT", "shm").main(|| {
            // MPI has files of its own.
            let _mpi = rankwire::mpi::initialize();
            let limit = |bytes| {
                setrlimit(
                    Resource::Fsize,
                    Rlimit { current: Some(bytes), ..getrlimit(Resource::Fsize) },
                )
            };
            limit(1 << 30)?;
            rankwire::run(Config::new(), |w| {
                let buffer = w.buffer::<u8>(20 << 20)?;
                let len = w.call(1 - w.id(), |_, buffer: Buffer<u8>| buffer.len(), buffer);
                assert_eq!(len.wait()?, 20 << 20);
                assert_error(w.buffer::<u8>(1 << 30), ErrorKind::Memory, &["raise ulimit -f"]);
                Ok(())
            })?;
            let refused = |config| {
                let error = rankwire::run(config, |_| Ok(())).unwrap_err().to_string();
                assert!(error.contains("raise ulimit -f") && !error.contains("user"), "{error}");
            };
            refused(Config::new().memory_limit(1 << 30));
            limit(1 << 20)?;
            refused(Config::new());
            // A rank that shares nothing needs no file.
            rankwire::run(Config::new().standalone(), |w| Ok(w.buffer::<u8>(20 << 20)?.len()))?;
            Ok(())
        });
    }
}
