//! MPI's side, as a C program calls it. The safe bindings cannot reduce in place.
#![expect(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;

use rankwire::mpi::collective::SystemOperation;
use rankwire::mpi::raw::AsRaw;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives, Equivalence};
use rankwire::mpi::{environment, ffi};

use super::case::{Arrays, Case, Operation, ROOT};
use crate::Outcome;
use crate::bench::mpi_side::SelfTimedBody;

pub fn mpi_collective(world: &SimpleCommunicator, case: Case, body: SelfTimedBody<'_>) -> Outcome {
    let mut arrays = Arrays::new(case, world.rank() as usize, world.size() as usize);
    let layouts = [&arrays.counts, &arrays.own_counts].map(|counts| Layout::new(counts));
    let in_place = in_place()?;
    operate(world, case, &mut arrays, &layouts, in_place);
    arrays.check()?;
    body(&mut |steps| {
        let synchronize = || {
            world.barrier();
            Ok(())
        };
        let own = case.time(steps, synchronize, || {
            operate(world, case, &mut arrays, &layouts, in_place);
            Ok(())
        })?;
        let mut slowest = 0.0;
        world.all_reduce_into(&own, &mut slowest, SystemOperation::max());
        Ok(Some(slowest))
    })
}

/// The counts of an array's parts, and where each begins.
struct Layout {
    counts: Vec<c_int>,
    starts: Vec<c_int>,
}

impl Layout {
    fn new(counts: &[usize]) -> Self {
        let counts: Vec<_> = counts.iter().map(|&count| count as c_int).collect();
        let starts = (0..counts.len()).map(|nth| counts[..nth].iter().sum()).collect();
        Self { counts, starts }
    }
}

/// Returns `MPI_IN_PLACE`, which the bindings lack. It is a constant of each family's `mpi.h`.
fn in_place() -> Outcome<*const c_void> {
    let library = environment::library_version()?;
    if library.contains("Open MPI") {
        Ok(ptr::without_provenance(1))
    } else if ["MPICH", "MVAPICH", "Intel"].iter().any(|name| library.contains(name)) {
        Ok(ptr::without_provenance(usize::MAX))
    } else {
        Err(format!("`collectives` needs Open MPI or a relative of MPICH, not {library}").into())
    }
}

fn operate(
    world: &SimpleCommunicator,
    case: Case,
    arrays: &mut Arrays,
    [layout, own_layout]: &[Layout; 2],
    in_place: *const c_void,
) {
    use Operation::*;
    use ffi::*;
    let (from, into) = (arrays.input.as_ptr().cast(), arrays.output.as_mut_ptr().cast::<c_void>());
    let (item, sum) = (f32::equivalent_datatype().as_raw(), SystemOperation::sum().as_raw());
    let (len, root, all) = (own_layout.counts[0], ROOT as c_int, world.as_raw());
    let (counts, starts) = (layout.counts.as_ptr(), layout.starts.as_ptr());
    let (own_counts, own_starts) = (own_layout.counts.as_ptr(), own_layout.starts.as_ptr());
    // SAFETY: `Arrays::new` has given the arrays the lengths that the case's counts imply. If a call
    // fails, MPI ends the job.
    unsafe {
        match (case.operation, case.is_uneven) {
            (AllReduce, _) => MPI_Allreduce(in_place, into, len, item, sum, all),
            (Reduce, _) if world.rank() == root => {
                MPI_Reduce(in_place, into, len, item, sum, root, all)
            }
            (Reduce, _) => MPI_Reduce(into, ptr::null_mut(), len, item, sum, root, all),
            (ReduceScatter, false) => MPI_Reduce_scatter_block(from, into, len, item, sum, all),
            (ReduceScatter, true) => MPI_Reduce_scatter(from, into, counts, item, sum, all),
            (Broadcast, _) => MPI_Bcast(into, len, item, root, all),
            (Gather, false) => MPI_Gather(from, len, item, into, len, item, root, all),
            (Gather, true) => MPI_Gatherv(from, len, item, into, counts, starts, item, root, all),
            (AllGather, false) => MPI_Allgather(from, len, item, into, len, item, all),
            (AllGather, true) => MPI_Allgatherv(from, len, item, into, counts, starts, item, all),
            (Scatter, false) => MPI_Scatter(from, len, item, into, len, item, root, all),
            (Scatter, true) => MPI_Scatterv(from, counts, starts, item, into, len, item, root, all),
            (AllToAll, false) => MPI_Alltoall(from, len, item, into, len, item, all),
            (AllToAll, true) => {
                MPI_Alltoallv(from, counts, starts, item, into, own_counts, own_starts, item, all)
            }
        };
    }
}
