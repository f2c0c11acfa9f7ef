//! Entering and leaving a collective, and what a worker remembers between collectives.

use std::cell::Cell;

use crate::call::Targets;
use crate::error::{Error, WireError};
use crate::metrics::{CollectiveInfo, SpanGuard, SpanKind};
use crate::protocol::quiescence::Detector;
use crate::sys::sync::lock;
use crate::worker::Worker;

/// What a worker keeps from one collective to the next, and from run to run.
#[derive(Default)]
pub(super) struct History {
    pub detector: Cell<Detector>,
    /// The count of this worker's splits into teams and its large broadcasts, which names them.
    pub splits: Cell<u32>,
    /// The count of the groups that the job has made.
    pub groups: Cell<u64>,
}

#[inline]
pub(super) fn history(w: &Worker) -> &History {
    w.slot_extensions().get_or_default()
}

/// Marks a worker as inside a collective, until dropped. If all workers take part, the drop also
/// begins the next epoch, so nothing that it waits for may be sent once another has left.
pub(super) struct CollectiveGuard<'a> {
    w: &'a Worker,
    ends_epoch: bool,
    _span: Option<Box<SpanGuard<'a>>>,
}

impl<'a> CollectiveGuard<'a> {
    /// Returns `None` inside another collective, of which this one is then a part.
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
        if self.ends_epoch && self.w.check_mailbox().is_ok() {
            self.w.flags().set_epoch(self.w.flags().epoch() + 1);
        }
    }
}

/// Makes every collective fail from now on, on all workers, and returns `error`.
#[cold]
pub(super) fn fail_collectives(w: &Worker, error: Error) -> Error {
    let close = |w: &Worker, fault: WireError| w.close_mailbox(fault.into());
    close(w, WireError::from(&error));
    w.send_all(Targets::Workers, close, WireError::from(&error));
    w.flush();
    error
}
