//! Finding a broken link when nothing is being sent over it.

use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use super::VerbsNetwork;
use super::connection::Connection;
use crate::error::{Error, Result};
use crate::log::report;
use crate::sys::verbs::Trouble;

/// Only a device that retries for ever needs it.
const GREETING_LIMIT: Duration = Duration::from_secs(30);

/// What an event of the device calls for.
#[derive(Debug, PartialEq, Eq)]
enum Response {
    /// With the queue pair's number, if only one is hit.
    Fail(Option<u32>),
    /// The link may come back before the retries run out, so probes decide.
    ProbeAll,
    Mention,
    Ignore,
}

fn response(trouble: Trouble, own_port: u8) -> Response {
    match trouble {
        Trouble::QueuePair(number) => Response::Fail(Some(number)),
        Trouble::Device => Response::Fail(None),
        Trouble::PortDown(port) | Trouble::PortChanged(port) if port == own_port => {
            Response::ProbeAll
        }
        Trouble::PortUp(port) if port == own_port => Response::Mention,
        _ => Response::Ignore,
    }
}

/// The positions among its `peers` of those that a rank probes in a round. The first is always the
/// same, and differs between the ranks of a host, so that a port that dies is found at once. The
/// second goes round, for a path that dies between two live ports.
fn peers_to_probe(rank: usize, peers: &[usize], round: usize) -> [usize; 2] {
    let lower = peers.partition_point(|&peer| peer < rank);
    let since_last_peer = rank - lower.checked_sub(1).map_or(0, |last| peers[last] + 1);
    [lower + since_last_peer, lower + round].map(|nth| nth % peers.len())
}

impl VerbsNetwork {
    fn all_connections(&self) -> impl Iterator<Item = &Connection> {
        self.connections.iter().flatten().map(|connection| &**connection)
    }

    fn probe(&self, connection: &Connection) {
        connection.probe().unwrap_or_else(|error| self.cannot_post(connection, &error));
    }

    /// Once all ranks have connected: proves that every queue pair carries a packet.
    pub fn greet(&self) -> Result<()> {
        self.all_connections().for_each(|connection| self.probe(connection));
        let limit = Instant::now() + GREETING_LIMIT;
        while let Some(silent) = self.all_connections().find(|connection| connection.is_probing()) {
            let why = match self.exchange.local.failure() {
                Some(failure) => failure.to_string(),
                None if Instant::now() < limit => {
                    self.pollers.iter().for_each(|poller| poller.help());
                    thread::sleep(Duration::from_micros(200));
                    continue;
                }
                None => format!(
                    "{} did not answer in {GREETING_LIMIT:?}.",
                    self.exchange.name(silent.peer)
                ),
            };
            return Err(Error::startup(format!(
                "no packet gets through from {}: {why} If the ports are on separate networks, choose others \
                 with RANKWIRE_DEVICE and RANKWIRE_GID, or set RANKWIRE_TRANSPORT=mpi.",
                self.port,
            )));
        }
        Ok(())
    }

    pub(super) fn check_health(&self) {
        while let Some((trouble, words)) = self.device.next_event() {
            self.respond(trouble, &words);
        }
        // Relaxed: only the watcher uses it.
        let round = self.checks.fetch_add(1, Ordering::Relaxed);
        for nth in peers_to_probe(self.exchange.local.rank, &self.peers, round) {
            self.probe(&self.connections[self.peers[nth]][0]);
        }
    }

    fn respond(&self, trouble: Trouble, words: &str) {
        let (me, device) = (self.exchange.name(self.exchange.local.rank), &self.device.name);
        match response(trouble, self.route.port) {
            Response::Fail(number) => {
                let is_hit =
                    |connection: &&Connection| Some(connection.queue_pair.number()) == number;
                let lost = self.all_connections().find(is_hit).map_or_else(
                    || "connections to all other hosts".to_owned(),
                    |connection| format!("connection to {}", self.exchange.name(connection.peer)),
                );
                self.exchange.fail(&format!(
                    "lost its {lost} over {device}: the device reports \"{words}\". Look in that host's dmesg."
                ));
            }
            Response::ProbeAll => {
                report!(warn, "{me}: {device} reports \"{words}\", so its links are being checked");
                self.all_connections().for_each(|connection| self.probe(connection));
            }
            Response::Mention => report!(info, "{me}: {device} reports \"{words}\""),
            Response::Ignore => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn only_a_dead_queue_ends_the_job_and_only_the_own_port_matters() {
        let cases = [
            (Trouble::QueuePair(17), Response::Fail(Some(17))),
            (Trouble::Device, Response::Fail(None)),
            (Trouble::PortDown(1), Response::ProbeAll),
            (Trouble::PortChanged(1), Response::ProbeAll),
            (Trouble::PortUp(1), Response::Mention),
            (Trouble::PortDown(2), Response::Ignore),
        ];
        for (trouble, expected) in cases {
            assert_eq!(response(trouble, 1), expected, "{trouble:?}");
        }
    }

    #[test]
    fn every_rank_is_probed_in_every_round_and_every_path_in_time() {
        let by_block = |rank: usize| rank / 4;
        for host_of in [by_block, |rank| rank % 3] {
            let peers_of = |rank| -> Vec<_> {
                (0..12).filter(|&peer| host_of(peer) != host_of(rank)).collect()
            };
            let probed = |rank, round| {
                peers_to_probe(rank, &peers_of(rank), round).map(|nth| peers_of(rank)[nth])
            };
            for round in 0..8 {
                let all: BTreeSet<_> = (0..12).flat_map(|rank| probed(rank, round)).collect();
                assert_eq!(all.len(), 12);
            }
            for rank in 0..12 {
                let in_time: BTreeSet<_> = (0..8).flat_map(|round| probed(rank, round)).collect();
                assert!(in_time.into_iter().eq(peers_of(rank)));
            }
        }
    }
}
