//! The ways in which a job can share out its ports, best first.
//!
//! Addresses do not tell whether two ports reach each other. So the job tries one plan after another,
//! from all of each host's fastest ports down to one rail.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::select::{Candidate, SubnetKind};

/// The ports that a plan uses on every host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Plan<'a> {
    kind: SubnetKind,
    scope: Scope<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope<'a> {
    All,
    /// The ports on one network of addresses.
    Network(u64),
    /// The port of this name on each host.
    Named((&'a str, u8)),
    /// The nth port of each host, in the order of their names.
    Rail(usize),
}

/// The ranks of a host that have found the same candidates, which are usually all.
pub(super) struct Offer {
    pub candidates: Vec<Candidate>,
    pub ranks: usize,
}

pub(super) struct Planner {
    offers: Vec<Offer>,
    /// The number of offers that have each network.
    reach: BTreeMap<(SubnetKind, u64), usize>,
}

impl Planner {
    pub fn new(offers: Vec<Offer>) -> Self {
        let mut reach = BTreeMap::new();
        for Offer { candidates, .. } in &offers {
            for network in BTreeSet::from_iter(candidates.iter().map(|it| (it.kind, it.network))) {
                *reach.entry(network).or_default() += 1;
            }
        }
        Self { offers, reach }
    }

    /// The plans, by the bandwidth between all pairs of hosts. None leaves out more hosts than the
    /// first, and unless the job `has_fallback`, that leaves out as few as can be.
    pub fn plans(&self, has_fallback: bool) -> Vec<Plan<'_>> {
        let kinds = BTreeSet::from_iter(self.reach.keys().map(|&(kind, _)| kind));
        let of_kind = |kind| self.scopes(kind).into_iter().map(move |scope| Plan { kind, scope });
        let weigh = |plan: Plan<'_>| {
            let (mut hosts, mut total, mut pkey_indices) = (0usize, 0, 0);
            for offer in &self.offers {
                if let ports @ [first, ..] = &self.ports(plan, offer)[..] {
                    hosts += 1;
                    total += bandwidth(ports, offer);
                    pkey_indices += usize::from(first.pkey_index);
                }
            }
            let is_roce = !matches!(plan.kind, SubnetKind::InfiniBand { .. });
            let worth =
                (if has_fallback { 0 } else { hosts }, total * hosts.saturating_sub(1), total);
            ((Reverse(worth), is_roce, pkey_indices), hosts)
        };
        let mut weighed =
            Vec::from_iter(kinds.into_iter().flat_map(of_kind).map(|it| (weigh(it), it)));
        weighed.sort_by_key(|&((order, _), plan)| (order, plan));
        let complete = weighed.iter().filter(|((_, hosts), _)| *hosts >= weighed[0].0.1);
        complete.map(|&(_, plan)| plan).collect()
    }

    /// The scopes that may suit all offers of one kind. The first such offer has each of them.
    fn scopes(&self, kind: SubnetKind) -> BTreeSet<Scope<'_>> {
        let mut all = self.offers.iter().map(|offer| by_port(&offer.candidates, kind));
        let mut scopes = BTreeSet::from([Scope::All]);
        for (nth, gids) in all.find(|ports| !ports.is_empty()).into_iter().flatten().enumerate() {
            scopes.extend([Scope::Named(gids[0].port_name()), Scope::Rail(nth)]);
            scopes.extend(gids.iter().map(|gid| Scope::Network(gid.network)));
        }
        scopes
    }

    /// The ports of an offer that a plan uses, each with the GID that most hosts share a network with.
    /// They all have one speed: that which gives the offer's ranks the most.
    fn ports<'a>(&self, Plan { kind, scope }: Plan<'_>, offer: &'a Offer) -> Vec<&'a Candidate> {
        let mut by_speed = BTreeMap::<_, Vec<_>>::new();
        for (rail, gids) in by_port(&offer.candidates, kind).into_iter().enumerate() {
            let allowed = gids.into_iter().filter(|gid| match scope {
                Scope::All => true,
                Scope::Network(network) => gid.network == network,
                Scope::Named(name) => gid.port_name() == name,
                Scope::Rail(nth) => rail == nth,
            });
            if let Some(gid) = allowed.min_by_key(|gid| Reverse(self.reach[&(kind, gid.network)])) {
                by_speed.entry(gid.megabits).or_default().push(gid);
            }
        }
        by_speed.into_values().max_by_key(|ports| bandwidth(ports, offer)).unwrap_or_default()
    }

    /// Gives a port to each of a host's `ranks`, which are an offer's position and a zone each: the
    /// least loaded, and then the nearest. With `has_islands`, a rank that the plan leaves out gets the
    /// best that it has.
    pub fn assign(
        &self,
        plan: Plan<'_>,
        has_islands: bool,
        ranks: &[(usize, Option<usize>)],
        distance: impl Fn(usize, usize) -> u32,
    ) -> Vec<Option<&Candidate>> {
        let mut pairs = Vec::new();
        for (rank, &(offer, zone)) in ranks.iter().enumerate() {
            let offer = &self.offers[offer];
            let mut ports = self.ports(plan, offer);
            let best = offer.candidates.iter().min_by_key(|it| (Reverse(it.megabits), it.kind));
            if let Some(&Candidate { kind, .. }) = best.filter(|_| has_islands && ports.is_empty())
            {
                ports = self.ports(Plan { kind, scope: Scope::All }, offer);
            }
            let far = |port: &Candidate| zone.zip(port.zone).map(|(a, b)| distance(a, b));
            pairs.extend(ports.into_iter().map(|port| (far(port).unwrap_or(u32::MAX), rank, port)));
        }
        let (mut assigned, mut loads) = (vec![None; ranks.len()], BTreeMap::<_, usize>::new());
        while let Some(&(_, rank, port)) =
            pairs.iter().min_by_key(|(far, _, port)| (loads.get(&port.port_name()).copied(), *far))
        {
            assigned[rank] = Some(port);
            *loads.entry(port.port_name()).or_default() += 1;
            pairs.retain(|&(_, other, _)| other != rank);
        }
        assigned
    }
}

/// The Mb/s that an offer's ranks get from some of its ports. An unknown speed counts as the lowest.
fn bandwidth(ports: &[&Candidate], offer: &Offer) -> usize {
    ports.iter().take(offer.ranks).map(|port| port.megabits.max(1) as usize).sum()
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
    use crate::sys::verbs::{Partition, Port};

    /// The planner of hosts with eight ranks each.
    fn planner(hosts: Vec<Vec<Port>>) -> Planner {
        let candidates = |ports| inventory(ports).candidates(&Settings::default(), true).unwrap();
        let offer = |ports| Offer { candidates: candidates(ports), ranks: 8 };
        Planner::new(hosts.into_iter().map(offer).collect())
    }

    /// The device and GID of ranks in these zones of a host. Four zones make a socket.
    fn assigned(planner: &Planner, plan: usize, host: usize, zones: &[usize]) -> String {
        let distance = |a, b| u32::from(a != b) + u32::from(a / 4 != b / 4);
        let ranks = Vec::from_iter(zones.iter().map(|&zone| (host, Some(zone))));
        let ports =
            planner.assign(planner.plans(true)[plan], true, &ranks, distance).into_iter().flatten();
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

        let both = vec![infiniband("fast", 200, 0), slow()];
        let without_fallback = planner(vec![both.clone(), both, vec![slow()]]);
        assert_eq!(without_fallback.plans(false)[0].kind, SubnetKind::RoceV2OverIpv4);
    }

    #[test]
    fn many_ports_beat_one_faster_port_for_storage() {
        let roce = |name, gigabits| port(name, gigabits, 0, &["::ffff:192.0.2.1"]);
        for fabric in
            [|name| infiniband(name, 200, 0), |name| port(name, 200, 0, &["::ffff:10.0.0.1"])]
        {
            let host = vec![fabric("a"), fabric("b"), fabric("c"), roce("storage", 400)];
            assert_eq!(assigned(&planner(vec![host; 2]), 0, 0, &[0; 3]), "a0 b0 c0");
        }
    }

    #[test]
    fn a_rail_is_found_by_its_name_where_a_host_lacks_another() {
        let [a, b] = ["a", "b"].map(|name| infiniband(name, 200, 0));
        let planner = planner(vec![vec![a, b.clone()], vec![b]]);
        assert_eq!(assigned(&planner, 2, 0, &[0, 0]), "b0 b0");
    }

    #[test]
    fn the_first_partition_of_which_all_hosts_are_full_members_is_picked() {
        let host = |keys: [u16; 2]| {
            let partition = |(index, key)| Partition {
                index,
                number: key & 0x7fff,
                is_full_member: key > 0x7fff,
            };
            vec![Port {
                partitions: (0..).zip(keys).map(partition).collect(),
                ..infiniband("a", 200, 0)
            }]
        };
        for (keys, expected) in [([0xffff, 0x8001], 0x7fff), ([0x7fff, 0x8001], 1)] {
            let kind = planner(vec![host([0xffff, 0x8001]), host(keys)]).plans(true)[0].kind;
            assert!(
                matches!(kind, SubnetKind::InfiniBand { partition, .. } if partition == expected)
            );
        }
    }
}
