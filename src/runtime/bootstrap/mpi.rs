//! The bootstrap of the ranks of an MPI communicator.

use std::sync::Arc;

use crate::platform::bootstrap::Bootstrap;
use crate::sys::mpi::{self, Comm};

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

    fn aborter(&self) -> Option<Box<dyn Fn() + Send + Sync>> {
        if self.ranks == 1 {
            return None;
        }
        // The handle is weak, so that it does not keep `close` from freeing the communicator.
        let comm = Arc::downgrade(&self.comm);
        Some(Box::new(move || mpi::abort(comm.upgrade().as_deref())))
    }

    fn close(self: Box<Self>) {
        if let Some(comm) = Arc::into_inner(self.comm) {
            comm.close();
        }
    }
}
