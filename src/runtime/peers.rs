//! What the ranks tell each other first, and the checks that they belong to one job.

use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::lane::build_identity;
use crate::platform::bootstrap::Bootstrap;
use crate::platform::host::host_name;
use crate::platform::simulation;
use crate::sys::cgroup::CpuQuota;
use crate::sys::sched;

/// What every rank knows about one rank of the job.
#[derive(Serialize, Deserialize)]
pub(super) struct PeerInfo {
    pub host_name: String,
    /// The lowest rank on its host.
    pub host: usize,
    /// The CPUs that it may use.
    pub cpus: Vec<usize>,
    pub cpu_quota: Option<CpuQuota>,
    /// The settings that all ranks must agree on, each as `NAME=value`.
    settings: Vec<String>,
    /// Whether it asks for a summary, and for a timeline. Only rank 0's answers count.
    pub summary: bool,
    pub timeline: bool,
}

/// Checks that all ranks run the same build. Collective.
///
/// It must come first, and its message cannot change: two builds may not agree on later messages.
pub(super) fn check_builds(bootstrap: &dyn Bootstrap) -> Result<()> {
    let builds = bootstrap.all_gather(build_identity());
    match builds.iter().position(|&build| build != builds[0]) {
        None => Ok(()),
        Some(other) => Err(Error::startup(format!(
            "rank {other} runs a different build of the program than rank 0. Give all hosts the same executable."
        ))),
    }
}

/// Returns the information of every rank, or an error if their settings differ. Collective.
pub(super) fn gather(bootstrap: &dyn Bootstrap, settings: &Settings) -> Result<Vec<PeerInfo>> {
    let peers = bootstrap.all_gather(PeerInfo {
        host_name: host_name(),
        host: bootstrap.first_on_host(),
        cpus: sched::allowed_cpus().unwrap_or_default(),
        cpu_quota: (!simulation::is_active()).then(CpuQuota::own).flatten(),
        settings: settings.shared(),
        summary: settings.summary,
        timeline: settings.timeline.is_some(),
    });
    for (rank, other) in peers.iter().enumerate() {
        if let Some((first, theirs)) =
            peers[0].settings.iter().zip(&other.settings).find(|(a, b)| a != b)
        {
            let message = format!(
                "rank 0 has {first}, but rank {rank} on {} has {theirs}. All ranks must agree on it: \
                 Open MPI passes a variable to other hosts only with mpirun -x NAME.",
                other.host_name,
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
    }
    Ok(peers)
}
