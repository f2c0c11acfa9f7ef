//! The bootstrap of the ranks of an MPI communicator.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::shared_memory;
use crate::error::{Error, Result};
use crate::platform::bootstrap::{Abort, Bootstrap};
use crate::sys::fd_passing::{FdReceiver, FdSender};
use crate::sys::mapping::{Mapping, memory_file};
use crate::sys::mpi::{self, Comm};
use crate::worker::announce_abort;

pub(crate) struct MpiBootstrap {
    /// The communicator, which the MPI transport shares.
    comm: Arc<Comm>,
    /// The rank and the size are kept here, since MPI's thread level may forbid other threads to ask.
    rank: usize,
    ranks: usize,
}

impl MpiBootstrap {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self { rank: comm.rank(), ranks: comm.ranks(), comm }
    }
}

impl Bootstrap for MpiBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn first_on_host(&self) -> usize {
        self.comm.first_on_host()
    }

    fn first_to_share_with(&self, on_host: &[usize]) -> usize {
        // Two ranks can share memory if one can connect to the other's socket, as `share_file` does.
        let all: &dyn Bootstrap = self;
        let nonce = all.nonce();
        let _listening = FdSender::listen(&socket_name(nonce, self.rank));
        all.sum([0]);
        let mut earlier = on_host.iter().copied().take_while(|&rank| rank < self.rank);
        let first = earlier.find(|&rank| FdReceiver::connect(&socket_name(nonce, rank)).is_ok());
        all.sum([0]);
        first.unwrap_or(self.rank)
    }

    fn all_gather_bytes(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        self.comm.all_gather(mine)
    }

    fn all_to_all_bytes(&self, to_each: &[Vec<u8>]) -> Vec<Vec<u8>> {
        self.comm.all_to_all(to_each)
    }

    fn sum_into(&self, mine: &[u64], sums: &mut [u64]) {
        self.comm.sum_into(mine, sums);
    }

    fn stream_to_first(
        &self,
        parts: &mut dyn Iterator<Item = Vec<u8>>,
        take: &mut dyn FnMut(&[u8]),
    ) {
        // An empty part ends a rank's stream.
        if self.rank != 0 {
            return parts.chain([Vec::new()]).for_each(|part| self.comm.send(0, &part));
        }
        parts.for_each(|part| take(&part));
        for rank in 1..self.ranks {
            let parts = std::iter::repeat_with(|| self.comm.receive(rank));
            parts.take_while(|part| !part.is_empty()).for_each(|part| take(&part));
        }
    }

    fn map_shared(&self, neighbours: &[usize], sizes: [usize; 2]) -> Result<[Arc<Mapping>; 2]> {
        let file = share_file(self, neighbours, sizes[0] + sizes[1])?;
        <dyn Bootstrap>::agree(self, shared_memory::map(file, sizes))
    }

    fn aborter(&self) -> Option<Abort> {
        if self.ranks == 1 {
            return None;
        }
        // The handle is weak, so that it does not keep `close` from freeing the communicator.
        let comm = Arc::downgrade(&self.comm);
        Some(Box::new(move |error| {
            announce_abort(error);
            mpi::abort(comm.upgrade().as_deref())
        }))
    }

    fn close(self: Box<Self>) {
        if let Some(comm) = Arc::into_inner(self.comm) {
            comm.close();
        }
    }
}

fn socket_name(nonce: u64, rank: usize) -> String {
    format!("rankwire-{nonce:016x}-{rank}")
}

/// Returns a file in memory that the first of `neighbours` makes and hands to the others, or `None`
/// if this rank has no other neighbour. Collective.
fn share_file(
    bootstrap: &dyn Bootstrap,
    neighbours: &[usize],
    bytes: usize,
) -> Result<Option<OwnedFd>> {
    let (first, nonce) = (neighbours[0], bootstrap.nonce());
    let (gives, takes) =
        (bootstrap.rank() == first && neighbours.len() > 1, bootstrap.rank() != first);
    let name = socket_name(nonce, first);
    let explain = |error: io::Error| {
        if error.kind() == io::ErrorKind::FileTooLarge {
            return Error::startup(format!("cannot map the host's shared memory: {error}."));
        }
        Error::startup(format!(
            "cannot share memory with the other ranks on its host: {error}. They must have one user and \
             one network namespace, and be fewer than net.core.somaxconn; otherwise set RANKWIRE_TRANSPORT to verbs or mpi."
        ))
    };
    let offer = gives.then(|| Ok((FdSender::listen(&name)?, memory_file(bytes)?)));
    let offer = bootstrap.agree(offer.transpose().map_err(explain))?;
    let receiver =
        bootstrap.agree(takes.then(|| FdReceiver::connect(&name)).transpose().map_err(explain))?;
    let given = offer.map(|(sender, file)| sender.give(file.as_fd()).map(|()| file));
    let given = bootstrap.agree(given.transpose().map_err(explain))?;
    Ok(bootstrap.agree(receiver.map(FdReceiver::take).transpose().map_err(explain))?.or(given))
}
