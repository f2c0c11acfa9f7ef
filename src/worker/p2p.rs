//! Point-to-point messages, of which collectives are made. Those from one worker to another keep
//! their order. They run no handler, and no barrier counts them.

use super::core::Worker;
use crate::error::{Error, Result};
use crate::metrics::Awaited;
use crate::protocol::topic::Topic;

impl Worker {
    /// Sends `to` what `write` appends to a vector. It never waits.
    pub(crate) fn send_message(&self, to: usize, write: impl FnOnce(&mut Vec<u8>)) {
        self.send_with_topic(Topic::Main, to, write);
    }

    /// As `send_message`, for `recv_wave_message`.
    pub(crate) fn send_wave_message(&self, to: usize, write: impl FnOnce(&mut Vec<u8>)) {
        self.send_with_topic(Topic::Wave, to, write);
    }

    #[inline]
    fn send_with_topic(&self, topic: Topic, to: usize, write: impl FnOnce(&mut Vec<u8>)) {
        let mut message = self.core.pool.borrow_mut().take();
        topic.begin(&mut message);
        write(&mut message);
        self.with_outbox_and_signal(|outbox| outbox.send_message(to, &mut message));
        self.core.pool.borrow_mut().give(message);
    }

    /// Waits for the first message from a sender that is `wanted`, and passes both to `read`.
    pub(crate) fn recv_message<R>(
        &self,
        awaited: Awaited,
        wanted: impl Fn(usize) -> bool,
        read: impl FnOnce(usize, &[u8]) -> R,
    ) -> Result<R> {
        let mut found = None;
        self.wait(awaited, || {
            found = self.core.mailbox.borrow_mut().take(Topic::Main, &wanted);
            found.is_some()
        })?;
        let (from, message) = found.expect("the wait ended")?;
        let result = read(from, Topic::payload(&message));
        self.core.pool.borrow_mut().give(message);
        Ok(result)
    }

    /// Waits for the next wave message from `peer`, and passes it to `read`. Returns `None` instead
    /// once any worker's message for `recv_message` is there.
    pub(crate) fn recv_wave_message<R>(
        &self,
        awaited: Awaited,
        peer: usize,
        read: impl FnOnce(&[u8]) -> R,
    ) -> Result<Option<R>> {
        let mut found = None;
        self.wait(awaited, || {
            let mut mailbox = self.core.mailbox.borrow_mut();
            found = mailbox.take(Topic::Wave, |from| from == peer);
            found.is_some() || mailbox.peek(Topic::Main).is_some()
        })?;
        let Some((_, message)) = found.transpose()? else { return Ok(None) };
        let result = read(Topic::payload(&message));
        self.core.pool.borrow_mut().give(message);
        Ok(Some(result))
    }

    /// Passes the first message for `recv_message` and its sender to `read`, and leaves it there.
    pub(crate) fn peek_message<R>(&self, read: impl FnOnce(usize, &[u8]) -> R) -> Option<R> {
        let mailbox = self.core.mailbox.borrow();
        mailbox.peek(Topic::Main).map(|(from, message)| read(*from, Topic::payload(message)))
    }

    /// Waits until no message is queued behind a full lane, where it would wait for this worker's
    /// return.
    pub(crate) fn flush_messages(&self, collective: &'static str) -> Result<()> {
        if !self.has_backlog() {
            return Ok(());
        }
        let have_left = || !self.with_outbox(|outbox| outbox.holds_messages());
        self.wait(Awaited::Collective(collective, None), have_left)
    }

    /// Makes every later `recv_message` fail with `error`, and stops holding back newer epochs.
    pub(crate) fn close_mailbox(&self, error: Error) {
        self.core.mailbox.borrow_mut().close(error);
    }

    #[inline]
    pub(crate) fn is_mailbox_closed(&self) -> bool {
        self.core.mailbox.borrow().failure().is_some()
    }

    /// Returns the error that the mailbox was closed with, if it was.
    #[inline]
    pub(crate) fn check_mailbox(&self) -> Result<()> {
        self.core.mailbox.borrow().failure().cloned().map_or(Ok(()), Err)
    }
}
