//! Sharing GPUs out among workers: the least loaded first, and then the nearest.
//!
//! A GPU is known by its UUID. Ordinals, host names and bus addresses may all differ between ranks
//! that see the same GPU, as they do with a container for each rank.

use serde::{Deserialize, Serialize};

use super::device::Gpu;
use crate::error::Result;
use crate::platform::random::HashMap;
use crate::sys::topology::{self, ZoneDistances};
use crate::sys::{cuda, sched};

/// The GPUs that a worker can use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Candidates {
    rank: usize,
    gpus: Vec<Candidate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Candidate {
    ordinal: usize,
    uuid: u128,
    /// From the nearest of the worker's zones.
    distance: u32,
}

impl Candidates {
    /// Lists the usable GPUs. If there is none, the error says why.
    pub fn of_this_thread(rank: usize) -> Result<Self> {
        let described: Vec<_> = (0..Gpu::count()?).map(cuda::describe).collect();
        let cpus = topology::describe(&sched::allowed_cpus().unwrap_or_default());
        let distances = ZoneDistances::read();
        let distance_to = |zone| cpus.iter().map(|cpu| distances.between(cpu.zone, zone)).min();
        let usable = described.iter().enumerate().filter_map(|(ordinal, gpu)| {
            let gpu = gpu.as_ref().ok()?;
            let distance = gpu.zone.and_then(distance_to).unwrap_or(u32::MAX);
            Some(Candidate { ordinal, uuid: gpu.uuid, distance })
        });
        let gpus: Vec<_> = usable.collect();
        match described.into_iter().find_map(Result::err) {
            Some(error) if gpus.is_empty() => Err(error),
            _ => Ok(Self { rank, gpus }),
        }
    }
}

/// Returns the ordinal of each worker's GPU, or `None` for a worker without candidates.
///
/// It goes in rounds, in each of which a GPU takes one more worker. Workers with fewer candidates
/// choose first. The alike workers of a rank choose in turn, so that each round repeats the one
/// before, and a rank opens few GPUs. Within that, the nearest pairs are matched first.
pub(crate) fn assign(workers: &[Candidates]) -> Vec<Option<usize>> {
    let mut alike = HashMap::<&Candidates, usize>::default();
    let mut pairs = Vec::new();
    for (id, worker) in workers.iter().enumerate() {
        let turn = *alike.entry(worker).and_modify(|turn| *turn += 1).or_default();
        let pair =
            |gpu: &Candidate| (worker.gpus.len(), turn, gpu.distance, id, gpu.ordinal, gpu.uuid);
        pairs.extend(worker.gpus.iter().map(pair));
    }
    pairs.sort_unstable();

    let mut assigned = vec![None; workers.len()];
    let mut loads = HashMap::<u128, usize>::default();
    let mut round = 0;
    while !pairs.is_empty() {
        round += 1;
        for &(.., id, ordinal, uuid) in &pairs {
            let load = loads.entry(uuid).or_default();
            if assigned[id].is_none() && *load < round {
                assigned[id] = Some(ordinal);
                *load += 1;
            }
        }
        pairs.retain(|&(.., id, _, _)| assigned[id].is_none());
    }
    assigned
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A worker that sees the `visible` ones of GPUs in `gpu_zones`. A socket has four zones.
    fn worker(rank: usize, zone: usize, gpu_zones: &[usize], visible: &[usize]) -> Candidates {
        let candidate = |(ordinal, &gpu): (usize, &usize)| {
            let distance = match gpu_zones[gpu] {
                its if its == zone => 10,
                its if its / 4 == zone / 4 => 12,
                _ => 32,
            };
            Candidate { ordinal, uuid: gpu as u128, distance }
        };
        Candidates { rank, gpus: visible.iter().enumerate().map(candidate).collect() }
    }

    /// Returns the GPU of each worker, by its number on the machine.
    fn chosen(workers: &[Candidates]) -> Vec<usize> {
        let pairs = workers.iter().zip(assign(workers));
        pairs.map(|(worker, ordinal)| worker.gpus[ordinal.unwrap()].uuid as usize).collect()
    }

    /// The same, for workers that see all GPUs, and are given as their ranks and zones.
    fn on_machine(
        gpu_zones: &[usize],
        workers: impl Iterator<Item = (usize, usize)>,
    ) -> Vec<usize> {
        let all = Vec::from_iter(0..gpu_zones.len());
        chosen(&Vec::from_iter(workers.map(|(rank, zone)| worker(rank, zone, gpu_zones, &all))))
    }

    const FOUR_OF_EIGHT_ZONES: [usize; 8] = [3, 3, 1, 1, 7, 7, 5, 5];

    #[test]
    fn eight_gpus_in_four_of_eight_zones_get_a_worker_of_their_zone_or_socket() {
        let expected = [1, 2, 3, 0, 5, 6, 7, 4];
        assert_eq!(on_machine(&FOUR_OF_EIGHT_ZONES, (0..8).map(|it| (it, it))), expected);
        assert_eq!(on_machine(&FOUR_OF_EIGHT_ZONES, (0..8).map(|it| (0, it))), expected);
    }

    #[test]
    fn eight_ranks_on_one_socket_use_all_gpus_and_four_use_their_own() {
        let sockets = [0, 0, 0, 0, 4, 4, 4, 4];
        assert_eq!(on_machine(&sockets, (0..8).map(|it| (it, 4))), [4, 5, 6, 7, 0, 1, 2, 3]);
        assert_eq!(on_machine(&sockets, (0..4).map(|it| (it, 4))), [4, 5, 6, 7]);
    }

    #[test]
    fn more_ranks_than_gpus_load_them_evenly() {
        assert_eq!(on_machine(&[0, 4], (0..6).map(|it| (it, it / 3 * 4))), [0, 0, 0, 1, 1, 1]);
        assert_eq!(on_machine(&[0, 4], (0..5).map(|it| (it, 0))), [0, 1, 0, 1, 0]);
    }

    #[test]
    fn with_a_rank_for_each_gpu_its_workers_share_it() {
        let gpus = on_machine(&FOUR_OF_EIGHT_ZONES, (0..8 * 15).map(|id| (id / 15, id / 15)));
        assert_eq!(gpus, [1, 2, 3, 0, 5, 6, 7, 4].map(|gpu| [gpu; 15]).concat());
    }

    #[test]
    fn containers_may_see_any_gpus_in_any_order() {
        let seeing = |lists: &[&[usize]]| {
            let workers = lists.iter().enumerate().map(|(rank, it)| worker(rank, 0, &[0; 4], it));
            chosen(&Vec::from_iter(workers))
        };
        assert_eq!(seeing(&[&[2], &[0], &[3], &[1]]), [2, 0, 3, 1]);
        assert_eq!(seeing(&[&[0, 1], &[1, 0], &[1, 0], &[0, 1]]), [0, 1, 1, 0]);
        assert_eq!(seeing(&[&[0, 1], &[0]]), [1, 0]);
        // Two hosts, whose ranks alternate.
        assert_eq!(seeing(&[&[0, 1], &[2, 3], &[0, 1], &[2, 3]]), [0, 2, 1, 3]);
        assert_eq!(assign(&[Candidates::default(), worker(1, 0, &[0], &[0])]), [None, Some(0)]);
    }
}
