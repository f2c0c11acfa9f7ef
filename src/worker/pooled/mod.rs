//! Buffers of GPU pools as arguments and replies.
//!
//! 1. The sender leaves the buffers in its rank's dock, and sends a notice just ahead of the call.
//! 2. The notice shuts that lane at the target, which takes as many buffers from its own pool.
//! 3. The two ranks' service threads move the bytes, in chunks.
//! 4. The lane opens, and the call finds the buffers.
//!
//! So a full pool holds back one lane, and the data waits where it was. A service thread has no
//! pool, so the lanes that step 3 uses are never shut. Only step 3 knows how the bytes travel.

mod land;
mod lend;
mod outgoing;
mod staging;
mod transfer;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_lite::future;
use slab::Slab;

use super::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Kind, Place, Pool, PoolBuffer, Stock};
use crate::log::report;
use crate::sys::sync::lock;

/// What the threads of a rank share. It costs nothing until a pool buffer moves.
#[derive(Default)]
pub(super) struct Dock {
    /// Where each worker's buffers arrive, by its index.
    pools: Mutex<HashMap<(usize, Place), Arc<Stock>>>,
    outgoing: Mutex<outgoing::Outgoing>,
    /// On their way from a worker to the service thread.
    orders: Mutex<Slab<transfer::Order>>,
    staging: staging::Staging,
}

impl Worker {
    /// Makes `pool` the one where buffers of its kind arrive for this worker, from now on and in
    /// later runs. Workers may share one. [`device_pool`](Self::device_pool) does this for you.
    pub fn receive_into<K: Kind>(&self, pool: &Pool<K>) -> Result<()> {
        if self.index() == self.workers() {
            let message = format!("{} cannot receive pool buffers: only workers can", self.name());
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let key = (self.index(), pool.stock.place);
        let _replaced = lock(&self.0.rank.dock.pools).insert(key, pool.stock.clone());
        Ok(())
    }

    /// As [`Pool::take`], and runs this worker's calls while it waits.
    pub fn take_from<K: Kind>(&self, pool: &Pool<K>) -> Result<PoolBuffer<K>> {
        self.check_may_wait()?;
        if let Some(loan) = pool.stock.take_free() {
            return Ok(PoolBuffer::new(loan));
        }
        let what = || format!("a buffer: {}", pool.stock.shortage());
        self.block_on(self.reporting(pool.take_async(), what))?
    }

    /// Awaits `future`, and says `what` it waits for whenever a stall time has passed.
    async fn reporting<T>(&self, future: impl Future<Output = T>, what: impl Fn() -> String) -> T {
        let (mut future, start) = (pin!(future), Instant::now());
        loop {
            let stall = async { self.timer(self.0.rank.settings.stall_time).await.map(|()| None) };
            let done = async { Ok(Some(future.as_mut().await)) };
            if let Ok(Some(value)) = future::or(done, stall).await {
                return value;
            }
            report!(warn, "{} has waited {:.1?} for {}", self.name(), start.elapsed(), what());
        }
    }
}
