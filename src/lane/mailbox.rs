//! The messages of collectives that a thread has received. They travel on the lanes, but run no
//! handler, and no barrier counts them.

use std::collections::VecDeque;

use crate::error::{Error, Result};

/// The messages that have come and have not been asked for.
#[derive(Default)]
pub(crate) struct Mailbox {
    /// Each with its sender, in order of arrival.
    messages: VecDeque<(usize, Vec<u8>)>,
    /// Why messages can no longer be matched with their collectives.
    failure: Option<Error>,
}

impl Mailbox {
    #[inline]
    pub fn deliver(&mut self, from: usize, message: Vec<u8>) {
        self.messages.push_back((from, message));
    }

    /// Takes the first message whose sender is `wanted`, or gives the error of a closed mailbox.
    #[inline]
    pub fn take(&mut self, wanted: impl Fn(usize) -> bool) -> Option<Result<(usize, Vec<u8>)>> {
        if let Some(failure) = &self.failure {
            return Some(Err(failure.clone()));
        }
        let position = self.messages.iter().position(|&(from, _)| wanted(from))?;
        self.messages.remove(position).map(Ok)
    }

    /// Makes every later `take` fail. The first error stays.
    pub fn close(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }
}
