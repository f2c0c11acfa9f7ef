//! Finding a broken link when nothing is being sent over it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::connection::{Connection, SendId};
use super::port::CURE_FOR_NO_PATH;
use super::scratch::Scratch;
use super::table::ConnectionTable;
use crate::error::{Error, Result};
use crate::log::report;
use crate::platform::{clock, parking};
use crate::sys::verbs::{AsyncEvent, Completion};

/// The longest that start-up waits for its probes. Only a device that retries for ever needs a limit.
const VERIFY_LIMIT: Duration = Duration::from_secs(30);
const VERIFY_PAUSE: Duration = Duration::from_micros(200);

/// What an event of the device calls for.
#[derive(Debug, PartialEq, Eq)]
enum Response {
    /// Fail the rank. It has the queue pair's number, if only one is hit.
    Fail(Option<u32>),
    /// Probe every connection, since the link may come back before the retries run out.
    ProbeAll,
    Log,
    Ignore,
}

fn response(event: AsyncEvent, own_port: u8) -> Response {
    match event {
        AsyncEvent::QueuePair(number) => Response::Fail(Some(number)),
        AsyncEvent::Device => Response::Fail(None),
        AsyncEvent::PortDown(port) | AsyncEvent::PortChanged(port) if port == own_port => {
            Response::ProbeAll
        }
        AsyncEvent::PortUp(port) if port == own_port => Response::Log,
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

fn probe(connections: &ConnectionTable, connection: &Connection) {
    connection.probe(1).unwrap_or_else(|error| connections.fail_post(connection, &error));
}

fn probe_all(connections: &ConnectionTable) {
    connections.iter().for_each(|connection| probe(connections, connection));
}

/// Probes the connected peers whose turn it is in this `round`.
pub(super) fn probe_some(connections: &ConnectionTable, round: usize) {
    let peers = connections.peers();
    if peers.is_empty() {
        return;
    }
    for nth in peers_to_probe(connections.demux.local.rank, &peers, round) {
        connections.to_rank(peers[nth]).take(1).for_each(|first| probe(connections, first));
    }
}

/// Sends a full packet over every connection, and waits for the answers. `port` names the local port
/// in the error.
///
/// It polls for itself, before the pollers start. They would fail the rank for good, and the job could
/// not fall back.
pub(super) fn verify(connections: &ConnectionTable, port: &str) -> Result<()> {
    let no_path = |connection: &Connection, why: &str| {
        let peer = connections.demux.rank_name(connection.peer);
        Error::startup(format!(
            "no packet gets through from {port} to {peer}: {why}. A switch may need a lower RANKWIRE_MTU, \
             or another RANKWIRE_TRAFFIC_CLASS. {CURE_FOR_NO_PATH}"
        ))
    };
    let mut silent = BTreeMap::new();
    for connection in connections.iter() {
        connection
            .probe(Scratch::BYTES)
            .map_err(|error| no_path(connection, &error.to_string()))?;
        silent.insert(connection.queue_pair.number(), connection);
    }
    let start = clock::now();
    while let Some(&first) = silent.values().next() {
        let mut completions = Vec::new();
        let polled = first.queue_pair.completion_queue().poll(|each| completions.push(each));
        if polled.map_err(|error| no_path(first, &error.to_string()))? == 0 {
            if clock::since(start) >= VERIFY_LIMIT {
                return Err(no_path(first, &format!("it has not answered in {VERIFY_LIMIT:?}")));
            }
            parking::sleep(VERIFY_PAUSE);
        }
        for Completion { id, queue_pair, outcome } in completions {
            let connection = silent.remove(&queue_pair).expect("only the probes are posted");
            outcome.map_err(|status| no_path(connection, &status))?;
            let SendId { number, .. } = SendId::from_bits(id).expect("no rank sends yet");
            connection.complete(number).map_err(|error| no_path(connection, &error.to_string()))?;
        }
    }
    Ok(())
}

/// Responds to the asynchronous events that the device has reported since the last call.
pub(super) fn handle_events(connections: &ConnectionTable, own_port: u8) {
    let demux = &connections.demux;
    while let Some((event, text)) = connections.device.next_event() {
        let (me, device) = (demux.rank_name(demux.local.rank), &connections.device.name);
        match response(event, own_port) {
            Response::Fail(number) => {
                let is_hit =
                    |connection: &&Connection| Some(connection.queue_pair.number()) == number;
                let lost = connections.iter().find(is_hit).map_or_else(
                    || "connections to all other hosts".to_owned(),
                    |connection| format!("connection to {}", demux.rank_name(connection.peer)),
                );
                demux.fail(&format!(
                    "lost its {lost} over {device}: the device reports \"{text}\". Look in that host's dmesg."
                ));
            }
            Response::ProbeAll => {
                report!(warn, "{me}: {device} reports \"{text}\", so its links are being checked");
                probe_all(connections);
            }
            Response::Log => report!(info, "{me}: {device} reports \"{text}\""),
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
            (AsyncEvent::QueuePair(17), Response::Fail(Some(17))),
            (AsyncEvent::Device, Response::Fail(None)),
            (AsyncEvent::PortDown(1), Response::ProbeAll),
            (AsyncEvent::PortChanged(1), Response::ProbeAll),
            (AsyncEvent::PortUp(1), Response::Log),
            (AsyncEvent::PortDown(2), Response::Ignore),
        ];
        for (event, expected) in cases {
            assert_eq!(response(event, 1), expected, "{event:?}");
        }
    }

    #[test]
    fn every_rank_is_probed_in_every_round_and_every_path_in_time() {
        let contiguous = |rank: usize| rank / 4;
        for host_of in [contiguous, |rank| rank % 3] {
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
