//! A seeded mix of all operations, and many starts and stops. Both watch for leaks.
//!
//! `SOAK_SECONDS`, `SOAK_SEED` and `SOAK_CYCLES` make them longer, or different. `SOAK_ROUTED=1` routes all
//! calls of the mix.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;
use rankwire::testing::Job;
use rankwire::{
    Buffer, Config, Group, GroupConfig, Parcel, Region, Reply, Routing, State, Targets, Transport,
    View, Worker,
};

use crate::common::suite::{compute_until, scaled};
use crate::common::{Outcome, status_field};

/// Of each worker's part of a region.
const WORDS: usize = 4096;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

fn duration() -> Duration {
    Duration::from_secs(setting("SOAK_SECONDS", 2))
}

pub fn time_limit() -> Duration {
    duration() + Duration::from_secs(300 + 5 * setting("SOAK_CYCLES", 0))
}

pub fn job(ranks: usize) -> Job {
    let variables = std::env::vars().filter(|(name, _)| name.starts_with("SOAK_"));
    let job = Job::new(ranks).workers(2).time_limit(time_limit());
    variables.fold(job, |job, (name, value)| job.env(&name, &value))
}

fn payload(seed: u64, len: usize) -> Vec<u64> {
    (0..len as u64).map(|nth| (seed ^ nth).wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect()
}

#[derive(Default)]
struct Ledger {
    /// By sender: how many of its numbered calls have run.
    numbered: Vec<u64>,
    /// Calls that have no order.
    loose: u64,
}

impl Ledger {
    /// The payload's seed is its call's number, so this checks order, count and data.
    fn accept(&mut self, w: &Worker, number: u64, words: &[u64]) {
        assert_eq!(number, self.numbered[w.caller()], "a call is lost, repeated or out of turn");
        assert!(words == payload(number, words.len()), "a payload is damaged");
        self.numbered[w.caller()] += 1;
    }
}

struct Soak<'a> {
    w: &'a Worker,
    random: Rng,
    ledger: State<Ledger>,
    served: State<Arc<AtomicU64>>,
    /// A counter, then a part for each worker to write.
    regions: Vec<Region<u64>>,
    group: Group<u64>,
    /// What this worker has caused: numbered calls by target, and the three other kinds in all.
    numbered: Vec<u64>,
    loose: u64,
    for_services: u64,
    added: u64,
    /// Each with the seed of the payload that it must bring.
    echoes: VecDeque<(u64, Reply<Vec<u64>>)>,
}

impl Soak<'_> {
    /// Every order of magnitude is as likely as another.
    fn some_len(&mut self, most_bits: usize) -> usize {
        let bits = self.random.usize(..=most_bits);
        self.random.usize(..1 << bits)
    }

    fn next_number(&mut self, to: usize) -> u64 {
        self.numbered[to] += 1;
        self.numbered[to] - 1
    }

    fn step(&mut self) -> Outcome {
        let (w, ledger) = (self.w, self.ledger);
        let (to, len) = (self.random.usize(..w.size()), self.some_len(scaled(17, 14)));
        match self.random.u32(..13) {
            0 | 1 => {
                for _ in 0..self.some_len(12) {
                    let number = self.next_number(to);
                    ledger.send(
                        w,
                        to,
                        |w, ledger, number: u64| ledger.accept(w, number, &[]),
                        number,
                    );
                }
            }
            2 => {
                let number = self.next_number(to);
                let words = View(number, &payload(number, len)[..]);
                ledger.send(
                    w,
                    to,
                    |w, ledger, (number, words)| ledger.accept(w, number, words),
                    words,
                );
            }
            3 => {
                let accept =
                    |w: &Worker,
                     ledger: &mut Ledger,
                     Parcel(number, words): Parcel<u64, Buffer<u64>>| {
                        ledger.accept(w, number, &words);
                        words.to_vec()
                    };
                let number = self.next_number(to);
                let words = Parcel(number, w.buffer_from(&payload(number, len))?);
                self.echoes.push_back((number, ledger.call(w, to, accept, words)));
            }
            4 => {
                let pass_on = async |w: &Worker, (next, words): (usize, Vec<u64>)| {
                    Ok(w.call(next, |_, words: Vec<u64>| words, words).await?)
                };
                let (seed, next) = (self.random.u64(..), self.random.usize(..w.size()));
                self.echoes
                    .push_back((seed, w.call_async(to, pass_on, (next, payload(seed, len)))));
            }
            5 => {
                let (seed, rank) = (self.random.u64(..), w.rank_of(to));
                let echo = w.call_helper(rank, |words: Vec<u64>| words, payload(seed, len));
                self.echoes.push_back((seed, echo));
            }
            6 => {
                let depth = self.random.u32(..8);
                self.loose += (2 << depth) - 1;
                ledger.send(w, to, branch, (ledger, depth));
            }
            7 => {
                self.loose += w.size() as u64;
                ledger.send_all(w, Targets::Workers, |_, ledger, ()| ledger.loose += 1, ());
            }
            8 => {
                let countdown = w.countdown();
                for _ in 0..self.some_len(5) {
                    // Relaxed: it is read after a barrier.
                    let count = |_: &Worker, served: &mut Arc<AtomicU64>, ()| {
                        served.fetch_add(1, Ordering::Relaxed)
                    };
                    countdown.add(self.served.call(w, w.service_of(w.rank_of(to)), count, ()));
                    self.for_services += 1;
                }
                countdown.finished().wait()?;
            }
            9 => {
                let (words, start) =
                    (payload(self.random.u64(..), len.min(WORDS)), 1 + w.id() * WORDS);
                self.regions[to].put(w, start, &words).wait()?;
                assert!(*self.regions[to].get(w, start..start + words.len()).wait()? == words[..]);
            }
            10 => {
                self.added += len as u64;
                drop(self.regions[to].fetch_add(w, 0, len as u64));
            }
            11 => thread::sleep(Duration::from_micros(self.some_len(11) as u64)),
            _ => self.await_echoes(0)?,
        }
        self.await_echoes(8)
    }

    fn await_echoes(&mut self, kept: usize) -> Outcome {
        while self.echoes.len() > kept {
            let (seed, echo) = self.echoes.pop_front().unwrap();
            let words = echo.wait()?;
            assert!(words == payload(seed, words.len()), "a reply is damaged");
        }
        Ok(())
    }

    /// `shared` gives the same numbers on every worker.
    fn spread(&self, shared: &mut Rng) -> Outcome {
        let (w, bits) = (self.w, shared.usize(..=scaled(18, 15)));
        let (words, root) =
            (payload(shared.u64(..), shared.usize(..1 << bits)), shared.usize(..w.size()));
        if shared.bool() {
            assert!(w.broadcast(root, (w.id() == root).then(|| words.clone()))? == words);
        } else if w.id() == 0 {
            self.group.send(w, w.buffer_from(&words)?).wait()?;
        } else if w.index() == 0 {
            assert!(*self.group.receive(w).wait()? == words[..]);
        }
        Ok(())
    }

    fn check_counts(&self) -> Outcome {
        let w = self.w;
        w.barrier()?;
        let (numbered, loose) =
            self.ledger.with(w, |ledger| (ledger.numbered.clone(), ledger.loose));
        let served = self.served.with(w, |served| served.load(Ordering::Relaxed));
        let added = self.regions[w.id()].get(w, 0..1).wait()?[0];
        let mut totals = [
            loose,
            served * u64::from(w.index() == 0),
            added,
            self.loose,
            self.for_services,
            self.added,
        ];
        w.all_reduce_slice(&mut totals, |a, b| a + b)?;
        assert_eq!(totals[..3], totals[3..], "what has run, and what was sent");
        assert_eq!(numbered, w.all_to_all(self.numbered.clone())?);
        Ok(())
    }
}

fn branch(w: &Worker, ledger: &mut Ledger, (state, depth): (State<Ledger>, u32)) {
    ledger.loose += 1;
    for side in (0..2).filter(|_| depth > 0) {
        state.send(w, (2 * w.id() + side + 1) % w.size(), branch, (state, depth - 1));
    }
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    resident_kib: u64,
    threads: u64,
    descriptors: usize,
}

impl Usage {
    fn now() -> Self {
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
        Self { resident_kib: status_field("VmRSS"), threads: status_field("Threads"), descriptors }
    }

    /// A joined thread stays in the kernel's count for a moment, and an idle helper for longer.
    fn assert_back_to(self, slack_kib: u64) {
        compute_until(|| Self::now().threads <= self.threads);
        let now = Self::now();
        println!("from {self:?} to {now:?}");
        assert_eq!(now.descriptors, self.descriptors);
        // AddressSanitizer keeps freed memory back.
        let is_sanitized = std::env::var_os("ASAN_OPTIONS").is_some();
        assert!(is_sanitized || now.resident_kib <= self.resident_kib + slack_kib);
    }
}

pub fn soak(transport: Transport) -> Outcome {
    let (seed, time) = (setting("SOAK_SEED", 1), duration());
    let routing = if setting("SOAK_ROUTED", 0) > 0 { Routing::All } else { Routing::Off };
    rankwire::run(Config::new().transport(transport).routing(routing), |w| {
        let exposed = w.expose(w.buffer::<u64>(1 + w.size() * WORDS)?)?;
        let mut soak = Soak {
            w,
            random: Rng::with_seed(seed << 32 | w.id() as u64),
            ledger: w.state(Ledger { numbered: vec![0; w.size()], ..Ledger::default() })?,
            served: w.rank_state(AtomicU64::default)?,
            regions: w.all_gather(exposed.region())?,
            group: w.group(GroupConfig::new(0..w.ranks()).block_bytes(64 << 10))?,
            numbered: vec![0; w.size()],
            loose: 0,
            for_services: 0,
            added: 0,
            echoes: VecDeque::new(),
        };
        let (start, mut shared, mut rounds) = (Instant::now(), Rng::with_seed(seed), 0);
        let mut run_until = |share: u32| -> Outcome {
            loop {
                (0..soak.random.usize(..scaled(100, 20))).try_for_each(|_| soak.step())?;
                soak.spread(&mut shared)?;
                soak.check_counts()?;
                rounds += 1;
                if w.broadcast(0, Some(start.elapsed() >= time * share / 4))? {
                    return soak.await_echoes(0);
                }
            }
        };
        run_until(1)?;
        // Only one worker of a rank looks, since looking takes a descriptor.
        let early = (w.index() == 0).then(Usage::now);
        run_until(4)?;
        let calls = w.all_reduce(w.stats().calls_run, |a, b| a + b)?;
        if let Some(early) = early {
            println!(
                "seed {seed} over {transport:?}, routing {routing:?}: {rounds} rounds and {calls} calls in {time:?}"
            );
            early.assert_back_to(96 << 10);
        }
        Ok(w.barrier()?)
    })?;
    Ok(())
}

/// MPI must have started.
pub fn start_and_stop(transport: Transport) -> Outcome {
    let cycles = |count| {
        let cycle = |_| {
            rankwire::run(Config::new().transport(transport), |w| crate::hosts::exchange(w, 10_000))
        };
        (0..count).map(cycle).try_for_each(|result| result.map(drop))
    };
    let (total, threads) = (setting("SOAK_CYCLES", scaled(200, 3) as u64), status_field("Threads"));
    cycles(1 + total / 10)?;
    let warm = Usage { threads, ..Usage::now() };
    cycles(total)?;
    warm.assert_back_to(4 << 10);
    assert!(!fs::read_to_string("/proc/self/maps")?.contains("memfd:rankwire"));
    Ok(())
}

#[test]
fn soak_over_shm() {
    job(3).main(|| soak(Transport::Shm));
}

#[test]
fn soak_over_mpi() {
    job(3).main(|| soak(Transport::Mpi));
}

#[test]
fn two_hundred_starts_and_stops_leave_nothing() {
    job(2).main(|| {
        let _mpi = rankwire::mpi::initialize_with_threading(rankwire::mpi::Threading::Multiple);
        [Transport::Shm, Transport::Mpi].into_iter().try_for_each(start_and_stop)
    });
}
