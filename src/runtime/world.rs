//! The ranks of a job, as start-up and shutdown see them. Without MPI there is one.

#[cfg(feature = "mpi")]
use std::sync::Arc;

use crate::error::{Error, Fault, Result};
#[cfg(feature = "mpi")]
use crate::protocol::codec;
#[cfg(feature = "mpi")]
use crate::sys::mpi::Comm;
use crate::sys::process::host_name;
use crate::worker::Wire;

pub(super) struct World {
    pub rank: usize,
    pub ranks: usize,
    #[cfg(feature = "mpi")]
    pub comm: Option<Arc<Comm>>,
}

impl World {
    pub fn alone() -> Self {
        Self {
            rank: 0,
            ranks: 1,
            #[cfg(feature = "mpi")]
            comm: None,
        }
    }

    #[cfg(feature = "mpi")]
    pub fn of(comm: Comm) -> Self {
        Self { rank: comm.rank(), ranks: comm.ranks(), comm: Some(Arc::new(comm)) }
    }

    /// The lowest rank on this rank's host.
    pub fn first_on_host(&self) -> usize {
        #[cfg(feature = "mpi")]
        if let Some(comm) = &self.comm {
            return comm.first_on_host();
        }
        0
    }

    pub fn all_gather<T: Wire>(&self, mine: T) -> Vec<T> {
        #[cfg(feature = "mpi")]
        if let Some(comm) = &self.comm {
            return decode_all(comm.all_gather(&codec::to_bytes(&mine).expect("plain data")));
        }
        vec![mine]
    }

    /// Collective. Rank 0 passes every rank's `parts`, none of them empty, to `take`, in order.
    pub fn stream_to_first(
        &self,
        parts: impl Iterator<Item = Vec<u8>>,
        mut take: impl FnMut(&[u8]),
    ) {
        #[cfg(feature = "mpi")]
        if let Some(comm) = self.comm.as_ref().filter(|_| self.rank != 0) {
            return parts.chain([Vec::new()]).for_each(|part| comm.send(0, &part));
        }
        parts.for_each(|part| take(&part));
        #[cfg(feature = "mpi")]
        for (comm, rank) in
            self.comm.iter().flat_map(|comm| std::iter::repeat(comm).zip(1..self.ranks))
        {
            let parts = std::iter::repeat_with(|| comm.receive(rank));
            parts.take_while(|part| !part.is_empty()).for_each(|part| take(&part));
        }
    }

    /// Collective. If any rank failed, all return the error of the first that did.
    pub fn agree<T>(&self, mine: Result<T>) -> Result<T> {
        if self.ranks == 1 {
            return mine;
        }
        let located = |error: &Error| {
            Error::new(error.kind(), format!("rank {} on {}: {error}", self.rank, host_name()))
        };
        let fault = mine.as_ref().err().map(|error| Fault::from(&located(error)));
        #[cfg(feature = "mpi")]
        if self.comm.as_ref().is_some_and(|comm| comm.sum([fault.is_some().into()]) == [0]) {
            return mine;
        }
        Err(self.all_gather(fault).into_iter().flatten().next().expect("a rank failed").into())
    }

    /// What ends all ranks, if there are several.
    pub fn aborter(&self) -> Option<Box<dyn Fn() + Send + Sync>> {
        #[cfg(feature = "mpi")]
        if let Some(comm) = self.comm.as_ref().filter(|_| self.ranks > 1) {
            let comm = Arc::downgrade(comm);
            return Some(Box::new(move || crate::sys::mpi::abort(comm.upgrade().as_deref())));
        }
        None
    }

    /// Collective. Gives back what MPI holds for the job.
    pub fn close(self) {
        #[cfg(feature = "mpi")]
        if let Some(comm) = self.comm.and_then(Arc::into_inner) {
            comm.close();
        }
    }
}

#[cfg(feature = "mpi")]
pub(super) fn decode_all<T: Wire>(parts: Vec<Vec<u8>>) -> Vec<T> {
    parts.iter().map(|part| codec::from_bytes(part).expect("all ranks run one build")).collect()
}
