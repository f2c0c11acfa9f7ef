//! The supervisor: the real thread that starts a simulation, and holds it to a limit of real time.

use std::io::{self, Write};
use std::sync::PoisonError;
use std::time::{Duration, Instant};
use std::{panic, process, thread};

use fastrand::Rng;

use super::run_queue::Trace;
use super::scheduler::{Scheduler, Turns};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::sched;
use crate::sys::sync::lock;

/// How long a thread may keep its turn once the time limit has passed.
const MAX_LATE_TURN: Duration = Duration::from_millis(100);
/// The least time that the threads get to end once the time limit has passed.
const MIN_GRACE: Duration = Duration::from_secs(10);

/// The size of a simulation, and how long it may last.
pub(crate) struct Limits {
    /// About how many threads it will have.
    pub threads: usize,
    /// If no thread is due within this virtual time, that is a deadlock.
    pub horizon: Duration,
    pub real_time: Duration,
}

/// Runs `main` as the first thread of a simulation, until all its threads have ended.
pub(crate) fn run(
    seed: u64,
    random: Rng,
    limits: &Limits,
    main: impl FnOnce() + Send,
) -> (Trace, Result<()>) {
    let scheduler = Scheduler::new(seed, random, limits.threads, limits.horizon);
    let (first, cpu) = (scheduler.add("the network", None), sched::current_cpu());
    let (simulated, main) = (first.clone(), crate::log::inherit(main));
    thread::scope(|scope| {
        let real = scope.spawn(move || {
            // Passing the turn to another CPU takes many times as long. New threads inherit this.
            let _may_be_forbidden = sched::try_pin(&[cpu]);
            simulated.run(main);
        });
        first.start(real.thread());
        scheduler.pass_turn(lock(&scheduler.turns));
        supervise(&scheduler, seed, limits.real_time);
        real.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
    });
    let queue = &mut lock(&scheduler.turns).queue;
    (queue.trace, queue.failure.take().map_or(Ok(()), Err))
}

/// Waits until all threads have exited. After `limit` it fails the simulation, and takes the turn from
/// any thread that keeps it, since that one may be waiting for a lock that another holds.
fn supervise(scheduler: &Scheduler, seed: u64, limit: Duration) {
    let wait = |time| {
        let is_live = |turns: &mut Turns| turns.queue.live > 0;
        let waited = scheduler.ended.wait_timeout_while(lock(&scheduler.turns), time, is_live);
        let (turns, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        outcome.timed_out().then_some(turns)
    };
    let Some(mut steps) = wait(limit).map(|turns| turns.queue.steps) else { return };
    let start = Instant::now();
    while let Some(mut turns) = wait(MAX_LATE_TURN) {
        let is_stuck = std::mem::replace(&mut steps, turns.queue.steps) == steps && turns.is_awake;
        let stuck = turns.running.filter(|_| is_stuck).map(|thread| turns.queue.name(thread));
        turns.queue.trace.is_cut_short = true;
        turns.queue.fail(out_of_time(limit, stuck));
        if start.elapsed() > limit.max(MIN_GRACE) {
            exit(seed, turns.queue.failure.as_ref().expect("it was just set"));
        }
        if is_stuck {
            turns.running = None;
            scheduler.pass_turn(turns);
        }
    }
}

/// The error at the time limit. `stuck` names the thread that keeps its turn, if one does.
fn out_of_time(limit: Duration, stuck: Option<String>) -> Error {
    let cause = match stuck {
        Some(thread) => format!(
            "The thread {thread} stays in the program's own code, and no other runs meanwhile. It \
             must not wait there for another worker, by a lock, a channel or a loop"
        ),
        None => "Its threads still run. If they are not in an endless loop, raise \
                 Simulation::time_limit"
            .to_owned(),
    };
    let message = format!("the simulation passed its time limit of {limit:?}. {cause}.");
    Error::new(ErrorKind::Failed, message)
}

/// Ends the process. The threads borrow from the caller, which therefore cannot go on without them.
fn exit(seed: u64, failure: &Error) -> ! {
    let text = format!(
        "rankwire: ending the process, since the simulation of seed {seed} has threads that do not \
         return. It failed: {failure:?}\n"
    );
    // A test's captured output would be lost with the process.
    let _ = io::stderr().write_all(text.as_bytes());
    process::exit(101)
}
