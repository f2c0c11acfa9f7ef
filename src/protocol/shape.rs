//! How the threads of a job are numbered.

use std::fmt;

/// Workers have the ids below `size()`. Rank `r`'s service thread has the id `size() + r`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub ranks: usize,
    pub workers: usize,
}

impl Shape {
    #[inline]
    pub fn size(self) -> usize {
        self.ranks * self.workers
    }

    /// Threads that can be called, in the whole job.
    pub fn threads(self) -> usize {
        self.size() + self.ranks
    }

    pub fn threads_per_rank(self) -> usize {
        self.workers + 1
    }

    /// The service thread's index is `workers`.
    pub fn id(self, rank: usize, index: usize) -> usize {
        if index < self.workers { rank * self.workers + index } else { self.size() + rank }
    }

    /// The rank of a thread, and its index there.
    #[inline]
    pub fn locate(self, id: usize) -> (usize, usize) {
        match id.checked_sub(self.size()) {
            None => (id / self.workers, id % self.workers),
            Some(rank) => (rank, self.workers),
        }
    }

    /// The thread's name in messages.
    pub fn name(self, id: usize) -> impl fmt::Display {
        let (rank, index) = self.locate(id);
        fmt::from_fn(move |f| {
            if index < self.workers {
                write!(f, "worker {id} (rank {rank})")
            } else {
                write!(f, "the service thread of rank {rank}")
            }
        })
    }
}
