//! Finding a port for each rank, such that the ports of a subnet reach each other.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde::{Deserialize, Serialize};

use super::greeting::{self, Bottleneck};
use super::plans::{Offer, Planner};
use super::port::LocalPort;
use super::select::{Candidate, Inventory, SubnetKind};
use crate::error::{Error, Result};
use crate::protocol::handshake::Identity;
use crate::sys::{topology, verbs};
use crate::transport::net::{NoPort, Setup};

/// The most plans that a job tries. Each that fails takes one to four seconds.
const MAX_ATTEMPTS: usize = 4;

/// What a rank has found.
pub(super) struct Discovery {
    pub port: Result<LocalPort, NoPort>,
    pub identity: Identity,
    /// The ranks of this host that use the same device, this one included.
    pub sharers: usize,
    /// Why the ports are slower than they could be. It is the same on all ranks.
    pub warnings: Vec<String>,
}

/// What the other ranks know of a rank's port.
#[derive(PartialEq, Serialize, Deserialize)]
struct Choice {
    device: String,
    port: u8,
    gid_index: u8,
    kind: SubnetKind,
    megabits: u32,
}

/// Tries plans until the ports of one reach each other. If none does, all ranks return the error of
/// the first. Collective.
pub(super) fn discover(setup: &Setup<'_>) -> Result<Discovery> {
    let Setup { bootstrap, settings, hosts, .. } = setup;
    let ports = verbs::list_ports();
    let hidden = ports.is_empty().then(verbs::hidden_devices).flatten();
    let inventory = Inventory { ports, hidden, has_slingshot: verbs::has_slingshot() };
    let candidates = inventory.candidates(settings, setup.has_fallback);
    let (planner, on_host) = gather_candidates(setup, candidates.as_deref().unwrap_or_default());

    let (me, distances) = (bootstrap.rank(), topology::ZoneDistances::read());
    let identity = Identity { job: bootstrap.nonce(), rank: me };
    let mut failures: Vec<(Vec<Option<Choice>>, Error)> = Vec::new();
    for plan in planner.plans(setup.has_fallback) {
        // The hosts that a plan leaves out may be why the first has failed.
        let assigned =
            planner.assign(plan, failures.is_empty(), &on_host, |a, b| distances.between(a, b));
        let mine = assigned[setup.position()];
        let choices = bootstrap.all_gather(mine.map(Choice::from));
        if failures.iter().any(|(tried, _)| *tried == choices) {
            continue;
        }
        let port = mine.map(|mine| LocalPort::open(&inventory, mine, settings)).transpose();
        let greeted = bootstrap.agree(port).and_then(|port| {
            let partners = greeting::partners(me, &ports_to_greet(setup, &choices));
            Ok((greeting::greet(setup, identity, port.as_ref(), &partners)?, port))
        });
        match greeted {
            Ok((bottleneck, mut port)) => {
                let mut warnings = Vec::from_iter(failures.first().and_then(|(first, why)| {
                    explain_detour([first, &choices].map(|it| bandwidth(hosts, it)), why)
                }));
                if let Some(Bottleneck { mtu, ranks }) = bottleneck {
                    port.iter_mut().for_each(|it| it.endpoint.mtu = it.endpoint.mtu.min(mtu));
                    warnings
                        .push(explain_bottleneck(mtu, ranks.map(|it| setup.demux.rank_name(it))));
                }
                let device = |rank: usize| Some((hosts[rank], &choices[rank].as_ref()?.device));
                let sharers = (0..hosts.len()).filter(|&rank| device(rank) == device(me)).count();
                let port = candidates.and_then(|_| {
                    let why = "its ports are on another subnet than those of most hosts".to_owned();
                    port.ok_or(NoPort { why, loses_speed: true })
                });
                return Ok(Discovery { port, identity, sharers, warnings });
            }
            Err(error) => failures.push((choices, error)),
        }
        if failures.len() == MAX_ATTEMPTS {
            break;
        }
    }
    match (failures.into_iter().next(), candidates) {
        (Some((_, error)), _) => Err(error),
        (None, none) => {
            let port = Err(none.expect_err("any candidate makes a plan"));
            Ok(Discovery { port, identity, sharers: 0, warnings: Vec::new() })
        }
    }
}

impl From<&Candidate> for Choice {
    fn from(&Candidate { ref device, port, gid_index, kind, megabits, .. }: &Candidate) -> Self {
        Self { device: device.clone(), port, gid_index, kind, megabits }
    }
}

/// Returns the job's planner, and the offer and zone of each rank of this host. Of a host's ranks with
/// equal candidates, only the first sends them. Collective.
fn gather_candidates(
    Setup { bootstrap, hosts, zone, .. }: &Setup<'_>,
    mine: &[Candidate],
) -> (Planner, Vec<(usize, Option<usize>)>) {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(mine);
    let (me, all) = (bootstrap.rank(), bootstrap.all_gather((hash, *zone)));
    let key = |rank: usize| (hosts[rank], all[rank].0);
    let is_first = (0..me).all(|rank| key(rank) != key(me));
    let lists = bootstrap.all_gather(is_first.then(|| mine.to_vec()));
    let (mut offers, mut numbers) = (Vec::new(), BTreeMap::new());
    for (rank, list) in lists.into_iter().enumerate() {
        let number = *numbers.entry(key(rank)).or_insert(offers.len());
        offers.extend(list.map(|candidates| Offer { candidates, ranks: 0 }));
        offers[number].ranks += 1;
    }
    let on_host = (0..hosts.len()).filter(|&rank| hosts[rank] == hosts[me]);
    (Planner::new(offers), on_host.map(|rank| (numbers[&key(rank)], all[rank].1)).collect())
}

/// The host and the first rank of each port and GID on this rank's subnet. There are none if its ranks
/// all share memory.
fn ports_to_greet(setup: &Setup<'_>, choices: &[Option<Choice>]) -> Vec<(usize, usize)> {
    let (hosts, local) = (&setup.hosts, &setup.demux.local);
    let (subnet, mut first) = (choices[local.rank].as_ref().map(|mine| mine.kind), BTreeMap::new());
    for (rank, choice) in choices.iter().enumerate() {
        if let Some(it) = choice.as_ref().filter(|it| Some(it.kind) == subnet) {
            let port = (hosts[rank], &it.device, it.port, it.gid_index);
            first.entry(port).or_insert((hosts[rank], rank));
        }
    }
    let is_remote = |rank: usize| {
        choices[rank].as_ref().map(|it| it.kind) == subnet && local.position_of(rank).is_none()
    };
    if (0..choices.len()).any(is_remote) { first.into_values().collect() } else { Vec::new() }
}

/// The sum of the speeds of the ports in use, in Mb/s.
fn bandwidth(hosts: &[usize], choices: &[Option<Choice>]) -> u64 {
    let in_use =
        hosts.iter().zip(choices).filter_map(|(host, choice)| Some((host, choice.as_ref()?)));
    let speeds = in_use.map(|(host, it)| ((host, &it.device, it.port), u64::from(it.megabits)));
    BTreeMap::from_iter(speeds).values().sum()
}

/// Says that the job has less bandwidth than its first plan, which failed with `why`, if it has.
fn explain_detour([best, actual]: [u64; 2], why: &Error) -> Option<String> {
    let [best_gigabits, gigabits] = [best, actual].map(|megabits| megabits as f64 / 1000.0);
    (actual < best).then(|| {
        format!(
            "the job uses ports of {gigabits} Gb/s in all, since the best ones, of {best_gigabits} Gb/s, \
             do not work together: {why}"
        )
    })
}

fn explain_bottleneck(mtu: u16, [from, to]: [String; 2]) -> String {
    format!(
        "the job sends packets of {mtu} bytes, since larger ones do not get from {from} to {to}. Give the \
         switches between them the MTU of the ports, or set RANKWIRE_MTU={mtu}."
    )
}
