//! The calls of a client: waiting for room, appending, and passing the answer to whoever wants it.

use std::mem;
use std::rc::Rc;

use smallvec::SmallVec;

use super::core::{Worker, WorkerReplyEntry};
use super::send::Backpressure;
use super::shared::{SharedGuard, SharedWorker, job_ended};
use crate::error::{Error, Result};
use crate::exec::Outcome;
use crate::lane::{Address, Attachments, Blocks, DecodeContext, Encoder};
use crate::log::Origin;
use crate::memory::Allocator;
use crate::protocol::codec::CodecError;

/// A call's result that has not been decoded. It can go to any thread.
pub(crate) struct Answer {
    bytes: SmallVec<[u8; 32]>,
    blocks: Blocks,
    allocator: Allocator,
}

impl Answer {
    #[inline]
    fn take(w: &Worker, entry: &WorkerReplyEntry) -> Result<Self> {
        let blocks = match entry.take() {
            Some(Outcome::Failed(error)) => return Err(error),
            Some(Outcome::Encoded(Some(attachments))) => attachments.into_blocks(),
            _ => Blocks::new(),
        };
        let (bytes, allocator) = (SmallVec::from_slice(&entry.bytes()), w.allocator().clone());
        Ok(Self { bytes, blocks, allocator })
    }

    #[inline]
    pub fn decode<R>(self, decode: impl FnOnce(&[u8], DecodeContext<'_>) -> R) -> R {
        let attachments = &Attachments::from_blocks(self.blocks);
        decode(&self.bytes, DecodeContext { allocator: &self.allocator, attachments })
    }
}

impl SharedWorker {
    /// Whether the calling thread has calls of its own to run, which a client's wait would hold up.
    #[inline]
    pub fn is_on_worker_thread() -> bool {
        Origin::current().worker.is_some()
    }

    /// Waits until `to` may be called, and appends a one-way call. The inner error is that of `encode`.
    #[inline]
    pub fn send(
        &self,
        address: Address,
        encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    ) -> Result<Result<(), CodecError>> {
        let (guard, backpressure) = self.lock_with_room(address.to)?;
        Ok(guard.worker().append(address, backpressure, encode))
    }

    /// As `send`, for a call that wants a reply. The sender of the answer is dropped if the job fails.
    #[inline]
    pub fn request(
        &self,
        address: Address,
        encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    ) -> Result<Result<oneshot::AsyncReceiver<Result<Answer>>, CodecError>> {
        /// Frees an entry of the reply table, even if `encode` panics.
        struct Release<'a>(&'a Worker, &'a Rc<WorkerReplyEntry>);
        impl Drop for Release<'_> {
            fn drop(&mut self) {
                self.0.replies().release(self.1);
            }
        }

        let (guard, backpressure) = self.lock_with_room(address.to)?;
        let w = guard.worker();
        let entry = w.replies().open(Some(address.to));
        let unsent = Release(w, &entry);
        if let Err(error) = w.append_request(address, backpressure, &entry, encode) {
            return Ok(Err(error));
        }
        mem::forget(unsent);
        let ((sender, receiver), own) = (oneshot::channel(), entry.clone());
        let pass_on = move |w: &Worker| {
            let _answered = Release(w, &own);
            // Nobody may want it any more.
            let _ = sender.send(Answer::take(w, &own));
        };
        w.add_callback(&entry, Box::new(pass_on));
        Ok(Ok(receiver.into_future()))
    }

    /// Completes when a call to `to` need not wait.
    pub async fn room(&self, to: usize) -> Result<()> {
        loop {
            let Some(signal) = self.lock()?.signal_unless_room(to)? else { return Ok(()) };
            self.hand_over()?;
            let _dropped = signal.await;
        }
    }

    /// The reason why the sender of an answer was dropped.
    #[cold]
    pub fn failure(&self) -> Error {
        self.lock().err().unwrap_or_else(job_ended)
    }

    /// Takes the lock once a call to `to` may be appended. A worker's thread does not wait for that,
    /// and its calls queue as a handler's do.
    #[inline(always)]
    fn lock_with_room(&self, to: usize) -> Result<(SharedGuard<'_>, Backpressure)> {
        loop {
            let mut guard = self.lock()?;
            if Self::is_on_worker_thread() && !guard.state.refuses_calls {
                return Ok((guard, Backpressure::Queue));
            }
            let Some(mut signal) = guard.signal_unless_room(to)? else {
                return Ok((guard, Backpressure::Relay));
            };
            drop(guard);
            self.wait(&mut signal)?;
        }
    }
}

impl SharedGuard<'_> {
    /// Returns `None` if a call to `to` may be appended now. Otherwise it returns a signal, whose sender
    /// is dropped when that may have changed.
    #[inline(always)]
    fn signal_unless_room(&mut self, to: usize) -> Result<Option<oneshot::AsyncReceiver<()>>> {
        if self.state.refuses_calls {
            return Err(job_ended());
        }
        let is_full = self.worker().is_full(to);
        Ok((is_full || self.state.is_held).then(|| self.add_waiter(to, is_full)))
    }

    #[cold]
    fn add_waiter(&mut self, to: usize, is_full: bool) -> oneshot::AsyncReceiver<()> {
        self.worker().metrics().lane_waits.add(is_full.into());
        let (sender, receiver) = oneshot::channel();
        self.state.waiters.push((to, sender));
        receiver.into_future()
    }
}
