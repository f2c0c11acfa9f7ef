//! How the threads of a job are numbered.

use std::fmt;

/// The numbers of ranks and of workers in each, which give every thread its id. Workers have the
/// ids below `size()`. Rank `r`'s service thread has the id `size() + r`. The watchers come last:
/// they call only each other, and no program sees their ids.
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

    /// Returns the number of threads that a program can call: workers and service threads.
    pub fn callable(self) -> usize {
        self.size() + self.ranks
    }

    /// Returns the number of threads that have lanes, in the whole job.
    pub fn threads(self) -> usize {
        self.ranks * self.threads_per_rank()
    }

    /// Returns the number of threads that the thread at `index` can call. Their ids are the lowest.
    pub fn lane_count(self, index: usize) -> usize {
        if index == self.watcher_index() { self.threads() } else { self.callable() }
    }

    pub fn threads_per_rank(self) -> usize {
        self.workers + 2
    }

    /// Returns the id of the thread at `index` in a rank. The service thread's index is `workers`,
    /// and the watcher's is the next.
    pub fn id(self, rank: usize, index: usize) -> usize {
        if index < self.workers { rank * self.workers + index } else { index * self.ranks + rank }
    }

    pub fn watcher_index(self) -> usize {
        self.workers + 1
    }

    /// Returns the rank of a thread, and its index there.
    #[inline]
    pub fn locate(self, id: usize) -> (usize, usize) {
        match id.checked_sub(self.size()) {
            None => (id / self.workers, id % self.workers),
            Some(rank) if rank < self.ranks => (rank, self.workers),
            Some(rank) => (rank - self.ranks, self.watcher_index()),
        }
    }

    /// Returns the thread's name, for messages.
    pub fn name(self, id: usize) -> impl fmt::Display {
        let (rank, index) = self.locate(id);
        fmt::from_fn(move |f| {
            if index < self.workers {
                write!(f, "worker {id} (rank {rank})")
            } else if index == self.workers {
                write!(f, "the service thread of rank {rank}")
            } else {
                write!(f, "the watcher of rank {rank}")
            }
        })
    }
}
