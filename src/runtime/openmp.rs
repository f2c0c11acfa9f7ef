//! The warning for ranks that an OpenMP library has confined to a few CPUs.
//!
//! If a binding is asked for, libgomp binds the main thread to the first OpenMP place as it loads.
//! The rank then seems to have only that place, which is the same one for all unbound ranks.

use crate::log::report;
use crate::platform::bootstrap::Bootstrap;
use crate::sys::process::host_name;
use crate::sys::{sched, topology};

/// Warns, on one rank, if OpenMP seems to have confined it. `workers` is the number of workers on this
/// host that share the CPUs `allowed`. Collective.
pub(super) fn warn_of_binding(bootstrap: &dyn Bootstrap, workers: usize, allowed: &[usize]) {
    let cores = || topology::describe(allowed).chunk_by(|a, b| a.core == b.core).count();
    let is_confined = || sched::parents_cpus().map_or(true, |cpus| cpus.len() > allowed.len());
    let cause = binding_variable().filter(|_| workers > cores() && is_confined());
    let first = bootstrap.all_gather(cause.is_some()).iter().position(|&has_cause| has_cause);
    if let Some(cause) = cause.filter(|_| first == Some(bootstrap.rank())) {
        report!(
            warn,
            "{workers} workers on {} share the CPUs {allowed:?}. With {cause}, an OpenMP library \
             binds the main thread to its first place as it loads, and the workers get only that \
             place. Set OMP_PROC_BIND=false.",
            host_name(),
        );
    }
}

/// The variable that asks OpenMP to bind threads, as `NAME=value`.
fn binding_variable() -> Option<String> {
    let read = |name| Some((name, std::env::var(name).ok().filter(|value| !value.is_empty())?));
    // `OMP_PROC_BIND=false` overrules the others.
    let (name, value) =
        ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"].into_iter().find_map(read)?;
    (!value.trim().eq_ignore_ascii_case("false")).then(|| format!("{name}={value}"))
}
