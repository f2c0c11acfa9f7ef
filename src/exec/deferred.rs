//! The error of a one-way call, which has no reply to carry it and is kept for a later wait.

use std::cell::{Cell, RefCell};

use crate::error::{Error, Result};

/// The first error since the last one was taken.
#[derive(Default)]
pub(crate) struct DeferredError {
    error: RefCell<Option<Error>>,
    is_logged: Cell<bool>,
}

impl DeferredError {
    #[inline]
    pub fn is_some(&self) -> bool {
        self.error.borrow().is_some()
    }

    pub fn set(&self, error: Error) {
        self.error.borrow_mut().get_or_insert(error);
    }

    #[inline]
    pub fn take(&self) -> Result<()> {
        self.is_logged.set(false);
        self.error.borrow_mut().take().map_or(Ok(()), Err)
    }

    /// Returns a copy of the error the first time that it is asked for, to be logged.
    pub fn to_log(&self) -> Option<Error> {
        self.error.borrow().clone().filter(|_| !self.is_logged.replace(true))
    }
}
