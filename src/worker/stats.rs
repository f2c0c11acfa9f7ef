//! Counters.

use super::Worker;
use crate::memory::Purpose;

/// What a thread has done since the job began, from [`Worker::stats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes of calls, replies and collectives that this thread has sent by copying them.
    pub bytes_copied: u64,
    /// Bytes of [`Buffer`](crate::Buffer)s that it has sent without a copy.
    pub bytes_moved: u64,
    /// Bytes that it has put or got by RDMA, with no thread of the owner's involved.
    pub bytes_by_rdma: u64,
    /// Bytes that its rank has reserved for buffers now, which the memory limit bounds.
    pub memory_reserved: u64,
}

impl Worker {
    /// This thread's counters. A call counts once its batch has been closed.
    pub fn stats(&self) -> Stats {
        let (bytes_copied, bytes_moved) =
            self.with_outbox(|outbox| (outbox.backlogs.bytes_copied, outbox.backlogs.bytes_moved));
        Stats {
            bytes_copied,
            bytes_moved,
            bytes_by_rdma: self.0.seat.bytes_by_rdma.get(),
            memory_reserved: self.0.rank.station.memory.reserved(Purpose::Buffers) as u64,
        }
    }
}
