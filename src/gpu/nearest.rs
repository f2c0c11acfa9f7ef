//! The choice of a thread's GPU, by NUMA zone.

use serde::{Deserialize, Serialize};

use super::device::Gpu;
use crate::error::Result;
use crate::sys::{cuda, process, sched, topology};

/// The GPUs that are equally near to a thread. Threads with the same candidates take them in turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Candidates {
    host: String,
    /// Each GPU's ordinal and bus address. Ranks may number their GPUs differently, and the address
    /// shows that.
    gpus: Vec<(usize, String)>,
}

impl Candidates {
    pub fn of_this_thread() -> Result<Self> {
        let addresses: Vec<_> = (0..Gpu::count()?).map(cuda::bus_address).collect::<Result<_>>()?;
        let gpu_zones: Vec<_> = addresses.iter().map(|at| topology::zone_of_device(at)).collect();
        let cpus = topology::describe(&sched::allowed_cpus().unwrap_or_default());
        let thread_zones: Vec<_> = cpus.iter().map(|cpu| cpu.zone).collect();
        let gpus = nearest_gpus(&gpu_zones, &thread_zones)
            .into_iter()
            .map(|gpu| (gpu, addresses[gpu].clone()));
        Ok(Self { host: process::host_name(), gpus: gpus.collect() })
    }

    /// Returns the ordinal of this thread's GPU, given the candidates of all `earlier` threads.
    pub fn choose<'a>(&self, earlier: impl Iterator<Item = &'a Self>) -> usize {
        self.gpus[earlier.filter(|&other| other == self).count() % self.gpus.len()].0
    }
}

/// Returns the GPUs in any of a thread's `zones`, or all GPUs if none is there.
fn nearest_gpus(gpu_zones: &[Option<usize>], zones: &[usize]) -> Vec<usize> {
    let all = 0..gpu_zones.len();
    let is_local = |&gpu: &usize| gpu_zones[gpu].is_some_and(|zone| zones.contains(&zone));
    let local: Vec<_> = all.clone().filter(is_local).collect();
    if local.is_empty() { all.collect() } else { local }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the GPU that each thread chooses. A thread is given as its host and its zone.
    fn choices(gpu_zones: &[Option<usize>], threads: &[(u8, usize)]) -> Vec<usize> {
        let candidates = |&(host, zone): &(u8, usize)| Candidates {
            host: host.to_string(),
            gpus: nearest_gpus(gpu_zones, &[zone])
                .iter()
                .map(|&gpu| (gpu, gpu.to_string()))
                .collect(),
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
