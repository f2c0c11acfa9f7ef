//! Point-to-point messages, of which collectives are made. Those from one worker to another keep
//! their order. They run no handler, and no barrier counts them.

use std::cell::RefCell;

use super::core::Worker;
use crate::error::{Error, Result};
use crate::exec::Receive;
use crate::lane::Mailbox;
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
        let mut message = self.spare_vector();
        topic.begin(&mut message);
        write(&mut message);
        self.with_outbox_and_signal(|outbox| outbox.send_message(to, &mut message));
        self.recycle(message);
    }

    /// Sends `to` a message that holds `parts`, of which the first begins with the topic. Returns false
    /// if the lane is full. This thread's doorbell then rings when there is room.
    pub(crate) fn try_send_parts(&self, to: usize, parts: &[&[u8]]) -> bool {
        self.with_outbox_and_signal(|outbox| outbox.try_send_parts(to, parts))
    }

    /// Waits for the next message from `peer`. Pass it to `recycle` afterwards.
    #[inline]
    pub(crate) fn recv_message(&self, awaited: Awaited, peer: usize) -> Result<Vec<u8>> {
        let mut found = None;
        self.wait(awaited, || {
            found = self.core.mailbox.borrow_mut().take(Topic::Main, |from| from == peer);
            found.is_some()
        })?;
        Ok(found.expect("the wait ended")?.1)
    }

    /// Waits until `done` returns true, and offers each piece that comes meanwhile to `receive`, while
    /// it is still in its packet. One that is refused goes to the mailbox.
    pub(crate) fn wait_for_pieces(
        &self,
        awaited: Awaited,
        receive: &Receive<'_>,
        mut done: impl FnMut() -> bool,
    ) -> Result<()> {
        let wait = || self.wait(awaited, || self.is_mailbox_closed() || done());
        self.core.piece_receiver.while_set(receive, wait)?;
        self.check_mailbox()
    }

    /// The messages that have come. No wait may begin while it is borrowed.
    #[inline]
    pub(crate) fn mailbox(&self) -> &RefCell<Mailbox> {
        &self.core.mailbox
    }

    /// Returns an empty vector, which has the memory of an earlier message if there was one.
    #[inline]
    pub(crate) fn spare_vector(&self) -> Vec<u8> {
        self.core.pool.borrow_mut().take()
    }

    /// Keeps a vector's memory for later messages.
    #[inline]
    pub(crate) fn recycle(&self, vector: Vec<u8>) {
        self.core.pool.borrow_mut().give(vector);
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
        self.recycle(message);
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
