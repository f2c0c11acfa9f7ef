//! Timing two sides in alternation.

use std::time::Instant;

use rankwire::Worker;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::CommunicatorCollectives;

use super::{Measurement, Outcome, Output};

pub struct Bench<'a> {
    pub w: &'a Worker,
    /// Only the first worker of each rank may use it.
    pub world: SimpleCommunicator,
    pub rounds: u32,
    pub output: &'a Output<'a>,
}

/// How a comparison is shown.
#[derive(Clone, Copy)]
pub enum Figure {
    Nanoseconds,
    MillionsPerSecond,
    /// Of operations that each move so many bytes.
    GigabytesPerSecond(usize),
}

/// Does as many steps as it is told, on all workers together, each of so many operations.
pub struct Side<'a> {
    pub run: &'a dyn Fn(u64) -> Outcome,
    pub operations: usize,
}

impl Bench<'_> {
    const SECONDS_PER_ROUND: f64 = 0.02;

    /// The worker that calls.
    pub fn is_first(&self) -> bool {
        self.w.id() == 0
    }

    /// The id of the worker that is called. With one worker in each rank, it is its rank too.
    pub fn last(&self) -> usize {
        self.w.size() - 1
    }

    pub fn is_last(&self) -> bool {
        self.w.id() == self.last()
    }

    /// Whether this worker does its rank's part of MPI's side.
    pub fn speaks_mpi(&self) -> bool {
        self.w.index() == 0
    }

    pub fn print(&self, name: &str, text: std::fmt::Arguments<'_>) {
        if self.is_first() {
            self.output.note(name, &text.to_string());
        }
    }

    pub fn record(&self, measurement: Measurement) {
        if self.is_first() {
            self.output.record(measurement);
        }
    }

    /// Records a comparison of two sides whose steps are single operations.
    pub fn compare(
        &self,
        name: &str,
        figure: Figure,
        ours: impl Fn(u64) -> Outcome,
        (peer, theirs): (&str, impl Fn(u64) -> Outcome),
    ) -> Outcome {
        let sides = [Side { run: &ours, operations: 1 }, Side { run: &theirs, operations: 1 }];
        self.measure(name, peer, figure, sides).map(|measurement| self.record(measurement))
    }

    /// Times our side and the peer's in turn.
    pub fn measure(
        &self,
        name: &str,
        peer: &str,
        figure: Figure,
        sides: [Side<'_>; 2],
    ) -> Outcome<Measurement> {
        let steps = [self.calibrate(&sides[0])?, self.calibrate(&sides[1])?];
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..self.rounds {
            for ((side, steps), samples) in sides.iter().zip(steps).zip(&mut samples) {
                let per_second =
                    (steps * side.operations as u64) as f64 / self.time(side, steps)?;
                samples.push(match figure {
                    Figure::Nanoseconds => 1e9 / per_second,
                    Figure::MillionsPerSecond => per_second / 1e6,
                    Figure::GigabytesPerSecond(bytes) => per_second * bytes as f64 / 1e9,
                });
            }
        }
        let unit = match figure {
            Figure::Nanoseconds => "ns",
            Figure::MillionsPerSecond => "M/s",
            Figure::GigabytesPerSecond(_) => "GB/s",
        };
        Ok(Measurement::paired(name, unit, peer, samples))
    }

    /// Warms a side up, and finds how many steps fill a round.
    fn calibrate(&self, side: &Side<'_>) -> Outcome<u64> {
        (side.run)(1)?;
        let mut steps = 1;
        while self.time(side, steps)?.min(self.time(side, steps)?) < Self::SECONDS_PER_ROUND / 1.5 {
            steps *= 2;
        }
        Ok(steps)
    }

    /// Seconds, as the first worker measured them.
    fn time(&self, side: &Side<'_>, steps: u64) -> Outcome<f64> {
        if self.speaks_mpi() {
            self.world.barrier();
        }
        if self.w.workers() > 1 {
            self.w.barrier()?;
        }
        let start = Instant::now();
        (side.run)(steps)?;
        let seconds = start.elapsed().as_secs_f64();
        // A rank that has received everything may still owe an acknowledgement, which MPI sends
        // only from inside one of its calls.
        if self.speaks_mpi() {
            self.world.barrier();
        }
        Ok(self.w.broadcast(0, Some(seconds))?)
    }
}

pub fn check(what: &str, got: u64, expected: u64) -> Outcome {
    if got == expected { Ok(()) } else { Err(format!("{what} gave {got}, not {expected}").into()) }
}
