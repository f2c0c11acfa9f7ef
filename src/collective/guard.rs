//! Entering, leaving and failing a collective.

use crate::call::Targets;
use crate::error::{Error, Result, WireError};
use crate::metrics::{CollectiveInfo, SpanGuard, SpanKind};
use crate::sys::sync::lock;
use crate::worker::Worker;

/// Marks a worker as inside a collective, until dropped. If all workers take part, the drop also
/// begins the next epoch, so nothing that it waits for may be sent once another has left.
pub(super) struct CollectiveGuard<'a> {
    w: &'a Worker,
    ends_epoch: bool,
    _span: Option<Box<SpanGuard<'a>>>,
}

impl<'a> CollectiveGuard<'a> {
    /// Enters a collective. Returns `None` inside another one, of which this one is then a part.
    #[inline]
    pub fn enter(w: &'a Worker, info: impl FnOnce() -> CollectiveInfo) -> Option<Self> {
        let metrics = w.metrics();
        if metrics.status.is_in_collective() {
            return None;
        }
        let info = info();
        let ends_epoch = info.members.as_ref().is_none_or(|members| members.len() == w.size());
        let name = lock(&metrics.status.collective).insert(info).name;
        metrics.collectives.add(1);
        metrics.status.set_in_collective(true);
        Some(Self { w, ends_epoch, _span: w.trace(SpanKind::Collective(name)) })
    }
}

impl Drop for CollectiveGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.w.metrics().status.set_in_collective(false);
        if self.ends_epoch && !self.w.is_mailbox_closed() {
            let epoch = self.w.flags().epoch() + 1;
            self.w.flags().set_epoch(epoch);
            self.w.shared().raise_clients_epoch(epoch);
        }
    }
}

/// Makes every collective fail from now on, on all workers and service threads, and returns `error`.
#[cold]
pub(super) fn fail_collectives(w: &Worker, error: Error) -> Error {
    let close = |w: &Worker, error: WireError| w.close_mailbox(error.into());
    close(w, WireError::from(&error));
    for targets in [Targets::Workers, Targets::Services] {
        w.send_all(targets, close, WireError::from(&error));
    }
    w.flush();
    error
}

/// Returns a collective's result, or the deferred error of an earlier `send`. Such an error never
/// cuts a collective short. It shows at the end, unless the collective's result would be lost.
pub(super) fn check_deferred<T>(w: &Worker, value: T) -> Result<T> {
    w.take_deferred_unless_lost::<T>().map(|()| value)
}
