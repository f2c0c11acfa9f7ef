//! The `rankwire` command.

mod bench;
mod check;
mod info;

use std::process::ExitCode;

use clap::Parser;

/// Tools for rankwire, the library for remote calls between the threads of an mpirun job.
#[derive(Parser)]
#[command(name = "rankwire", version)]
enum Command {
    /// Shows and tests the set-up, alone or under mpirun, and gives the cure for each problem
    Info(info::Options),
    /// Measures workloads beside plain MPI: `mpirun -n 2 rankwire bench`
    Bench(bench::Options),
    /// Tests rankwire on a cluster, and writes one report to send back: `mpirun -n 4 rankwire check`
    Check(check::Options),
}

type Outcome<T = ()> = Result<T, rankwire::BoxError>;

fn main() -> ExitCode {
    rankwire::internals::prepare_mpi();
    let outcome = match Command::parse() {
        Command::Info(options) => info::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Check(options) => check::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rankwire: {error}");
            ExitCode::FAILURE
        }
    }
}
