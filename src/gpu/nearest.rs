//! Which GPU a thread should use.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::sys::{cuda, sched, topology};

/// The GPUs that are equally near to a thread. Threads with equal ones take turns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Candidates {
    host: Vec<u8>,
    /// Each with its ordinal and its address on the bus, which tells what the ordinal means.
    gpus: Vec<(usize, String)>,
}

impl Candidates {
    pub fn of_this_thread() -> Result<Self> {
        let addresses: Vec<_> =
            (0..cuda::count()?).map(cuda::bus_address).collect::<Result<_>>()?;
        let theirs: Vec<_> = addresses.iter().map(|at| topology::zone_of_device(at)).collect();
        let cpus = topology::describe(&sched::allowed_cpus().unwrap_or_default());
        let ours: Vec<_> = cpus.iter().map(|cpu| cpu.zone).collect();
        let gpus = near(&theirs, &ours).into_iter().map(|gpu| (gpu, addresses[gpu].clone()));
        Ok(Self {
            host: rustix::system::uname().nodename().to_bytes().into(),
            gpus: gpus.collect(),
        })
    }

    /// The ordinal for a thread that comes after those with the candidates `earlier`.
    pub fn choose<'a>(&self, earlier: impl Iterator<Item = &'a Self>) -> usize {
        self.gpus[earlier.filter(|&other| other == self).count() % self.gpus.len()].0
    }
}

/// The GPUs in any of a thread's zones or, if there is none, all.
fn near(zones_of_gpus: &[Option<usize>], zones: &[usize]) -> Vec<usize> {
    let all = 0..zones_of_gpus.len();
    let is_local = |&gpu: &usize| zones_of_gpus[gpu].is_some_and(|zone| zones.contains(&zone));
    let local: Vec<_> = all.clone().filter(is_local).collect();
    if local.is_empty() { all.collect() } else { local }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The choices of threads that are each given by their host and zone.
    fn choices(zones_of_gpus: &[Option<usize>], threads: &[(u8, usize)]) -> Vec<usize> {
        let candidates = |&(host, zone): &(u8, usize)| Candidates {
            host: vec![host],
            gpus: near(zones_of_gpus, &[zone]).iter().map(|&gpu| (gpu, gpu.to_string())).collect(),
        };
        let all: Vec<_> = threads.iter().map(candidates).collect();
        (0..all.len()).map(|nth| all[nth].choose(all[..nth].iter())).collect()
    }

    #[test]
    fn each_thread_gets_a_gpu_of_its_zone_however_the_ranks_are_mapped() {
        let gpus = [Some(0), Some(0), Some(1), Some(1)];
        assert_eq!(choices(&gpus, &[(0, 0), (0, 0), (0, 1), (0, 1), (0, 1)]), [0, 1, 2, 3, 2]);
        assert_eq!(choices(&gpus, &[(0, 0), (0, 1), (0, 0), (0, 1)]), [0, 2, 1, 3]);
        assert_eq!(choices(&gpus, &[(0, 0), (1, 0), (0, 0), (1, 0)]), [0, 0, 1, 1]);
    }

    #[test]
    fn without_a_local_gpu_all_are_shared_out() {
        assert_eq!(choices(&[None, None], &[(0, 0), (0, 1), (0, 0)]), [0, 1, 0]);
        assert_eq!(choices(&[Some(0), Some(0)], &[(0, 1), (0, 1)]), [0, 1]);
    }
}
