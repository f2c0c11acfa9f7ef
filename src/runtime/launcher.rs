//! The warning for a task that its launcher started with others, and that MPI leaves on its own.

use std::env;

use crate::log::report;

/// The variables in which launchers give the number of tasks, and a task's own number.
const LAUNCHERS: [[&str; 2]; 3] = [
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
    ["PMI_SIZE", "PMI_RANK"],
    // SLURM_NTASKS would also be set in a batch script, which is one process.
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"],
];

/// Warns, in the launcher's first task, if there are several although MPI's world has one rank.
///
/// It is no error, since a launcher may also start independent copies on purpose.
pub(super) fn warn_of_lone_rank() {
    let number = |name| env::var(name).ok()?.parse::<usize>().ok();
    let nearest =
        LAUNCHERS.iter().find_map(|&[size, rank]| Some((size, number(size)?, number(rank)?)));
    if let Some((variable, tasks @ 2.., 0)) = nearest {
        report!(
            warn,
            "the launcher has started {tasks} tasks ({variable}), but MPI makes each a job of one rank. \
             Use the mpirun of the MPI that the program was built with. With srun, name that MPI's plugin: \
             --mpi=pmix for Open MPI, pmi2 for MPICH or Intel MPI, cray_shasta for Cray MPICH."
        );
    }
}
