//! The target's side: the lane stays shut until a call's buffers are in this worker's pools.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future;

use super::copy::fetch;
use super::state::{Notice, dismiss, dock, spill, undock_all};
use crate::call::{Reply, with_ticks};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Kind, Pool, PoolBuffer};
use crate::gpu::{Loan, Place, Stock};
use crate::log::report;
use crate::platform::clock;
use crate::sys::sync::lock;
use crate::units::Size;
use crate::worker::Worker;

/// Bounds on the pauses between looks for a buffer to spill. Most waits end before the first.
const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// The handler of notices, which is the last of its frame.
pub(super) fn expect(w: &Worker, notices: Vec<Notice>) {
    let (own, from) = (w.clone_handle(), w.caller());
    w.begin_prelude(from);
    w.start_task(None, async move {
        let w = &own;
        let landed = match land(w, from, &notices).await {
            Ok(loans) => loans.into_iter().map(Ok).collect(),
            Err(error) => {
                notices.iter().for_each(|notice| dismiss(w, w.rank_of(from), notice.id));
                VecDeque::from([Err(error)])
            }
        };
        w.finish_prelude(
            from,
            landed.into_iter().map(|loan: Result<Loan>| Box::new(loan) as _).collect(),
        );
    });
}

async fn land(w: &Worker, from: usize, notices: &[Notice]) -> Result<Vec<Loan>> {
    let (rank, sender) = (w.rank_of(from), w.shape().name(from));
    let mut loans: Vec<Option<Loan>> = notices.iter().map(|_| None).collect();
    let mut to_fetch = Vec::new();
    // Everyone takes from the two pools in this order, so no two calls wait for each other.
    for place in [Place::Device, Place::Pinned] {
        let wanted: Vec<_> = (0..notices.len()).filter(|&at| notices[at].place == place).collect();
        let Some(largest) = wanted.iter().map(|&at| notices[at].len).max() else { continue };
        let stock = pool_for(w, place, wanted.len(), largest)?;
        // What is in the right pool already moves by reference, but all or nothing: a call
        // that held a part of a pool while it waited for more could starve another such call.
        let ids: Vec<_> = wanted.iter().map(|&at| notices[at].id).collect();
        if let Some(own) = (rank == w.rank()).then(|| undock_all(w, &ids, &stock)).flatten() {
            wanted.into_iter().zip(own).for_each(|(at, loan)| loans[at] = Some(loan));
            continue;
        }
        let what = || {
            format!(
                "room for a call from {sender}, and that lane waits too: {}. Drop buffers \
                     sooner, or let the pool have more.",
                stock.shortage()
            )
        };
        let room = future::or(stock.request(wanted.len()), make_room(w, &stock));
        let room = reporting(w, room, what).await?;
        to_fetch.extend(wanted.into_iter().zip(room));
    }
    for (at, loan) in to_fetch {
        let what = || format!("a pool buffer from {sender}, or for the GPU work on it");
        loans[at] = Some(reporting(w, fetch(w, rank, notices[at], loan), what).await?);
    }
    Ok(loans.into_iter().flatten().collect())
}

/// Spills what was sent from a pool that a call waits for, and never ends. Without it, two
/// workers that send each other all their buffers would each wait for the other.
async fn make_room<T>(w: &Worker, stock: &Arc<Stock>) -> T {
    let mut pause = MIN_PAUSE;
    loop {
        let _ = Reply::timer(w, pause).await;
        // A task of its own, since this future may be dropped half-way.
        let stock = stock.clone();
        let spilled = w.spawn(async move |w| spill(w, &stock).await).await;
        pause = if let Ok(true) = spilled { MIN_PAUSE } else { MAX_PAUSE.min(2 * pause) };
    }
}

/// This worker's pool, if it could ever hold `count` buffers of `len` bytes.
fn pool_for(w: &Worker, place: Place, count: usize, len: usize) -> Result<Arc<Stock>> {
    let stock = lock(&dock(w).pools).get(&(w.index(), place)).cloned();
    let (kind, message) = match stock {
        None if w.index() == w.workers() => {
            (ErrorKind::Usage, "a service thread has no pool: send it to a worker".to_owned())
        }
        None => (
            ErrorKind::Usage,
            format!("it has no {0} pool: call {0}_pool or receive_into there first", place.name()),
        ),
        Some(stock) if len > stock.buffer_bytes => (
            ErrorKind::Memory,
            format!("{} ({len} bytes) do not fit {stock}: give it larger ones", Size(len)),
        ),
        Some(stock) if count > stock.most => (
            ErrorKind::Memory,
            format!("one call has {count} buffers, and {stock} may have only {}", stock.most),
        ),
        Some(stock) => return Ok(stock),
    };
    Err(Error::new(kind, message))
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
        let _replaced = lock(&dock(self).pools).insert(key, pool.stock.clone());
        Ok(())
    }

    /// As [`Pool::take`], and runs this worker's calls while it waits.
    pub fn take_from<K: Kind>(&self, pool: &Pool<K>) -> Result<PoolBuffer<K>> {
        self.check_may_wait()?;
        if let Some(loan) = pool.stock.take_free() {
            return Ok(PoolBuffer::new(loan));
        }
        let what = || format!("a buffer: {}", pool.stock.shortage());
        self.block_on(reporting(self, pool.take_async(), what))?
    }
}

/// Awaits `future`, and says `what` it waits for whenever a stall time has passed.
async fn reporting<T>(w: &Worker, future: impl Future<Output = T>, what: impl Fn() -> String) -> T {
    let start = clock::now();
    let report =
        || report!(warn, "{} has waited {:.1?} for {}", w.name(), clock::since(start), what());
    with_ticks(w, future, w.shared().settings.stall_time, report).await
}
