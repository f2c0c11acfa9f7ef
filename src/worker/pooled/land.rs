//! The target's side: the lane stays shut until a call's buffers are in this worker's pools.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future;

use super::lend::Notice;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::{Loan, Place, Stock};
use crate::sys::sync::lock;
use crate::units::Size;
use crate::worker::Worker;
use crate::worker::loans::Landed;

/// Bounds on the pauses between looks for a buffer to spill. Most waits end before the first.
const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(100);

impl Worker {
    /// The handler of notices, which is the last of its frame.
    pub(super) fn expect(&self, notices: Vec<Notice>) {
        let (w, from) = (self.another_handle(), self.caller());
        self.0.partial.borrow_mut().entry(from).or_default().is_landing = true;
        // The end of a throttle could not be heard now, and the body may hold the pool's buffers.
        self.with_outbox(|outbox| outbox.set_throttled(from, false));
        self.start_task(None, async move {
            let landed = match w.land(from, &notices).await {
                Ok(loans) => loans.into_iter().map(Ok).collect(),
                Err(error) => {
                    notices.iter().for_each(|notice| w.dismiss(w.rank_of(from), notice.id));
                    VecDeque::from([Err(error)])
                }
            };
            let mut partial = w.0.partial.borrow_mut();
            let next = partial.entry(from).or_default();
            (next.is_landing, next.landed) = (false, Landed(landed));
        });
    }

    async fn land(&self, from: usize, notices: &[Notice]) -> Result<Vec<Loan>> {
        let (rank, sender) = (self.rank_of(from), self.shape().name(from));
        let mut loans: Vec<Option<Loan>> = notices.iter().map(|_| None).collect();
        let mut to_fetch = Vec::new();
        // Everyone takes from the two pools in this order, so no two calls wait for each other.
        for place in [Place::Device, Place::Pinned] {
            let wanted: Vec<_> =
                (0..notices.len()).filter(|&at| notices[at].place == place).collect();
            let Some(largest) = wanted.iter().map(|&at| notices[at].len).max() else { continue };
            let stock = self.pool_for(place, wanted.len(), largest)?;
            // What is in the right pool already moves by reference, but all or nothing: a call
            // that held a part of a pool while it waited for more could starve another such call.
            let ids: Vec<_> = wanted.iter().map(|&at| notices[at].id).collect();
            if let Some(own) =
                (rank == self.rank()).then(|| self.undock_all(&ids, &stock)).flatten()
            {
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
            let room = future::or(stock.request(wanted.len()), self.make_room(&stock));
            let room = self.reporting(room, what).await?;
            to_fetch.extend(wanted.into_iter().zip(room));
        }
        for (at, loan) in to_fetch {
            let what = || format!("a pool buffer from {sender}, or for the GPU work on it");
            loans[at] = Some(self.reporting(self.fetch(rank, notices[at], loan), what).await?);
        }
        Ok(loans.into_iter().flatten().collect())
    }

    /// Spills what was sent from a pool that a call waits for, and never ends. Without it, two
    /// workers that send each other all their buffers would each wait for the other.
    async fn make_room<T>(&self, stock: &Arc<Stock>) -> T {
        let mut pause = MIN_PAUSE;
        loop {
            let _ = self.timer(pause).await;
            // A task of its own, since this future may be dropped half-way.
            let stock = stock.clone();
            let spilled = self.spawn(async move |w| w.spill(&stock).await).await;
            pause = if let Ok(true) = spilled { MIN_PAUSE } else { MAX_PAUSE.min(2 * pause) };
        }
    }

    /// This worker's pool, if it could ever hold `count` buffers of `len` bytes.
    fn pool_for(&self, place: Place, count: usize, len: usize) -> Result<Arc<Stock>> {
        let stock = lock(&self.0.rank.dock.pools).get(&(self.index(), place)).cloned();
        let (kind, message) = match stock {
            None if self.index() == self.workers() => {
                (ErrorKind::Usage, "a service thread has no pool: send it to a worker".to_owned())
            }
            None => (
                ErrorKind::Usage,
                format!(
                    "it has no {0} pool: call {0}_pool or receive_into there first",
                    place.name()
                ),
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
}
