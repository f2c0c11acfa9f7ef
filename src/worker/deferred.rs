//! The error of a one-way call, which has no reply to carry it and ends a later wait instead.

use super::core::Worker;
use crate::error::{Error, Result};
use crate::log::report;

impl Worker {
    /// Keeps an error for a later wait, unless one is kept already.
    #[cold]
    pub(crate) fn defer(&self, error: Error) {
        self.core.deferred.set(error);
        self.shared().local.doorbell(self.index()).ring();
    }

    #[inline]
    pub(crate) fn take_deferred(&self) -> Result<()> {
        self.core.deferred.take()
    }

    /// As `take_deferred`, for a wait that gives a `T`. If returning the error would lose that, the
    /// error is logged, and stays.
    #[inline]
    pub(crate) fn take_deferred_unless_lost<T>(&self) -> Result<()> {
        if size_of::<T>() == 0 {
            return self.take_deferred();
        }
        if self.core.deferred.is_some() {
            self.log_deferred();
        }
        Ok(())
    }

    /// Logs the error that is kept, once.
    #[cold]
    pub(super) fn log_deferred(&self) {
        if let Some(error) = self.core.deferred.to_log() {
            let name = self.name();
            report!(warn, "{name}'s next barrier will return the error of a send: {error:?}");
        }
    }
}
