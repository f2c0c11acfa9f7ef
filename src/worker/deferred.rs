//! The error of a one-way call, which has no reply to carry it and is kept for a later wait.

use std::cell::{Cell, RefCell};

use super::Worker;
use crate::error::{Error, Result};
use crate::log::report;

#[derive(Default)]
pub(super) struct Deferred {
    /// The first since the last one was returned.
    error: RefCell<Option<Error>>,
    is_logged: Cell<bool>,
}

impl Deferred {
    #[inline]
    pub fn is_some(&self) -> bool {
        self.error.borrow().is_some()
    }
}

impl Worker {
    /// Keeps an error for a later wait.
    #[cold]
    pub(crate) fn defer(&self, error: Error) {
        self.0.deferred.error.borrow_mut().get_or_insert(error);
        self.0.rank.local.doorbell(self.index()).ring();
    }

    #[inline]
    pub(crate) fn take_deferred(&self) -> Result<()> {
        self.0.deferred.is_logged.set(false);
        self.0.deferred.error.borrow_mut().take().map_or(Ok(()), Err)
    }

    /// As `take_deferred`, for a wait that gives a `T`. If returning the error would lose that, the
    /// error is logged, and stays.
    #[inline]
    pub(crate) fn take_deferred_unless_lost<T>(&self) -> Result<()> {
        if size_of::<T>() == 0 {
            return self.take_deferred();
        }
        if self.0.deferred.is_some() {
            self.log_deferred();
        }
        Ok(())
    }

    /// Logs the error that is kept, once.
    #[cold]
    pub(super) fn log_deferred(&self) {
        let Deferred { error, is_logged } = &self.0.deferred;
        if !is_logged.replace(true)
            && let Some(error) = error.borrow().clone()
        {
            report!(
                warn,
                "{}'s next barrier will return the error of a send: {error:?}",
                self.name()
            );
        }
    }
}
