//! How the threads of a job are numbered.

use std::fmt;

/// The numbers of ranks and of workers in each, which give every thread its id. Workers have the
/// ids below `size()`. Rank `r`'s service thread has the id `size() + r`. Next come the ranks'
/// shared workers, which make the calls of clients and get only replies. The watchers come last, and
/// call only each other. No program sees the ids of those two kinds.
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

    /// Returns the number of threads that make a program's calls: all but the watchers. Their ids are
    /// the lowest.
    pub fn callers(self) -> usize {
        self.ranks * self.callers_per_rank()
    }

    pub fn callers_per_rank(self) -> usize {
        self.workers + 2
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
        self.workers + 3
    }

    /// Returns the id of the thread at `index` in a rank. The service thread's index is `workers`.
    pub fn id(self, rank: usize, index: usize) -> usize {
        if index < self.workers { rank * self.workers + index } else { index * self.ranks + rank }
    }

    /// Returns the id of a rank's service thread, or panics if there is no such rank.
    #[track_caller]
    pub fn service_of(self, rank: usize) -> usize {
        assert!(rank < self.ranks, "there is no rank {rank}: the job has {}", self.ranks);
        self.size() + rank
    }

    /// Returns the id under which a program knows the sender of a call. A shared worker goes by that of
    /// its rank's service thread, which can be called.
    #[inline]
    pub fn caller_of(self, sender: usize) -> usize {
        let is_shared = (self.callable()..self.callers()).contains(&sender);
        if is_shared { sender - self.ranks } else { sender }
    }

    /// Panics unless `id` is among the `lane_count` that a thread can call.
    #[inline]
    #[track_caller]
    pub fn check_id(&self, id: usize, lane_count: usize) {
        if id >= lane_count {
            self.no_such_id(id);
        }
    }

    #[cold]
    #[track_caller]
    fn no_such_id(&self, id: usize) -> ! {
        panic!("there is no worker {id}: the job has {} workers", self.size())
    }

    /// Returns the index of the worker that a rank's clients share.
    pub fn shared_index(self) -> usize {
        self.workers + 1
    }

    pub fn watcher_index(self) -> usize {
        self.workers + 2
    }

    /// Returns the rank of a thread, and its index there.
    #[inline]
    pub fn locate(self, id: usize) -> (usize, usize) {
        match id.checked_sub(self.size()) {
            None => (id / self.workers, id % self.workers),
            Some(rank) if rank < self.ranks => (rank, self.workers),
            Some(nth) if nth < 2 * self.ranks => (nth - self.ranks, self.shared_index()),
            Some(nth) => (nth - 2 * self.ranks, self.watcher_index()),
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
            } else if index == self.shared_index() {
                write!(f, "a client of rank {rank}")
            } else {
                write!(f, "the watcher of rank {rank}")
            }
        })
    }
}
