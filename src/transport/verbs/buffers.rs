//! Registered memory: the buffers for sends and receives, and the registration of the rank's heap.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use crate::error::{Error, Result};
use crate::memory::{
    PacketBuffer, PacketBufferPool, Registered, Registrar, RemoteKey, locked_memory,
};
use crate::sys::mapping::{Mapping, locked_memory_limit};
use crate::sys::verbs::{Device, RemoteAccess};
use crate::units::Size;

/// The size of a send or receive buffer, and so of the largest message.
pub(super) const MESSAGE_BYTES: usize = 16 << 10;
const MIN_RECEIVE_BUFFERS: usize = 8;

/// The free send buffers of one zone.
pub(super) type SendPool = ArrayQueue<PacketBuffer>;

/// The receive buffers of each poller, and a send pool for each sending thread.
type Buffers = (Vec<Vec<PacketBuffer>>, Vec<Arc<SendPool>>);

/// Registers `count` receive buffers for each poller, and half as many send buffers for each zone.
/// The count is halved until they leave half of the locked-memory limit to the program, and then until
/// the kernel admits them.
pub(super) fn register(
    device: &Arc<Device>,
    mut count: usize,
    thread_pools: &[Arc<PacketBufferPool>],
    poller_pools: &[Arc<PacketBufferPool>],
) -> Result<Buffers> {
    let first_in_zone =
        |zone| thread_pools.iter().position(|other| Arc::ptr_eq(other, zone)).expect("itself");
    let attempt = |count: usize| -> io::Result<Buffers> {
        let receives =
            poller_pools.iter().map(|zone| zone.registered(device, count, MESSAGE_BYTES));
        let receives = receives.collect::<io::Result<_>>()?;
        let mut pools: Vec<Arc<SendPool>> = Vec::new();
        for zone in thread_pools {
            let pool = match pools.get(first_in_zone(zone)) {
                Some(shared) => shared.clone(),
                None => {
                    let pool = SendPool::new(count / 2);
                    zone.registered(device, count / 2, MESSAGE_BYTES)?
                        .into_iter()
                        .for_each(|buffer| drop(pool.push(buffer)));
                    Arc::new(pool)
                }
            };
            pools.push(pool);
        }
        Ok((receives, pools))
    };
    let is_first = |&(index, zone): &(usize, _)| first_in_zone(zone) == index;
    let zones = thread_pools.iter().enumerate().filter(is_first).count();
    let bytes = |count: usize| (poller_pools.len() * count + zones * count / 2) * MESSAGE_BYTES;
    let budget = locked_memory_limit().map_or(usize::MAX, |limit| limit / 2);
    while bytes(count) > budget && count / 2 >= MIN_RECEIVE_BUFFERS {
        count /= 2;
    }
    loop {
        match attempt(count) {
            Ok(buffers) => return Ok(buffers),
            Err(_) if count / 2 >= MIN_RECEIVE_BUFFERS => count /= 2,
            Err(error) => {
                return Err(Error::startup(format!(
                    "cannot register {} with {} ({error}): the locked-memory limit is {}. Raise it (ulimit -l \
                     unlimited, in the environment that mpirun gives the ranks), or set RANKWIRE_TRANSPORT=mpi.",
                    Size(bytes(count)),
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
}
