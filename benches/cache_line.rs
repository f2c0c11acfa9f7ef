//! Prints the nanoseconds that a word takes from one CPU to another and back, which no call can
//! beat: `cache-line FIRST_CPU SECOND_CPU`.

use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{env, hint, thread};

use rustix::thread::{CpuSet, sched_setaffinity};

const TRIPS: u64 = 1_000_000;

/// A word in a pair of cache lines of its own, since the prefetcher fetches lines in pairs.
#[repr(align(128))]
struct Line(AtomicU64);

// Relaxed, all: the word is the whole message.
impl Line {
    fn send(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    fn expect(&self, value: u64) {
        while self.0.load(Ordering::Relaxed) != value {
            hint::spin_loop();
        }
    }
}

fn pin(cpu: usize) -> Result<(), String> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    sched_setaffinity(None, &cpus).map_err(|error| format!("cannot run on CPU {cpu}: {error}"))
}

fn main() -> Result<(), Box<dyn Error>> {
    static THERE: Line = Line(AtomicU64::new(0));
    static BACK: Line = Line(AtomicU64::new(0));

    let cpus: Result<Vec<usize>, _> = env::args().skip(1).map(|cpu| cpu.parse()).collect();
    let (first, second) = match cpus.as_deref() {
        Ok(&[first, second]) if first != second && first.max(second) < CpuSet::MAX_CPU => {
            (first, second)
        }
        _ => return Err("give the numbers of two different CPUs".into()),
    };
    // A new thread inherits its parent's CPU.
    pin(second)?;
    thread::spawn(|| {
        for trip in 1..=TRIPS {
            THERE.expect(trip);
            BACK.send(trip);
        }
    });
    pin(first)?;
    let start = Instant::now();
    for trip in 1..=TRIPS {
        THERE.send(trip);
        BACK.expect(trip);
    }
    println!("{:.1}", start.elapsed().as_nanos() as f64 / TRIPS as f64);
    Ok(())
}
