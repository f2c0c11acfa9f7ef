//! Making queue pairs, and sharing them out among the pollers and their completion queues.

use std::io;
use std::sync::Arc;

use super::connection::Connection;
use super::depths::Depths;
use super::poller::PollerQueues;
use super::scratch::Scratch;
use crate::memory::locked_memory;
use crate::sys::verbs::{CompletionQueue, QueuePair};

/// One poller's queues, and its newest completion queue with the queue pairs that it still has room for.
struct Share {
    queues: PollerQueues,
    newest: Option<(Arc<CompletionQueue>, usize)>,
}

/// Makes a rank's connections, at start or later.
pub(super) struct ConnectionFactory {
    shares: Vec<Share>,
    depths: Depths,
    scratch: Arc<Scratch>,
    made: usize,
}

impl ConnectionFactory {
    pub fn new(pollers: &[PollerQueues], depths: Depths, scratch: Arc<Scratch>) -> Self {
        let shares = pollers.iter().cloned().map(|queues| Share { queues, newest: None }).collect();
        Self { shares, depths, scratch, made: 0 }
    }

    /// Makes a queue pair to `peer`, which is not connected yet. Returns it with the index of its
    /// poller, to which the connections must be added in the order of their making.
    pub fn make(&mut self, peer: usize) -> io::Result<(usize, Arc<Connection>)> {
        let (poller, position) = (self.made % self.shares.len(), self.made / self.shares.len());
        let Share { queues, newest } = &mut self.shares[poller];
        let (completions, room) = match newest {
            Some(newest @ (_, 1..)) => newest,
            _ => {
                let (sharers, entries) = self.depths.next_completion_queue(position);
                newest.insert((CompletionQueue::new(&queues.channel, entries)?, sharers))
            }
        };
        let (depth, scratch) = (self.depths.send, self.scratch.clone());
        let queue_pair = QueuePair::new(completions, &queues.receives, depth)?;
        *room -= 1;
        self.made += 1;
        Ok((poller, Arc::new(Connection::new(queue_pair, peer, position, depth, scratch))))
    }

    /// The number of connections so far.
    pub fn made(&self) -> usize {
        self.made
    }
}

/// Says that a rank cannot have `count` queue pairs on `device`, and gives the cure.
pub(super) fn explain_shortage(device: &str, count: usize, error: &io::Error) -> String {
    format!(
        "cannot make {count} queue pairs on {device}: {error}. The locked-memory limit is {}. \
         Raise it, use fewer ranks with more workers each, or set RANKWIRE_TRANSPORT=mpi.",
        locked_memory()
    )
}
