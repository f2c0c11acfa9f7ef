//! The queue between two processes, beside a pair of Unix stream sockets.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rankwire::bytemuck::{cast_slice, cast_slice_mut};
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives, Group};
use rankwire::queue::{Queue, QueueConfig};

use super::bulk::sum_of;
use super::{Bench, Figure, Outcome, check};

/// Sent in turn, so that a lost, repeated or stale message has the wrong sum.
const PAYLOADS: u64 = 61;

pub fn queue(bench: &Bench<'_>) -> Outcome {
    let host = bench.world.split_shared(0).group();
    let with_first = bench.world.group().translate_rank(0, &host).is_some();
    if !bench.w.broadcast(bench.last(), Some(with_first))? {
        bench.print(
            "queue",
            format_args!("skipped: the first and last rank are on different hosts"),
        );
        return Ok(());
    }
    compare(bench, "queue 64 B", 64, Figure::MillionsPerSecond)?;
    compare(bench, "queue 1 MiB", 1 << 20, Figure::GigabytesPerSecond(1 << 20))
}

/// On both sides, each message is sent by one copying call, and the receiver checks its sum.
fn compare(bench: &Bench<'_>, name: &str, bytes: usize, figure: Figure) -> Outcome {
    let ends = connect(bench, QueueConfig::new(8 << 20).largest(bytes))?;
    let words = bytes as u64 / 8;
    let payloads: Vec<Vec<u64>> = (0..if bench.is_first() { PAYLOADS } else { 0 })
        .map(|nth| (nth..nth + words).collect())
        .collect();
    let messages = |count| payloads.iter().cycle().take(count as usize).map(|at| cast_slice(at));
    let sums = |count| {
        (0..PAYLOADS).map(|nth| nth * words + words * (words - 1) / 2).cycle().take(count as usize)
    };

    let ours = |count: u64| {
        match &ends {
            Some((queue, _)) if bench.is_first() => {
                messages(count).try_for_each(|message| queue.send(message))?;
            }
            Some((queue, _)) => {
                for sum in sums(count) {
                    check(name, sum_of(cast_slice(&queue.receive()?)), sum)?;
                }
            }
            None => {}
        }
        bench.world.barrier();
        Ok(())
    };
    let landing = std::cell::RefCell::new(vec![0u64; bytes / 8]);
    let theirs = |count: u64| {
        match ends.as_ref().map(|(_, socket)| socket) {
            Some(mut socket) if bench.is_first() => {
                messages(count).try_for_each(|message| socket.write_all(message))?;
            }
            Some(mut socket) => {
                let landing = &mut landing.borrow_mut()[..];
                for sum in sums(count) {
                    socket.read_exact(cast_slice_mut(landing))?;
                    check(name, sum_of(landing), sum)?;
                }
            }
            None => {}
        }
        bench.world.barrier();
        Ok(())
    };
    bench.compare(name, figure, ours, ("socket", theirs))
}

/// Only the first and the last rank get ends.
fn connect(bench: &Bench<'_>, config: QueueConfig) -> Outcome<Option<(Queue, UnixStream)>> {
    if bench.is_first() {
        let queue = Queue::create(config)?;
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(queue.token())?)?;
        bench.w.broadcast(0, Some(queue.token().to_owned()))?;
        return Ok(Some((queue, listener.accept()?.0)));
    }
    let token: String = bench.w.broadcast(0, None)?;
    if !bench.is_last() {
        return Ok(None);
    }
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&token)?)?;
    Ok(Some((Queue::attach(&token)?, socket)))
}
