//! Registered memory: the buffers for sends and receives, and the registration of the rank's heap.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::send_pool::SendPool;
use crate::error::{Error, Result};
use crate::memory::{
    PacketBuffer, PacketBufferPool, Registered, Registrar, RemoteKey, locked_memory,
};
use crate::sys::limits::locked_memory_limit;
use crate::sys::mapping::Mapping;
use crate::sys::verbs::{Device, RemoteAccess};
use crate::units::Size;

/// The size of a send or receive buffer, and so of the largest message.
pub(super) const MESSAGE_BYTES: usize = 16 << 10;

/// The receives that a rank wants for each lane from a remote worker: a quarter of the packets that
/// the lane's credit allows, since not all lanes are full at once.
const RECEIVES_PER_LANE: usize = 32;
/// The most receives of a rank, and of a rank for each of its workers. The second bounds the memory
/// of a host that has a rank on each core.
const MAX_RECEIVES: usize = 4096;
const MAX_RECEIVES_PER_WORKER: usize = 2048;
/// The counts of a small job.
pub(super) const SMALL: BufferCounts = BufferCounts { receives: 256, spares: 256, sends: 128 };
/// The counts below which a rank does not start.
const MIN: BufferCounts = BufferCounts { receives: 8, spares: 0, sends: 4 };

/// How many buffers a rank registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BufferCounts {
    /// The receives that each poller keeps posted.
    pub receives: usize,
    /// The further receive buffers of each poller, which replace those that threads hold.
    pub spares: usize,
    /// The send buffers of each zone.
    pub sends: usize,
}

impl BufferCounts {
    /// The counts for a rank of `workers` workers, with verbs to `peers` ranks of the same size.
    pub fn wanted(workers: usize, peers: usize, pollers: usize) -> Self {
        let of_rank = (workers * workers * peers * RECEIVES_PER_LANE)
            .min(MAX_RECEIVES)
            .min(workers * MAX_RECEIVES_PER_WORKER);
        let receives = (of_rank / pollers).max(SMALL.receives);
        Self { receives, spares: (receives / 4).max(SMALL.spares), ..SMALL }
    }

    /// The next smaller counts, if there are any. Receives shrink first, as far as a small job's.
    fn smaller(self) -> Option<Self> {
        let floor = if self.receives > SMALL.receives { SMALL } else { MIN };
        let halve = |count: usize, floor: usize| (count / 2).max(floor).min(count);
        let smaller = Self {
            receives: halve(self.receives, floor.receives),
            spares: halve(self.spares, floor.spares),
            sends: halve(self.sends, floor.sends),
        };
        (smaller != self).then_some(smaller)
    }

    pub fn bytes(self, pollers: usize, zones: usize) -> usize {
        (pollers * (self.receives + self.spares) + zones * self.sends) * MESSAGE_BYTES
    }

    /// Shrinks the counts until they leave half of a locked-memory `limit` to the program, or are the
    /// smallest.
    pub fn within(mut self, limit: Option<usize>, pollers: usize, zones: usize) -> Self {
        while limit.is_some_and(|limit| self.bytes(pollers, zones) > limit / 2)
            && let Some(smaller) = self.smaller()
        {
            self = smaller;
        }
        self
    }
}

/// A rank's registered buffers.
pub(super) struct Buffers {
    pub counts: BufferCounts,
    /// The receive buffers of each poller, with the spares.
    pub receives: Vec<Vec<PacketBuffer>>,
    /// The send pool of each thread. The threads of a zone share one.
    pub send_pools: Vec<Arc<SendPool>>,
}

/// The index of the first of the threads' `pools` that is `zone`.
fn first_in_zone(pools: &[Arc<PacketBufferPool>], zone: &Arc<PacketBufferPool>) -> usize {
    pools.iter().position(|other| Arc::ptr_eq(other, zone)).expect("it is one of them")
}

/// The number of zones that the threads' `pools` lie in.
pub(super) fn count_zones(pools: &[Arc<PacketBufferPool>]) -> usize {
    (0..pools.len()).filter(|&index| first_in_zone(pools, &pools[index]) == index).count()
}

/// Registers the buffers of a rank in a job of `ranks`. The counts shrink until the kernel admits them.
pub(super) fn register(
    device: &Arc<Device>,
    mut counts: BufferCounts,
    ranks: usize,
    thread_pools: &[Arc<PacketBufferPool>],
    poller_pools: &[Arc<PacketBufferPool>],
) -> Result<Buffers> {
    let attempt = |counts: BufferCounts| -> io::Result<Buffers> {
        let register =
            |zone: &PacketBufferPool, count| zone.registered(device, count, MESSAGE_BYTES);
        let receives =
            poller_pools.iter().map(|zone| register(zone, counts.receives + counts.spares));
        let receives = receives.collect::<io::Result<_>>()?;
        let mut send_pools: Vec<Arc<SendPool>> = Vec::new();
        for zone in thread_pools {
            send_pools.push(match send_pools.get(first_in_zone(thread_pools, zone)) {
                Some(shared) => shared.clone(),
                None => SendPool::new(register(zone, counts.sends)?, ranks),
            });
        }
        Ok(Buffers { counts, receives, send_pools })
    };
    loop {
        match (attempt(counts), counts.smaller()) {
            (Ok(buffers), _) => return Ok(buffers),
            (Err(_), Some(smaller)) => counts = smaller,
            (Err(error), None) => {
                return Err(Error::startup(format!(
                    "cannot register {} with {} ({error}): the locked-memory limit is {}. Raise it (ulimit -l \
                     unlimited, in the environment that mpirun gives the ranks), or set RANKWIRE_TRANSPORT=mpi.",
                    Size(counts.bytes(poller_pools.len(), count_zones(thread_pools))),
                    device.name,
                    locked_memory(),
                )));
            }
        }
    }
}

impl Registrar for Arc<Device> {
    fn register_range(
        &self,
        memory: &Arc<Mapping>,
        range: &Range<usize>,
        exposed: bool,
    ) -> io::Result<Registered> {
        let remote = if exposed { RemoteAccess::ReadAndWrite } else { RemoteAccess::Read };
        let registration = self.register(memory, range.start, range.len(), remote)?;
        Ok(Registered {
            local_key: registration.local_key(),
            remote_key: RemoteKey::from_bits(registration.remote_key().into()),
            _owner: Arc::new(registration),
        })
    }

    fn max_bytes(&self) -> Option<usize> {
        locked_memory_limit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn receives_grow_with_the_lanes_up_to_a_bound() {
        let sizes = |workers, peers, pollers| {
            let counts = BufferCounts::wanted(workers, peers, pollers);
            (counts.receives, counts.bytes(pollers, 1) >> 20)
        };
        assert_eq!(sizes(2, 2, 1), (256, 10));
        assert_eq!(sizes(4, 2, 1), (1024, 22));
        assert_eq!(sizes(1, 1000, 1), (2048, 42));
        assert_eq!(sizes(16, 1, 1), (4096, 82));
        assert_eq!(sizes(64, 1000, 4), (1024, 82));
    }

    #[test]
    fn buffers_leave_half_of_a_locked_memory_limit() {
        let within = |limit| BufferCounts::wanted(16, 8, 1).within(Some(limit), 1, 1);
        assert_eq!(within(1 << 30).receives, 4096);
        assert_eq!(within(20 << 20), SMALL);
        assert_eq!(within(8 << 20), BufferCounts { receives: 64, spares: 64, sends: 32 });
        assert_eq!((within(64 << 10), MIN.bytes(1, 1)), (MIN, 192 << 10));
    }
}
