//! The `rankwire` command.

mod bench;

use std::process::ExitCode;

use clap::Parser;

/// Tools for rankwire, the library for remote calls between the threads of an mpirun job.
#[derive(Parser)]
#[command(name = "rankwire", version)]
enum Command {
    /// Measures workloads between the first and the last rank: `mpirun -n 2 rankwire bench`
    Bench(bench::Options),
}

fn main() -> ExitCode {
    let Command::Bench(options) = Command::parse();
    match bench::run(&options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rankwire: {error}");
            ExitCode::FAILURE
        }
    }
}
