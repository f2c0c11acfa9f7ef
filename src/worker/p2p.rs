//! Point-to-point messages, of which collectives are made. They keep their place among a lane's
//! calls, but run no handler, and no barrier counts them.

use super::core::Worker;
use crate::error::{Error, Result};
use crate::metrics::Awaited;

impl Worker {
    /// Sends `to` what `write` puts in an empty vector. It never waits.
    pub(crate) fn send_message(&self, to: usize, write: impl FnOnce(&mut Vec<u8>)) {
        let mut message = self.core.pool.borrow_mut().take();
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
            found = self.core.mailbox.borrow_mut().take(&wanted);
            found.is_some()
        })?;
        let (from, message) = found.expect("the wait ended")?;
        let result = read(from, &message);
        self.core.pool.borrow_mut().give(message);
        Ok(result)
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
