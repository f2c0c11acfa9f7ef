//! Letting Open MPI start in a process that no launcher started.
//!
//! Open MPI 4 forks the daemon `orted` for such a process, and aborts it if the daemon is missing or
//! finds neither `ssh` nor `rsh`. One variable makes it do without, at the cost of `MPI_Comm_spawn`.

use std::env;
use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

const ISOLATED: &CStr = c"OMPI_MCA_ess_singleton_isolated=1";

/// The variables that show, if one is set, that a launcher or the user has chosen how MPI starts.
const LAUNCH_VARIABLES: [&str; 9] = [
    "OMPI_COMM_WORLD_SIZE",
    "PMIX_RANK",
    "PMI_RANK",
    "OMPI_MCA_ess_singleton_isolated",
    "OMPI_MCA_ess_singleton_server",
    "OMPI_MCA_orte_server",
    "OMPI_MCA_plm",
    "OMPI_MCA_plm_rsh_agent",
    "OMPI_MCA_orte_rsh_agent",
];

/// Tells Open MPI to start no daemon where that could not work. Call it before MPI is initialised.
pub fn prepare_mpi() {
    let has_daemon = || is_on_path("orted") && (is_on_path("ssh") || is_on_path("rsh"));
    if !mpi::environment::is_initialized()
        && LAUNCH_VARIABLES.iter().all(|name| env::var_os(name).is_none())
        && !has_daemon()
    {
        add_variable(ISOLATED);
    }
}

fn is_on_path(program: &str) -> bool {
    let may_run = |path| rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| may_run(dir.join(program)))
}

/// Adds `NAME=value` to the environment, by pointing `environ` at a longer copy.
///
/// `setenv` may free the array that another thread's `getenv` is reading. Here both arrays stay.
fn add_variable(entry: &'static CStr) {
    unsafe extern "C" {
        static mut environ: *mut *const c_char;
    }
    // SAFETY: `environ` is an aligned pointer that lives as long as the process. A thread that calls
    // `setenv` must already make sure that no other uses the environment, so the rest only read it.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    // Acquire and Release: whoever finds an array must also find its entries.
    let old = current.load(Ordering::Acquire);
    // SAFETY: unless `clearenv` has made it null, the array ends with a null entry, the last one read.
    let at = |nth| (!old.is_null()).then(|| unsafe { *old.add(nth) }).filter(|at| !at.is_null());
    let new: Vec<_> = (0..).map_while(at).chain([entry.as_ptr(), ptr::null()]).collect();
    current.store(new.leak().as_mut_ptr(), Ordering::Release);
}
