//! The greeting: datagrams at start-up that show whether a job's ports reach each other, and with
//! packets of which size.
//!
//! One rank stands for each port, and greets only a few others. Their pairs join all the ports of a
//! subnet, so separate rails, a dead cable and a port behind a smaller MTU all show.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

use super::port::{CURE_FOR_NO_PATH, LocalPort};
use crate::error::{Error, Result};
use crate::memory::locked_memory;
use crate::platform::{clock, parking};
use crate::protocol::handshake::{ConnectionId, Contact, Datagram, Identity, Step};
use crate::sys::verbs::{AddressHandle, CompletionChannel, DatagramQueuePair, Endpoint};
use crate::transport::net::Setup;

/// How long the first round waits for greetings. Each further one waits twice as long.
const FIRST_WAIT: Duration = Duration::from_millis(4);
const POLL_PAUSE: Duration = Duration::from_micros(200);
/// The greeting goes on for this long and for so many rounds, since a rank may be late for one.
const MIN_TIME: Duration = Duration::from_secs(1);
const MIN_ROUNDS: u32 = 4;

/// The ranks that `me` greets, and that greet it. `ports` has the host and the rank of each port of its
/// subnet. Every port is paired with the first of the next host.
pub(super) fn partners(me: usize, ports: &[(usize, usize)]) -> BTreeSet<usize> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    ports.iter().for_each(|&(host, rank)| hosts.entry(host).or_default().push(rank));
    let with_next = hosts.values().zip(hosts.values().cycle().skip(1));
    let pairs = with_next.flat_map(|(ranks, next)| ranks.iter().map(|&rank| (rank, next[0])));
    let both_ways = pairs.flat_map(|(a, b)| [(a, b), (b, a)]);
    both_ways.filter(|&(a, b)| a == me && b != me).map(|(_, b)| b).collect()
}

/// A rank that this one greets.
struct Partner {
    endpoint: Endpoint,
    address: Option<io::Result<Arc<AddressHandle>>>,
    /// The largest packet that both ports allow, and the largest that has come.
    mtu: u16,
    heard: u16,
}

struct Greeter<'a> {
    queue_pair: DatagramQueuePair,
    port: &'a LocalPort,
    identity: Identity,
    partners: BTreeMap<usize, Partner>,
}

/// The sizes of packets, from `mtu` down.
fn sizes(mtu: u16) -> impl Iterator<Item = u16> {
    iter::successors(Some(mtu), |size| Some(size / 2)).take_while(|&size| size >= Endpoint::MIN_MTU)
}

impl<'a> Greeter<'a> {
    fn new(port: &'a LocalPort, identity: Identity, partners: usize) -> io::Result<Self> {
        let (channel, mtu) = (CompletionChannel::new(&port.device, 0)?, port.endpoint.mtu);
        // The Q_Key differs from the listener's, which a late greeting must not reach.
        let (q_key, depths) = (!identity.job as u32, [partners * sizes(mtu).count(); 2]);
        let queue_pair =
            DatagramQueuePair::new(&port.device, &channel, port.path, q_key, mtu.into(), depths)?;
        Ok(Self { queue_pair, port, identity, partners: BTreeMap::new() })
    }

    /// Sends each partner a greeting of each size.
    fn send(&mut self) -> io::Result<()> {
        let LocalPort { device, path, endpoint, .. } = self.port;
        for (&peer, partner) in &mut self.partners {
            if !matches!(partner.address, Some(Ok(_))) {
                let address = AddressHandle::new(device, *path, *endpoint, partner.endpoint);
                partner.address = Some(address.map(Arc::new));
            }
            // Each address that does not resolve takes a second, so a round tries only one.
            let Some(Ok(address)) = &partner.address else { break };
            let id = ConnectionId { peer, nth: 0 };
            let header = self.identity.encode(id, Step::Request, Contact::default());
            let mut packet = bytemuck::bytes_of(&header).to_vec();
            for size in sizes(partner.mtu) {
                packet.resize(size.into(), 0);
                self.queue_pair.send(address.clone(), &packet)?;
            }
        }
        Ok(())
    }

    /// Takes greetings for up to `limit`. Returns true once every partner's largest has come.
    fn listen(&mut self, limit: Duration) -> io::Result<bool> {
        let start = clock::now();
        loop {
            let count = self.queue_pair.receive(|bytes| {
                let header = bytes.get(..size_of::<Datagram>());
                let from = header.and_then(|header| self.identity.decode(header));
                if let Some(partner) = from.and_then(|(id, ..)| self.partners.get_mut(&id.peer)) {
                    partner.heard = partner.heard.max(bytes.len() as u16);
                }
            })?;
            if count == 0 {
                let is_complete = self.partners.values().all(|it| it.heard >= it.mtu);
                if is_complete || clock::since(start) >= limit {
                    return Ok(is_complete);
                }
                parking::sleep(POLL_PAUSE);
            }
        }
    }
}

/// A path that drops packets which its two ports allow.
#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct Bottleneck {
    /// The largest packet that passes.
    pub mtu: u16,
    pub ranks: [usize; 2],
}

/// Greets `partners` from `port`, and returns the narrowest bottleneck of the job. It fails on all
/// ranks if any pair is silent. Collective.
pub(super) fn greet(
    setup: &Setup<'_>,
    identity: Identity,
    port: Option<&LocalPort>,
    partners: &BTreeSet<usize>,
) -> Result<Option<Bottleneck>> {
    let (bootstrap, port) = (setup.bootstrap, port.filter(|_| !partners.is_empty()));
    let failed = |error: io::Error| {
        Error::startup(format!(
            "cannot exchange datagrams over {}: {error}. The locked-memory limit is {}. Raise it (ulimit -l \
             unlimited), choose another port with RANKWIRE_DEVICE, or set RANKWIRE_TRANSPORT=mpi.",
            port.map_or("", |port| &port.description),
            locked_memory(),
        ))
    };
    let greeter = port.map(|port| Greeter::new(port, identity, partners.len()));
    let mut greeter = bootstrap.agree(greeter.transpose().map_err(failed))?;
    let endpoints = bootstrap
        .all_gather(greeter.as_ref().map(|it| it.port.endpoint_of(it.queue_pair.number())));
    if let Some(Greeter { port, partners: known, .. }) = &mut greeter {
        for &rank in partners {
            let endpoint = endpoints[rank].expect("a partner has a partner");
            let mtu = endpoint.mtu.min(port.endpoint.mtu);
            known.insert(rank, Partner { endpoint, address: None, mtu, heard: 0 });
        }
    }

    let start = clock::now();
    for round in 1.. {
        let wait = FIRST_WAIT * 2u32.pow(round - 1);
        let outcome =
            greeter.as_mut().map_or(Ok(true), |it| it.send().and_then(|()| it.listen(wait)));
        let is_complete = bootstrap.agree(outcome.map_err(failed))?;
        let is_late = round >= MIN_ROUNDS && clock::since(start) >= MIN_TIME;
        match bootstrap.sum([(!is_complete).into(), is_late.into()]) {
            [0, _] => return Ok(None),
            [_, 0] => {}
            _ => break,
        }
    }

    // A partner may have sent after this rank's last wait.
    let last = greeter.as_mut().map(|greeter| greeter.listen(FIRST_WAIT));
    bootstrap.agree(last.transpose().map_err(failed))?;

    let partners = || greeter.iter().flat_map(|greeter| &greeter.partners);
    let no_path = |rank: usize, cause: String| {
        Err(Error::startup(format!(
            "no packet gets through between {} and {}{cause}. {CURE_FOR_NO_PATH}",
            port.map_or("", |port| &port.description),
            setup.demux.rank_name(rank),
        )))
    };
    // A rank with an address that does not resolve has not greeted all, so that cause comes first.
    bootstrap.agree(partners().try_for_each(|(&rank, partner)| match &partner.address {
        Some(Err(error)) => no_path(rank, format!(", whose address does not resolve ({error})")),
        _ => Ok(()),
    }))?;
    let silent = partners().find(|(_, partner)| partner.heard == 0);
    bootstrap.agree(silent.map_or(Ok(()), |(&rank, _)| no_path(rank, String::new())))?;
    let narrow = partners().filter(|(_, it)| it.heard < it.mtu).min_by_key(|(_, it)| it.heard);
    let mine = narrow.map(|(&rank, it)| Bottleneck { mtu: it.heard, ranks: [rank, identity.rank] });
    Ok(bootstrap.all_gather(mine).into_iter().flatten().min_by_key(|narrow| narrow.mtu))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_mutual_greetings_join_all_ports() {
        for (hosts, per_host) in [(1, 1), (1, 4), (2, 1), (2, 8), (5, 3)] {
            let ports = Vec::from_iter((0..hosts * per_host).map(|rank| (rank % hosts, rank)));
            let (mut joined, mut next) = (BTreeSet::from([0]), vec![0]);
            while let Some(rank) = next.pop() {
                let others = partners(rank, &ports);
                assert!(others.len() <= per_host + 1);
                assert!(others.iter().all(|&other| partners(other, &ports).contains(&rank)));
                assert!(hosts == 1 || others.iter().all(|other| other % hosts != rank % hosts));
                next.extend(others.into_iter().filter(|&other| joined.insert(other)));
            }
            assert_eq!(joined.len(), ports.len());
        }
    }
}
