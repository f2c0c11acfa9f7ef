//! Sharing a host's CPUs among its ranks, and a rank's among its threads.

use crate::sys::topology::Cpu;

/// The most CPUs that a spinning poller keeps from the workers: one to spin on, and one for the
/// threads that it wakes.
const MAX_RESERVED_CPUS: usize = 2;

/// Where one thread runs, and where its memory lies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Binding {
    /// The thread's CPUs. Empty if it is not pinned.
    pub cpus: Vec<usize>,
    pub zone: Option<usize>,
}

/// Where all the threads of a rank run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub workers: Vec<Binding>,
    /// The binding of each poller. The other background threads share the first.
    pub pollers: Vec<Binding>,
    /// The CPUs of the helper threads: all of the rank's. Empty if they are not pinned.
    pub helpers: Vec<usize>,
    /// Whether workers outnumber the CPUs that they share.
    pub oversubscribed: bool,
    /// Whether the rank has a CPU for each poller, besides one for each worker.
    pub pollers_have_own_cpus: bool,
}

impl Placement {
    /// Leaves everything to the scheduler.
    pub fn unpinned(workers: usize, pollers: usize, sharing_ranks: usize, cpus: usize) -> Self {
        Self {
            workers: vec![Binding::default(); workers],
            pollers: vec![Binding::default(); pollers],
            helpers: Vec::new(),
            oversubscribed: sharing_ranks * workers > cpus,
            pollers_have_own_cpus: sharing_ranks * (workers + pollers) <= cpus,
        }
    }

    /// Gives each thread its share of `cpus`, which are in topological order. This rank is the
    /// `turn`th of `sharing_ranks` that may use them.
    pub fn pinned(
        workers: usize,
        pollers: usize,
        cpus: &[Cpu],
        turn: usize,
        sharing_ranks: usize,
    ) -> Self {
        if sharing_ranks * workers > cpus.len() {
            // With too few CPUs, the scheduler balances better. A thread only keeps to its zone.
            let binding = |nth: usize, of: usize| {
                in_zone(cpus, cpus[(turn * of + nth) * cpus.len() / (sharing_ranks * of)].zone)
            };
            return Self {
                workers: (0..workers).map(|nth| binding(nth, workers)).collect(),
                pollers: (0..pollers).map(|nth| binding(nth, pollers)).collect(),
                helpers: ids(cpus),
                oversubscribed: true,
                pollers_have_own_cpus: false,
            };
        }
        let cores: Vec<_> = cpus.chunk_by(|a, b| a.core == b.core).collect();
        let share: Vec<Cpu> = if sharing_ranks * workers <= cores.len() {
            part(&cores, turn, sharing_ranks).concat()
        } else {
            part(cpus, turn, sharing_ranks).to_vec()
        };
        let mut units: Vec<_> = share.chunk_by(|a, b| a.core == b.core).collect();
        if workers > units.len() {
            units = share.chunks(1).collect();
        }
        // All workers get the same number of cores, and keep those in the zone of their first.
        let shares: Vec<_> = (0..workers)
            .map(|nth| part(&units, nth, workers)[..units.len() / workers].concat())
            .collect();
        let firsts: Vec<_> = shares.iter().map(|share| share[0]).collect();

        // Pollers get the cores that are in no worker's share, if there are enough. Failing
        // that they get whole cores, or else any CPUs, that leave each worker its first CPU.
        let spare_by = |taken: &[Cpu], key: fn(&Cpu) -> usize| -> Vec<Cpu> {
            let is_spare = |cpu: &&Cpu| !taken.iter().any(|taken| key(taken) == key(cpu));
            share.iter().filter(is_spare).copied().collect()
        };
        let spare = [
            spare_by(&shares.concat(), |cpu| cpu.core),
            spare_by(&firsts, |cpu| cpu.core),
            spare_by(&firsts, |cpu| cpu.id),
        ];
        let spare = spare.into_iter().find(|spare| spare.len() >= pollers);
        let poller = |nth| match &spare {
            Some(spare) => in_zone(part(spare, nth, pollers), part(spare, nth, pollers)[0].zone),
            None => in_zone(&share, share[nth * share.len() / pollers].zone),
        };
        Self {
            workers: shares.iter().map(|share| in_zone(share, share[0].zone)).collect(),
            pollers: (0..pollers).map(poller).collect(),
            helpers: ids(&share),
            oversubscribed: false,
            pollers_have_own_cpus: spare.is_some(),
        }
    }

    /// Takes the pollers' CPUs out of the workers' shares, for pollers that spin.
    pub fn reserve_poller_cpus(&mut self) {
        if !self.pollers_have_own_cpus {
            return;
        }
        for Binding { cpus, .. } in &mut self.pollers {
            cpus.drain(..cpus.len().saturating_sub(MAX_RESERVED_CPUS));
            for worker in &mut self.workers {
                worker.cpus.retain(|cpu| !cpus.contains(cpu));
            }
        }
    }

    /// The bindings of the threads that have lanes, by index.
    pub fn by_thread_index(&self) -> impl Iterator<Item = &Binding> {
        self.workers.iter().chain([&self.pollers[0]; 3])
    }
}

/// The `nth` of `parts` nearly equal parts.
fn part<T>(items: &[T], nth: usize, parts: usize) -> &[T] {
    &items[nth * items.len() / parts..(nth + 1) * items.len() / parts]
}

fn ids(cpus: &[Cpu]) -> Vec<usize> {
    cpus.iter().map(|cpu| cpu.id).collect()
}

/// A binding to those of `cpus` that are in `zone`.
fn in_zone(cpus: &[Cpu], zone: usize) -> Binding {
    Binding {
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

    fn cpus(bindings: &[Binding]) -> Vec<Vec<usize>> {
        bindings.iter().map(|binding| binding.cpus.clone()).collect()
    }

    #[test]
    fn ranks_get_their_own_cores_and_pollers_the_spare_ones() {
        let second = Placement::pinned(2, 1, &host(), 1, 2);
        assert_eq!(cpus(&second.workers), [[4, 12, 5, 13], [6, 14, 7, 15]]);
        assert_eq!(second.helpers, [4, 12, 5, 13, 6, 14, 7, 15]);
        assert_eq!(cpus(&second.pollers), [[5, 13, 7, 15]]);
        assert!(second.pollers_have_own_cpus && !second.oversubscribed);

        let whole = Placement::pinned(8, 2, &host(), 0, 1);
        assert_eq!(cpus(&whole.workers), Vec::from_iter((0..8).map(|core| [core, core + 8])));
        assert_eq!(cpus(&whole.pollers), [[8, 9, 10, 11], [12, 13, 14, 15]]);
        assert_eq!(whole.pollers[1].zone, Some(1));
    }

    #[test]
    fn a_worker_has_its_share_of_one_zone() {
        let zone: Vec<_> = (0..16).map(|id| Cpu { id, core: id, zone: 0 }).collect();
        let mut lone = Placement::pinned(1, 1, &zone, 0, 1);
        assert_eq!(cpus(&lone.workers), [Vec::from_iter(0..16)]);
        lone.reserve_poller_cpus();
        assert_eq!(cpus(&lone.workers), [Vec::from_iter(0..14)]);

        let full = Placement::pinned(15, 1, &zone, 0, 1);
        assert_eq!(cpus(&full.workers), Vec::from_iter((0..15).map(|id| [id])));
        assert_eq!(cpus(&full.pollers), [[15]]);

        let across_zones = Placement::pinned(1, 1, &host(), 0, 1);
        assert_eq!(cpus(&across_zones.workers), [[0, 8, 1, 9, 2, 10, 3, 11]]);
    }

    #[test]
    fn pollers_may_spin_wherever_every_thread_has_a_cpu() {
        for allowed in 1..=16 {
            for (workers, pollers) in
                (1..=16).flat_map(|workers| (1..=4).map(move |pollers| (workers, pollers)))
            {
                let mut rank = Placement::pinned(workers, pollers, &host()[..allowed], 0, 1);
                rank.reserve_poller_cpus();
                assert_eq!(rank.pollers_have_own_cpus, workers + pollers <= allowed);
                let all = [cpus(&rank.workers), cpus(&rank.pollers)].concat();
                assert!(all.iter().all(|cpus| !cpus.is_empty()));
                assert!(!rank.pollers_have_own_cpus || are_distinct(all.concat()), "{rank:?}");
            }
        }
    }

    fn are_distinct(mut ids: Vec<usize>) -> bool {
        ids.sort_unstable();
        ids.is_sorted_by(|a, b| a < b)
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
                for binding in all.iter().flat_map(|rank| rank.workers.iter().chain(&rank.pollers))
                {
                    let is_allowed = |&id: &usize| {
                        host.iter().any(|cpu| cpu.id == id && Some(cpu.zone) == binding.zone)
                    };
                    assert!(!binding.cpus.is_empty() && binding.cpus.iter().all(is_allowed));
                }
                assert!(all.iter().all(|rank| rank.oversubscribed == (ranks * workers > allowed)));
                if ranks * workers <= allowed {
                    let used = all.iter().flat_map(|rank| cpus(&rank.workers).concat());
                    assert!(are_distinct(used.collect()));
                }
            }
        }
    }
}
