//! The target's side: a lane stays paused until a call's buffers are in this worker's pools.

use std::sync::Arc;

use futures_lite::future;

use super::copy::fetch;
use super::direct;
use super::release::{release, take_all_outgoing};
use super::spill::spill_repeatedly;
use super::state::{ReadyToSend, transfers};
use crate::call::with_ticks;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Allocating, Kind, Pool, PoolBuffer, PoolGuard, PoolInner, PoolLocation};
use crate::log::report;
use crate::platform::clock;
use crate::sys::sync::lock;
use crate::units::Size;
use crate::worker::Worker;

/// Handles a prelude: pauses its lane, and starts a task that receives the buffers and resumes it.
/// The prelude is the last call of its frame.
pub(super) fn on_ready_to_send(w: &Worker, requests: Vec<ReadyToSend>) {
    let (own, from) = (w.clone_handle(), w.caller());
    w.begin_prelude(from);
    w.start_task(None, async move {
        let w = &own;
        let received: Vec<Result<PoolGuard>> = match receive_buffers(w, from, &requests).await {
            Ok(guards) => guards.into_iter().map(Ok).collect(),
            Err(error) => {
                requests.iter().for_each(|rts| release(w, w.rank_of(from), rts.id));
                vec![Err(error)]
            }
        };
        w.finish_prelude(from, received.into_iter().map(|item| Box::new(item) as _).collect());
    });
}

/// Returns a filled buffer of this worker's pools for each of the `requests`, in their order.
async fn receive_buffers(
    w: &Worker,
    from: usize,
    requests: &[ReadyToSend],
) -> Result<Vec<PoolGuard>> {
    let (rank, sender) = (w.rank_of(from), w.shape().name(from));
    let mut guards: Vec<Option<PoolGuard>> = requests.iter().map(|_| None).collect();
    let mut to_fetch = Vec::new();
    // Everyone takes from the two pools in this order, so no two calls wait for each other.
    for location in [PoolLocation::Device, PoolLocation::Pinned] {
        let wanted: Vec<_> =
            (0..requests.len()).filter(|&at| requests[at].location == location).collect();
        let Some(largest) = wanted.iter().map(|&at| requests[at].len).max() else { continue };
        let pool = pool_for(w, location, wanted.len(), largest)?;
        // Buffers that are already in the right pool move by reference, but all or none: a call
        // that held a part of a pool while it waited for more could starve another such call.
        let ids: Vec<_> = wanted.iter().map(|&at| requests[at].id).collect();
        if let Some(own) = (rank == w.rank()).then(|| take_all_outgoing(w, &ids, &pool)).flatten() {
            wanted.into_iter().zip(own).for_each(|(at, guard)| guards[at] = Some(guard));
            continue;
        }
        let what = || {
            format!(
                "room for a call from {sender}, and that lane waits too: {}. Drop buffers \
                 sooner, or let the pool have more.",
                pool.describe_shortage()
            )
        };
        let room = future::or(
            pool.acquire(wanted.len(), Allocating::OnHelper),
            spill_repeatedly(w, &pool),
        );
        let room = with_stall_reports(w, room, what).await?;
        to_fetch.extend(wanted.into_iter().zip(room));
    }
    for (at, guard) in to_fetch {
        let what = || format!("a pool buffer from {sender}, or for the GPU work on it");
        let filled = async {
            match rank == w.rank() {
                true => direct::fetch(w, requests[at], guard).await,
                false => fetch(w, rank, requests[at], guard).await,
            }
        };
        guards[at] = Some(with_stall_reports(w, filled, what).await?);
    }
    Ok(guards.into_iter().flatten().collect())
}

/// Returns this worker's pool, if it could ever hold `count` buffers of `len` bytes.
fn pool_for(
    w: &Worker,
    location: PoolLocation,
    count: usize,
    len: usize,
) -> Result<Arc<PoolInner>> {
    let pool = lock(&transfers(w).pools).get(&(w.index(), location)).cloned();
    let (kind, message) = match pool {
        None if w.index() == w.workers() => {
            (ErrorKind::Usage, "a service thread has no pool: send it to a worker".to_owned())
        }
        None => (
            ErrorKind::Usage,
            format!(
                "it has no {0} pool: call {0}_pool or receive_into there first",
                location.name()
            ),
        ),
        Some(pool) if len > pool.buffer_bytes => (
            ErrorKind::Memory,
            format!("{} ({len} bytes) do not fit {pool}: give it larger ones", Size(len)),
        ),
        Some(pool) if count > pool.max_buffers => (
            ErrorKind::Memory,
            format!("one call has {count} buffers, and {pool} may have only {}", pool.max_buffers),
        ),
        Some(pool) => return Ok(pool),
    };
    Err(Error::new(kind, message))
}

impl Worker {
    /// Makes `pool` the one where buffers of its kind arrive for this worker, from now on and in
    /// later runs. Workers may share one. [`device_pool`](Self::device_pool) does this for you.
    ///
    /// It pins the rank's staging memory, and enables peer access between the pool's GPU and the
    /// others that the process has opened. Both may wait for the kernels that are running.
    pub fn receive_into<K: Kind>(&self, pool: &Pool<K>) -> Result<()> {
        if self.index() == self.workers() {
            let message = format!("{} cannot receive pool buffers: only workers can", self.name());
            return Err(Error::new(ErrorKind::Usage, message));
        }
        transfers(self).staging.prepare(self, pool.gpu());
        if pool.inner.location == PoolLocation::Device {
            pool.gpu().enable_peer_access();
        }
        let key = (self.index(), pool.inner.location);
        let _replaced = lock(&transfers(self).pools).insert(key, pool.inner.clone());
        Ok(())
    }

    /// Takes a buffer as [`Pool::take`] does, and runs this worker's calls while it waits, also
    /// for the pool to grow.
    pub fn take_from<K: Kind>(&self, pool: &Pool<K>) -> Result<PoolBuffer<K>> {
        self.check_may_wait()?;
        if let Some(guard) = pool.inner.take_free() {
            return Ok(PoolBuffer::new(guard));
        }
        let what = || format!("a buffer: {}", pool.inner.describe_shortage());
        self.block_on(with_stall_reports(self, pool.take_async(), what))?
    }
}

/// Awaits `future`, and logs `what` it waits for whenever a stall time has passed.
async fn with_stall_reports<T>(
    w: &Worker,
    future: impl Future<Output = T>,
    what: impl Fn() -> String,
) -> T {
    let start = clock::now();
    let report =
        || report!(warn, "{} has waited {:.1?} for {}", w.name(), clock::since(start), what());
    with_ticks(w, future, w.shared().settings.stall_time, report).await
}
