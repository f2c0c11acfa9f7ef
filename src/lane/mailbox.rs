//! The messages of collectives that a thread has received. They travel on the lanes, but run no
//! handler, and no barrier counts them.

use std::collections::VecDeque;

use crate::error::{Error, Result};
use crate::protocol::topic::Topic;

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

    /// Takes the topic's first message whose sender is `wanted`, or gives the error of a closed
    /// mailbox.
    #[inline]
    pub fn take(
        &mut self,
        topic: Topic,
        wanted: impl Fn(usize) -> bool,
    ) -> Option<Result<(usize, Vec<u8>)>> {
        if let Some(failure) = &self.failure {
            return Some(Err(failure.clone()));
        }
        let matches = |(from, message): &(usize, Vec<u8>)| wanted(*from) && topic.carries(message);
        let position = self.messages.iter().position(matches)?;
        self.messages.remove(position).map(Ok)
    }

    /// Takes the first message of any topic.
    #[inline]
    pub fn pop(&mut self) -> Option<(usize, Vec<u8>)> {
        self.messages.pop_front()
    }

    /// Returns the topic's first message with its sender, and leaves it here.
    #[inline]
    pub fn peek(&self, topic: Topic) -> Option<&(usize, Vec<u8>)> {
        self.messages.iter().find(|(_, message)| topic.carries(message))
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
