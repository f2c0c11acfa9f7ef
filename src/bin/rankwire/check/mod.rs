//! `rankwire check`: the set-up, workloads that check their own results, and benchmarks, in one report.
//!
//! The report has a JSON object on each line. Each is written at once, so a job that dies leaves the
//! steps up to its last.

mod workloads;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, Root};
use rankwire::mpi::{self, Threading};
use rankwire::{Config, Connect, Runtime};
use serde_json::json;

use crate::info::{self, Warnings, steps};
use crate::{Outcome, bench};

/// How long a step may make no progress, so that a hang ends with a stall report.
const STALL_LIMIT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Options {
    /// The file to write, on the first rank's host. It must not exist
    #[arg(long, value_name = "FILE", default_value = "rankwire-check.jsonl")]
    report: PathBuf,

    /// How often each workload, and each side of a benchmark, runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

/// The report's file. Only rank 0 has one.
struct Report(Option<File>);

impl Report {
    /// Collective.
    fn create(world: &SimpleCommunicator, options: &Options) -> Outcome<Self> {
        let file = (world.rank() == 0).then(|| File::create_new(&options.report)).transpose();
        let mut is_open = file.is_ok();
        world.process_at_rank(0).broadcast_into(&mut is_open);
        let path = options.report.display();
        match file {
            Err(error) => {
                Err(format!("cannot create {path}: {error}. Name another with --report").into())
            }
            Ok(_) if !is_open => Err(format!("rank 0 cannot create {path}").into()),
            Ok(file) => Ok(Self(file)),
        }
    }

    fn write(&self, line: &str) {
        if let Some(Err(error)) =
            self.0.as_ref().map(|mut it| it.write_all(format!("{line}\n").as_bytes()))
        {
            eprintln!("rankwire: cannot write the report: {error}");
            SimpleCommunicator::world().abort(1);
        }
    }

    /// Says that a step begins, in the report and to the user.
    fn begin(&self, step: &str) {
        self.write(&json!({ "begin": step }).to_string());
        if self.0.is_some() {
            eprintln!("rankwire check: {step}");
        }
    }
}

pub fn run(options: &Options) -> Outcome {
    let (universe, _) =
        mpi::initialize_with_threading(Threading::Multiple).ok_or("MPI was already initialised")?;
    let world = universe.world();
    if world.size() < 2 {
        return Err(
            "a check needs two ranks, best on two hosts: `mpirun -n 2 rankwire check`".into()
        );
    }
    let report = Arc::new(Report::create(&world, options)?);
    let log = report.clone();
    let warnings = Warnings::collect(move |text| log.write(&json!({ "log": text }).to_string()))?;

    let outcome = run_steps(&world, options.rounds, &report, &warnings);
    let error = outcome.as_ref().err().map(ToString::to_string);
    report.write(&json!({ "passed": outcome.is_ok(), "error": error }).to_string());
    if world.rank() == 0 {
        let verdict = if outcome.is_ok() { "passed" } else { "FAILED" };
        eprintln!("rankwire check: {verdict}. The report is {}", options.report.display());
    }
    outcome
}

fn run_steps(
    world: &SimpleCommunicator,
    rounds: u32,
    report: &Report,
    warnings: &Warnings,
) -> Outcome {
    let config = Config::new().stall_limit(STALL_LIMIT);
    report.begin("info");
    report.write(&json!({ "info": info::survey(world, config.clone(), warnings)? }).to_string());

    for (connect, config) in
        [("as set", config.clone()), ("on first use", config.clone().connect(Connect::FirstUse))]
    {
        let mut runtime = Runtime::with_communicator(world, config)?;
        for (name, workload) in workloads::ALL {
            let (step, start) = (format!("{name}, connecting {connect}"), Instant::now());
            report.begin(&step);
            let wrong = runtime.run(|w| {
                let wrong =
                    (0..rounds).map(|round| workload(w, round.into())).sum::<Outcome<u64>>()?;
                Ok(w.all_reduce(wrong, |a, b| a + b)?)
            })?[0];
            let seconds = start.elapsed().as_secs_f64();
            report.write(&json!({ "check": step, "wrong": wrong, "seconds": seconds }).to_string());
            if wrong > 0 {
                return Err(format!("{wrong} results were wrong in: {step}").into());
            }
        }
        runtime.finish()?;
    }

    report.begin("benchmarks");
    bench::run_for_check(world, &config, rounds, &|line| report.write(line))
}
