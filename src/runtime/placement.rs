//! Sharing a host's CPUs among its ranks, and a rank's among its threads.

use crate::sys::topology::Cpu;

/// Where one thread runs, and where its memory lies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Spot {
    /// Empty if the thread is not pinned.
    pub cpus: Vec<usize>,
    pub zone: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Placement {
    pub workers: Vec<Spot>,
    /// One for each service thread. The first is also for the rank's other threads.
    pub services: Vec<Spot>,
    /// Workers outnumber the CPUs that they share.
    pub crowded: bool,
    /// Every service thread has a CPU that no other thread of the rank has.
    pub services_are_alone: bool,
}

impl Placement {
    /// Leaves everything to the scheduler.
    pub fn unpinned(workers: usize, services: usize, sharing_ranks: usize, cpus: usize) -> Self {
        Self {
            workers: vec![Spot::default(); workers],
            services: vec![Spot::default(); services],
            crowded: sharing_ranks * workers > cpus,
            services_are_alone: sharing_ranks * (workers + services) <= cpus,
        }
    }

    /// `cpus` are in topological order, and this rank is the `turn`th of `sharing_ranks` that may
    /// use them.
    pub fn pinned(
        workers: usize,
        services: usize,
        cpus: &[Cpu],
        turn: usize,
        sharing_ranks: usize,
    ) -> Self {
        if sharing_ranks * workers > cpus.len() {
            // With too few CPUs, the scheduler balances better. A thread only keeps to its zone.
            let spot = |nth: usize, of: usize| {
                in_zone(cpus, cpus[(turn * of + nth) * cpus.len() / (sharing_ranks * of)].zone)
            };
            return Self {
                workers: (0..workers).map(|nth| spot(nth, workers)).collect(),
                services: (0..services).map(|nth| spot(nth, services)).collect(),
                crowded: true,
                services_are_alone: false,
            };
        }
        let cores: Vec<_> = cpus.chunk_by(|a, b| a.core == b.core).collect();
        let share: Vec<Cpu> = if sharing_ranks * workers <= cores.len() {
            part(&cores, turn, sharing_ranks).concat()
        } else {
            part(cpus, turn, sharing_ranks).to_vec()
        };
        let firsts: Vec<_> = share.chunk_by(|a, b| a.core == b.core).map(|core| core[0]).collect();
        let candidates = if workers <= firsts.len() { &firsts } else { &share };
        let taken: Vec<_> = (0..workers).map(|nth| part(candidates, nth, workers)[0]).collect();

        // Service threads get whole spare cores if there are enough, and else any spare CPUs.
        let spare_by = |key: fn(&Cpu) -> usize| -> Vec<Cpu> {
            share
                .iter()
                .filter(|cpu| !taken.iter().any(|worker| key(worker) == key(cpu)))
                .copied()
                .collect()
        };
        let spare = [spare_by(|cpu| cpu.core), spare_by(|cpu| cpu.id)]
            .into_iter()
            .find(|spare| spare.len() >= services);
        let service = |nth| match &spare {
            Some(spare) => in_zone(part(spare, nth, services), part(spare, nth, services)[0].zone),
            None => in_zone(&share, share[nth * share.len() / services].zone),
        };
        Self {
            workers: taken
                .iter()
                .map(|cpu| Spot { cpus: vec![cpu.id], zone: Some(cpu.zone) })
                .collect(),
            services: (0..services).map(service).collect(),
            crowded: false,
            services_are_alone: spare.is_some(),
        }
    }

    /// The spots of the threads that have lanes, by index.
    pub fn callable(&self) -> impl Iterator<Item = &Spot> {
        self.workers.iter().chain([&self.services[0]; 2])
    }
}

/// The `nth` of `parts` nearly equal parts.
fn part<T>(items: &[T], nth: usize, parts: usize) -> &[T] {
    &items[nth * items.len() / parts..(nth + 1) * items.len() / parts]
}

fn in_zone(cpus: &[Cpu], zone: usize) -> Spot {
    Spot {
        cpus: cpus.iter().filter(|cpu| cpu.zone == zone).map(|cpu| cpu.id).collect(),
        zone: Some(zone),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two zones of four cores. Core `c` has the CPUs `c` and `c + 8`.
    fn host() -> Vec<Cpu> {
        (0..8)
            .flat_map(|core| [core, core + 8].map(|id| Cpu { id, core, zone: core / 4 }))
            .collect()
    }

    fn cpus(spots: &[Spot]) -> Vec<Vec<usize>> {
        spots.iter().map(|spot| spot.cpus.clone()).collect()
    }

    #[test]
    fn ranks_get_their_own_cores_and_service_threads_the_spare_ones() {
        let second = Placement::pinned(2, 1, &host(), 1, 2);
        assert_eq!(cpus(&second.workers), [[4], [6]]);
        assert_eq!(cpus(&second.services), [[5, 13, 7, 15]]);
        assert!(second.services_are_alone && !second.crowded);

        let whole = Placement::pinned(8, 2, &host(), 0, 1);
        assert_eq!(cpus(&whole.workers).concat(), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(cpus(&whole.services), [[8, 9, 10, 11], [12, 13, 14, 15]]);
        assert_eq!(whole.services[1].zone, Some(1));
    }

    #[test]
    fn no_two_workers_share_a_cpu_unless_there_are_too_few() {
        for allowed in 1..=16 {
            let host = &host()[16 - allowed..];
            for (ranks, workers) in
                (1..=6).flat_map(|ranks| (1..=6).map(move |workers| (ranks, workers)))
            {
                let all: Vec<_> = (0..ranks)
                    .map(|turn| Placement::pinned(workers, 2, host, turn, ranks))
                    .collect();
                for spot in all.iter().flat_map(|rank| rank.workers.iter().chain(&rank.services)) {
                    let is_allowed = |&id: &usize| {
                        host.iter().any(|cpu| cpu.id == id && Some(cpu.zone) == spot.zone)
                    };
                    assert!(!spot.cpus.is_empty() && spot.cpus.iter().all(is_allowed));
                }
                assert!(all.iter().all(|rank| rank.crowded == (ranks * workers > allowed)));
                if ranks * workers <= allowed {
                    let used: std::collections::BTreeSet<_> =
                        all.iter().flat_map(|rank| cpus(&rank.workers)).collect();
                    assert_eq!(used.len(), ranks * workers);
                }
            }
        }
    }
}
