//! The ways in which a job can share out its ports, best first.
//!
//! Addresses do not tell whether two ports reach each other. So the job tries one plan after another,
//! from all of each host's fastest ports down to one rail.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::select::{Candidate, SubnetKind};

/// The ports that a plan uses on every host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Plan {
    kind: SubnetKind,
    scope: Scope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    All,
    /// The ports on one network of addresses.
    Network(u64),
    /// The nth port of each host, in the order of their names.
    Rail(usize),
}

/// The candidates of a job: a list for each host, or for each set of its ranks that found other ones.
pub(super) struct Planner {
    lists: Vec<Vec<Candidate>>,
    /// The number of lists that have each network.
    reach: BTreeMap<(SubnetKind, u64), usize>,
}

impl Planner {
    pub fn new(lists: Vec<Vec<Candidate>>) -> Self {
        let mut reach = BTreeMap::new();
        for list in &lists {
            for network in BTreeSet::from_iter(list.iter().map(|it| (it.kind, it.network))) {
                *reach.entry(network).or_default() += 1;
            }
        }
        Self { lists, reach }
    }

    /// The plans, by the bandwidth between all pairs of hosts. None leaves out more hosts than the first.
    pub fn plans(&self) -> Vec<Plan> {
        let mut plans = Vec::new();
        for kind in BTreeSet::from_iter(self.reach.keys().map(|&(kind, _)| kind)) {
            let rails = Vec::from_iter(self.lists.iter().map(|list| by_port(list, kind).len()));
            let hosts = rails.iter().filter(|&&rails| rails > 0).count();
            let common = self.reach.iter().filter(|&(key, &reach)| key.0 == kind && reach == hosts);
            let scopes = (common.map(|(key, _)| Scope::Network(key.1)))
                .chain((0..rails.into_iter().max().unwrap_or(0)).map(Scope::Rail));
            plans.extend(scopes.chain([Scope::All]).map(|scope| Plan { kind, scope }));
        }
        let weigh = |plan| {
            let fastest = |list| Some(self.ports(plan, list).first()?.megabits.max(1) as usize);
            let speeds = Vec::from_iter((0..self.lists.len()).filter_map(fastest));
            let total: usize = speeds.iter().sum();
            (Reverse((total * speeds.len().saturating_sub(1), total)), plan, speeds.len())
        };
        let mut weighed = Vec::from_iter(plans.into_iter().map(weigh));
        weighed.sort_unstable();
        let complete = weighed.iter().filter(|(.., hosts)| *hosts >= weighed[0].2);
        complete.map(|&(_, plan, _)| plan).collect()
    }

    /// The fastest ports of a list that a plan allows, each with the GID that most hosts share a
    /// network with.
    fn ports(&self, Plan { kind, scope }: Plan, list: usize) -> Vec<&Candidate> {
        let mut ports = Vec::new();
        for (rail, gids) in by_port(&self.lists[list], kind).into_iter().enumerate() {
            let allowed = gids.into_iter().filter(|gid| match scope {
                Scope::All => true,
                Scope::Network(network) => gid.network == network,
                Scope::Rail(nth) => rail == nth,
            });
            ports.extend(allowed.min_by_key(|gid| Reverse(self.reach[&(kind, gid.network)])));
        }
        let fastest = ports.iter().map(|port| port.megabits).max();
        ports.retain(|port| Some(port.megabits) == fastest);
        ports
    }

    /// Gives a port to each of a host's `ranks`, which are a list and a zone each: the least loaded,
    /// and then the nearest. A rank that the plan leaves out gets the best that it has.
    pub fn assign(
        &self,
        plan: Plan,
        ranks: &[(usize, Option<usize>)],
        distance: impl Fn(usize, usize) -> u32,
    ) -> Vec<Option<&Candidate>> {
        let mut pairs = Vec::new();
        for (rank, &(list, zone)) in ranks.iter().enumerate() {
            let mut ports = self.ports(plan, list);
            let best = self.lists[list].iter().min_by_key(|it| (Reverse(it.megabits), it.kind));
            if let Some(&Candidate { kind, .. }) = best.filter(|_| ports.is_empty()) {
                ports = self.ports(Plan { kind, scope: Scope::All }, list);
            }
            let far = |port: &Candidate| zone.zip(port.zone).map(|(a, b)| distance(a, b));
            pairs.extend(ports.into_iter().map(|port| (far(port).unwrap_or(u32::MAX), rank, port)));
        }
        let (mut assigned, mut loads) = (vec![None; ranks.len()], BTreeMap::<_, usize>::new());
        while let Some(&(_, rank, port)) = (pairs.iter())
            .min_by_key(|(far, _, port)| (loads.get(&port.port_name()).copied(), *far))
        {
            assigned[rank] = Some(port);
            *loads.entry(port.port_name()).or_default() += 1;
            pairs.retain(|&(_, other, _)| other != rank);
        }
        assigned
    }
}

/// The candidates of one kind, port by port.
fn by_port(list: &[Candidate], kind: SubnetKind) -> Vec<Vec<&Candidate>> {
    let of_kind = Vec::from_iter(list.iter().filter(|candidate| candidate.kind == kind));
    of_kind.chunk_by(|a, b| a.port_name() == b.port_name()).map(<[_]>::to_vec).collect()
}

#[cfg(test)]
mod tests {
    use super::super::select::tests::{infiniband, inventory, port};
    use super::*;
    use crate::config::Settings;
    use crate::sys::verbs::Port;

    fn planner(hosts: Vec<Vec<Port>>) -> Planner {
        let list = |ports| inventory(ports).candidates(&Settings::default(), true).unwrap();
        Planner::new(hosts.into_iter().map(list).collect())
    }

    /// The device and GID of ranks in these zones of a host. Four zones make a socket.
    fn assigned(planner: &Planner, plan: usize, host: usize, zones: &[usize]) -> String {
        let distance = |a, b| u32::from(a != b) + u32::from(a / 4 != b / 4);
        let ranks = Vec::from_iter(zones.iter().map(|&zone| (host, Some(zone))));
        let ports = planner.assign(planner.plans()[plan], &ranks, distance).into_iter().flatten();
        Vec::from_iter(ports.map(|it| format!("{}{}", it.device, it.gid_index))).join(" ")
    }

    #[test]
    fn a_hosts_ranks_use_all_its_fastest_ports_and_each_the_nearest() {
        let fabric = "abcdefgh".chars().zip([1, 1, 3, 3, 5, 5, 7, 7]);
        let mut host =
            Vec::from_iter(fabric.map(|(name, zone)| infiniband(&name.to_string(), 400, zone)));
        host.extend([
            infiniband("slow", 100, 0),
            Port { active: false, ..infiniband("z", 400, 0) },
        ]);
        let planner = planner(vec![host; 2]);
        let of = |zones: &[usize]| assigned(&planner, 0, 0, zones);
        assert_eq!(of(&[0, 1, 2, 3, 4, 5, 6, 7]), "b0 a0 d0 c0 f0 e0 h0 g0");
        assert_eq!(of(&[7, 0]), "g0 a0");
        assert_eq!(of(&[3; 9]), "c0 d0 a0 b0 e0 f0 g0 h0 c0");
    }

    #[test]
    fn the_most_routable_gid_is_picked_and_of_those_the_one_on_the_common_network() {
        let table =
            ["v1 fe80::1", "fe80::1", "2001:db8::1", "v1 ::ffff:192.0.2.1", "::ffff:192.0.2.1"];
        let pick =
            |len| assigned(&planner(vec![vec![port("a", 100, 0, &table[..len])]]), 0, 0, &[0]);
        assert_eq!([5, 4, 2, 1].map(pick), ["a4", "a2", "a1", "a0"]);

        let host = |own| vec![port("a", 100, 0, &[own, "::ffff:192.0.2.1"])];
        let planner = planner(vec![host("::ffff:10.0.1.1"), host("::ffff:10.0.2.1")]);
        assert_eq!(assigned(&planner, 0, 1, &[0]), "a1");
    }

    #[test]
    fn later_plans_keep_to_one_network_whatever_its_ports_are_called() {
        let host = |first, second| {
            let [a, b] = [first, second].map(|network| format!("::ffff:10.0.{network}.1"));
            vec![port("a", 400, 0, &[&a]), port("b", 400, 1, &[&b])]
        };
        let planner = planner(vec![host(1, 2), host(2, 1)]);
        let of = |plan| [0, 1].map(|host| assigned(&planner, plan, host, &[0, 1])).join(", ");
        assert_eq!([0, 1, 2].map(of), ["a0 b0, a0 b0", "a0 a0, b0 b0", "b0 b0, a0 a0"]);
    }

    #[test]
    fn a_host_without_the_fabric_drags_the_others_to_a_slow_port_only_if_they_are_one() {
        let slow = || port("slow", 25, 0, &["::ffff:192.0.2.1"]);
        let job = |with_fabric| {
            let mut hosts = vec![vec![infiniband("fast", 200, 0), slow()]; with_fabric];
            hosts.push(vec![slow()]);
            let planner = planner(hosts);
            [0, with_fabric].map(|host| assigned(&planner, 0, host, &[0]))
        };
        assert_eq!([job(1), job(2)], [["slow0", "slow0"], ["fast0", "slow0"]]);
    }
}
