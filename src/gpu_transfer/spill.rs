//! Spilling: copying sent buffers to host memory, so that their pool can receive.
//!
//! Without it, two workers that send each other all their buffers would each wait for the other.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::state::transfers;
use crate::call::Reply;
use crate::gpu::PoolInner;
use crate::platform::backoff::Exponential;
use crate::platform::blocking_pool::run_blocking;
use crate::platform::clock;
use crate::sys::sync::lock;
use crate::worker::Worker;

/// The bounds on the pause before each attempt to spill. Most waits end before the first attempt.
const PAUSES: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_millis(100);

/// Spills the buffers that were sent from `pool`, one at a time. It never completes: a call that
/// waits for room in `pool` runs it beside that wait.
pub(super) async fn spill_repeatedly<T>(w: &Worker, pool: &Arc<PoolInner>) -> T {
    let mut backoff = Exponential::new(PAUSES, 2.0);
    let start = clock::now();
    loop {
        let _ = Reply::timer(w, backoff.next_pause()).await;
        // A new buffer is cheaper than a spill, unless its allocation waits for a kernel.
        if pool.is_growing() && clock::since(start) < *PAUSES.end() {
            continue;
        }
        // The spill is a task of its own, since this future may be dropped half-way.
        let pool = pool.clone();
        if let Ok(true) = w.spawn(async move |w| spill_one(w, &pool).await).await {
            backoff.reset();
        }
    }
}

/// Moves one sent buffer of `pool` to host memory. Returns true if it moved one.
async fn spill_one(w: &Worker, pool: &Arc<PoolInner>) -> bool {
    let (outgoing, limit) = (&transfers(w).outgoing, w.shared().settings.spill_limit);
    let Some((id, guard)) = lock(outgoing).start_spill(pool, limit) else { return false };
    let copy = run_blocking(move || {
        let mut bytes = vec![0; guard.len];
        guard.memory().download(&mut bytes).map(|()| bytes)
    });
    // The fetch will meet the same failure, and has a caller to tell.
    let Ok(Ok(bytes)) = copy.await else { return false };
    let freed = lock(outgoing).finish_spill(id, pool.gpu, bytes);
    freed.is_some()
}
