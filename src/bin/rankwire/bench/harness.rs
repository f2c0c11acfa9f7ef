//! Timing two sides in alternation.

use std::time::{Duration, Instant};

use rankwire::Worker;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::CommunicatorCollectives;

use super::mpi_side::{MpiSide, Round};
use super::ranks::{Ranks, Timer};
use super::{Measurement, Outcome, Output};

pub struct Bench<'a> {
    pub w: &'a Worker,
    /// Only the first worker of each rank may use it.
    pub world: &'a SimpleCommunicator,
    pub ranks: &'a Ranks,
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

/// Does so many steps of a side, and returns their seconds on the first worker.
pub type Timed<'a> = &'a mut dyn FnMut(u64) -> Outcome<f64>;

impl Bench<'_> {
    const SECONDS_PER_ROUND: f64 = 0.02;
    /// The rounds of sides that time themselves are shorter, since there are many of those.
    const SECONDS_PER_SHORT_ROUND: f64 = 0.005;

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
    fn speaks_mpi(&self) -> bool {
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

    /// Records a comparison with a peer other than MPI. The steps of both are single operations.
    pub fn compare(
        &self,
        name: &str,
        figure: Figure,
        ours: impl Fn(u64) -> Outcome,
        (peer, theirs): (&str, impl Fn(u64) -> Outcome),
    ) -> Outcome {
        let ours: Timed<'_> = &mut |steps| self.time(&ours, steps);
        let theirs: Timed<'_> = &mut |steps| self.time(&theirs, steps);
        self.record(self.alternate(
            name,
            peer,
            figure,
            Self::SECONDS_PER_ROUND,
            [(ours, 1), (theirs, 1)],
        )?);
        Ok(())
    }

    /// Records a comparison with MPI. The steps of both sides are single operations.
    pub fn compare_with_mpi(
        &self,
        name: &str,
        figure: Figure,
        ours: impl Fn(u64) -> Outcome,
        theirs: MpiSide,
    ) -> Outcome {
        let ours = Side { run: &ours, operations: 1 };
        self.record(self.measure_with_mpi(name, figure, ours, (theirs, 1))?);
        Ok(())
    }

    /// Times our side and MPI's in turn. A step of MPI's side has `operations` operations.
    pub fn measure_with_mpi(
        &self,
        name: &str,
        figure: Figure,
        ours: Side<'_>,
        theirs: (MpiSide, usize),
    ) -> Outcome<Measurement> {
        let timed: Timed<'_> = &mut |steps| self.time(ours.run, steps);
        self.alternate_with_mpi(
            name,
            figure,
            Self::SECONDS_PER_ROUND,
            (timed, ours.operations),
            theirs,
        )
    }

    /// As `measure_with_mpi`, for sides that time their single operations themselves.
    pub fn measure_self_timed(
        &self,
        name: &str,
        ours: Timed<'_>,
        theirs: MpiSide,
    ) -> Outcome<Measurement> {
        let seconds = Self::SECONDS_PER_SHORT_ROUND;
        self.alternate_with_mpi(name, Figure::Nanoseconds, seconds, (ours, 1), (theirs, 1))
    }

    fn alternate_with_mpi(
        &self,
        name: &str,
        figure: Figure,
        seconds_per_round: f64,
        ours: (Timed<'_>, usize),
        (theirs, operations): (MpiSide, usize),
    ) -> Outcome<Measurement> {
        let mut measurement = None;
        let mut body = |time: Timer<'_>| {
            let theirs: Timed<'_> = &mut |steps| {
                let seconds = time(Round { samples: 1, steps })?.pop();
                Ok(self.w.broadcast(0, seconds)?)
            };
            let sides = [(&mut *ours.0 as Timed<'_>, ours.1), (theirs, operations)];
            measurement = Some(self.alternate(name, "MPI", figure, seconds_per_round, sides)?);
            Ok(())
        };
        if self.speaks_mpi() {
            self.ranks.with_side(theirs, body)?;
        } else {
            body(&mut |_| Ok(Vec::new()))?;
        }
        Ok(measurement.expect("the body has run"))
    }

    /// Times our side and the peer's in turn. Each comes with the operations in one of its steps.
    fn alternate(
        &self,
        name: &str,
        peer: &str,
        figure: Figure,
        seconds_per_round: f64,
        mut sides: [(Timed<'_>, usize); 2],
    ) -> Outcome<Measurement> {
        let steps = [
            self.calibrate(sides[0].0, seconds_per_round)?,
            self.calibrate(sides[1].0, seconds_per_round)?,
        ];
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..self.rounds {
            for (((time, operations), steps), samples) in
                sides.iter_mut().zip(steps).zip(&mut samples)
            {
                let per_second = (steps * *operations as u64) as f64 / time(steps)?;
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
    fn calibrate(&self, time: Timed<'_>, seconds_per_round: f64) -> Outcome<u64> {
        /// A bound on two rounds, with what they leave untimed. On a crowded host, the barrier before
        /// an operation can take thousands of times as long as the operation.
        const MAX_WALL_TIME: Duration = Duration::from_millis(500);
        time(1)?;
        let mut steps = 1;
        loop {
            let start = Instant::now();
            let is_full = time(steps)?.min(time(steps)?) >= seconds_per_round / 1.5;
            if is_full || self.w.broadcast(0, Some(start.elapsed() > MAX_WALL_TIME))? {
                return Ok(steps);
            }
            steps *= 2;
        }
    }

    /// Seconds, as the first worker measured them.
    fn time(&self, run: &dyn Fn(u64) -> Outcome, steps: u64) -> Outcome<f64> {
        if self.speaks_mpi() {
            self.world.barrier();
        }
        if self.w.workers() > 1 {
            self.w.barrier()?;
        }
        let start = Instant::now();
        run(steps)?;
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
