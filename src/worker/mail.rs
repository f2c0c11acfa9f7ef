//! The messages of collectives. They use the lanes, but run no handler and are not counted.

use std::collections::VecDeque;

use super::route::Spare;
use super::{Awaited, Targets, Worker};
use crate::error::{Error, Fault, Result};

#[derive(Default)]
pub(super) struct Mail {
    /// With their senders, in order of arrival.
    letters: VecDeque<(usize, Vec<u8>)>,
    pub spare: Spare,
    /// Why letters can no longer be matched with their collectives.
    failure: Option<Error>,
}

impl Mail {
    pub fn deliver(&mut self, from: usize, bytes: &[u8]) {
        let mut letter = self.spare.take();
        letter.extend_from_slice(bytes);
        self.letters.push_back((from, letter));
    }
}

impl Worker {
    /// Sends `to` what `write` puts in an empty buffer.
    pub(crate) fn post(&self, to: usize, write: impl FnOnce(&mut Vec<u8>)) {
        let mut letter = self.0.mail.borrow_mut().spare.take();
        write(&mut letter);
        self.with_outbox_heard(|outbox| outbox.post(to, &mut letter));
        self.0.mail.borrow_mut().spare.give(letter);
    }

    /// Waits for the first letter from a sender that is `wanted`, and passes both to `read`.
    pub(crate) fn collect<R>(
        &self,
        awaited: Awaited,
        wanted: impl Fn(usize) -> bool,
        read: impl FnOnce(usize, &[u8]) -> R,
    ) -> Result<R> {
        let mut found = None;
        self.wait(awaited, || {
            let Mail { letters, failure, .. } = &mut *self.0.mail.borrow_mut();
            if let Some(failure) = failure {
                found = Some(Err(failure.clone()));
                return true;
            }
            found = letters
                .iter()
                .position(|&(from, _)| wanted(from))
                .and_then(|at| letters.remove(at).map(Ok));
            found.is_some()
        })?;
        let (from, letter) = found.expect("the wait ended")?;
        let result = read(from, &letter);
        self.0.mail.borrow_mut().spare.give(letter);
        Ok(result)
    }

    /// Waits until no letter is held by a full lane, where it would wait for this worker's return.
    pub(crate) fn finish_posting(&self, collective: &'static str) -> Result<()> {
        if !self.0.seat.activity.is_blocked() {
            return Ok(());
        }
        self.wait(Awaited::Collective(collective, None), || {
            !self.with_outbox(|outbox| outbox.backlogs.hold_letters())
        })
    }

    /// Makes every collective fail from now on, on all workers, and returns `error`.
    #[cold]
    pub(crate) fn fail_collectives(&self, error: Error) -> Error {
        fn hear(w: &Worker, fault: Fault) {
            w.0.mail.borrow_mut().failure.get_or_insert(fault.into());
        }
        hear(self, Fault::from(&error));
        self.send_all(Targets::Workers, hear, Fault::from(&error));
        self.flush();
        error
    }

    #[inline]
    pub(super) fn collectives_have_failed(&self) -> bool {
        self.0.mail.borrow().failure.is_some()
    }

    /// The error that `fail_collectives` was given, here or on another worker.
    #[inline]
    pub(crate) fn check_collectives(&self) -> Result<()> {
        self.0.mail.borrow().failure.clone().map_or(Ok(()), Err)
    }
}
