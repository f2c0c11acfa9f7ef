//! An MPI program that uses rankwire for its one irregular phase:
//! `mpirun -n 3 target/release/examples/inside_mpi`

use rankwire::mpi::collective::SystemOperation;
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives, Root};
use rankwire::mpi::{self, Threading};
use rankwire::{BoxError, Config, Runtime, State, Worker};

/// Follows a Collatz sequence down to 1. Each step is taken by the rank that owns its number.
fn visit(w: &Worker, steps: &mut u64, (number, counter): (u64, State<u64>)) {
    if number > 1 {
        *steps += 1;
        let next = collatz(number);
        counter.send(w, next as usize % w.size(), visit, (next, counter));
    }
}

fn collatz(number: u64) -> u64 {
    if number.is_multiple_of(2) { number / 2 } else { 3 * number + 1 }
}

fn main() -> Result<(), BoxError> {
    // Only the MPI transport needs this level. Shared memory and verbs work with any.
    let (universe, _) =
        mpi::initialize_with_threading(Threading::Multiple).ok_or("MPI is in use")?;
    let world = universe.world();

    // Plain MPI.
    let mut limit: u64 = if world.rank() == 0 { 1000 } else { 0 };
    world.process_at_rank(0).broadcast_into(&mut limit);

    // Calls, on the program's own thread. The phase ends when no call is left anywhere.
    let runtime = Runtime::with_communicator(&world, Config::new().workers(1))?;
    let steps_here = runtime.attach(0, |w| {
        let counter = w.state(0u64)?;
        for number in (1..=limit).skip(w.id()).step_by(w.size()) {
            counter.send(w, number as usize % w.size(), visit, (number, counter));
        }
        Ok(counter.into_inner(w)?)
    })?;
    runtime.finish()?;

    // Plain MPI again.
    let mut steps = 0u64;
    world.all_reduce_into(&steps_here, &mut steps, SystemOperation::sum());
    let length = |start| {
        std::iter::successors(Some(start), |&n| Some(collatz(n))).take_while(|&n| n > 1).count()
    };
    let expected = (1..=limit).map(length).sum::<usize>() as u64;
    if steps != expected {
        return Err(format!("the ranks took {steps} steps, but one alone takes {expected}").into());
    }
    if world.rank() == 0 {
        println!("the Collatz sequences of 1 to {limit} take {steps} steps");
    }
    Ok(())
}
