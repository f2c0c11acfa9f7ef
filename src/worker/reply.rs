//! The handle to a result that is still to come.

use std::any::type_name;
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use super::cargo::{Attached, Source};
use super::replies::{Outcome, Replies, Slot, Waiter};
use super::{Awaited, Context, Value, Worker};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::codec::{self, CodecError};

/// Turns the bytes of an answer into its value.
pub(super) type Decode<R> = fn(&[u8], Source<'_>) -> Result<R, CodecError>;

#[inline]
pub(super) fn decode_value<R: Value>(
    mut bytes: &[u8],
    source: Source<'_>,
) -> Result<R, CodecError> {
    let value = R::unpack(&mut bytes, source)?;
    codec::expect_end(bytes.len()).map(|()| value)
}

/// The result of a call, a local task or a countdown, once it comes.
///
/// [`wait`](Self::wait) for it in a body, `.await` it in async code, or give it a callback with
/// [`then`](Self::then). Dropping it cancels nothing: the call runs, and its result is discarded.
#[must_use = "the call runs anyway; use `send` if its result is not needed"]
pub struct Reply<R> {
    table: Rc<Replies>,
    pub(super) slot: Rc<Slot>,
    decode: Decode<R>,
}

impl<R> Reply<R> {
    #[inline]
    pub(super) fn new(table: &Rc<Replies>, source: Option<usize>, decode: Decode<R>) -> Self {
        Self { table: table.clone(), slot: table.open(source), decode }
    }

    /// The thread that was called.
    #[inline]
    pub(super) fn source(&self) -> Option<usize> {
        self.slot.source()
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.slot.is_settled()
    }

    /// Makes the result an error of the kind [`Timeout`](ErrorKind::Timeout) if it has not come
    /// within `limit` from now. The call still runs, and a barrier still waits for it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # rankwire::run(rankwire::Config::new().standalone(), |w| {
    /// # use std::sync::Mutex;
    /// static BUSY: Mutex<()> = Mutex::new(());
    /// let _busy = BUSY.lock().unwrap();
    /// let stuck = w.call(w.service_of(0), |_, ()| drop(BUSY.lock()), ());
    /// let error = stuck.timeout(Duration::from_millis(1)).wait().unwrap_err();
    /// assert_eq!(error.kind(), rankwire::ErrorKind::Timeout);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn timeout(self, limit: Duration) -> Self {
        if let Some(deadline) = Instant::now().checked_add(limit) {
            self.table.set_deadline(&self.slot, deadline);
        }
        self
    }
}

impl<R: 'static> Reply<R> {
    /// Runs this worker's calls until the result comes. In a handler, it is an error at once.
    ///
    /// The error of an earlier [`send`](Worker::send) ends the wait only if `R` holds nothing that
    /// would be lost, as with `()`.
    #[inline]
    pub fn wait(self) -> Result<R> {
        let awaited = Awaited::Reply { from: self.source(), has_value: size_of::<R>() > 0 };
        self.wait_as(awaited)
    }

    /// As `wait`, but an error under an earlier `send` does not cut it short.
    pub(crate) fn wait_in_collective(self) -> Result<R> {
        let awaited = Awaited::Collective("a collective", self.source());
        self.wait_as(awaited)
    }

    #[inline]
    fn wait_as(self, awaited: Awaited) -> Result<R> {
        let slot = &*self.slot;
        // A body ends with a barrier, so a reply that outlives its worker has come.
        match self.table.worker() {
            Some(w) => {
                // The wait ships every lane, but this one is in a hurry.
                if let Some(to) = slot.source() {
                    w.with_outbox(|outbox| outbox.ship(to));
                }
                w.wait(awaited, move || slot.is_settled())?
            }
            None => self.check_settled()?,
        }
        self.take()
    }

    /// Runs `f` with the result when it comes, on this worker, under the rules for a handler.
    ///
    /// # Panics
    /// If the body that made the call has ended.
    pub fn then(self, f: impl FnOnce(&Worker, Result<R>) + 'static) {
        let (table, slot) = (self.table.clone(), self.slot.clone());
        let w = table.worker().expect("a callback needs its worker, whose body has ended");
        w.0.seat.activity.start_work();
        table.set_waiter(&slot, Waiter::Callback(Box::new(move |w| f(w, self.take()))));
    }

    /// The result, which must have come.
    #[inline(always)]
    pub(super) fn take(&self) -> Result<R> {
        match self.slot.take() {
            None => self.decode_with(&self.table.no_blocks),
            Some(outcome) => self.result_of(outcome),
        }
    }

    #[inline(never)]
    fn result_of(&self, outcome: Outcome) -> Result<R> {
        match outcome {
            Outcome::Encoded(blocks) => {
                self.decode_with(blocks.as_deref().unwrap_or(&self.table.no_blocks))
            }
            Outcome::Value(value) => Ok(*value.downcast().expect("a promise has its reply's type")),
            Outcome::Failed(error) => Err(error),
        }
    }

    #[inline(always)]
    fn decode_with(&self, attached: &Attached) -> Result<R> {
        let source = Source { allocator: &self.table.allocator, attached };
        (self.decode)(&self.slot.bytes(), source).map_err(|error| {
            let what = format_args!("cannot decode a reply, a {}", type_name::<R>());
            Error::wrap(ErrorKind::Codec, what, error.into_inner())
        })
    }

    fn check_settled(&self) -> Result<()> {
        let never = || Error::new(ErrorKind::Failed, "the job failed before the reply came");
        self.slot.is_settled().then_some(()).ok_or_else(never)
    }
}

impl<R: 'static> Future for Reply<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Result<R>> {
        match self.table.worker() {
            // Code that awaits only finished accesses would otherwise never let a call run.
            Some(w) if self.slot.is_settled() && self.source().is_none() && w.is_turn_due() => {
                if w.0.context.get() == Context::Task {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                w.serve_once();
                Poll::Ready(self.take())
            }
            _ if self.slot.is_settled() => Poll::Ready(self.take()),
            None => Poll::Ready(self.check_settled().and_then(|()| self.take())),
            Some(w) if matches!(w.0.context.get(), Context::Awaiting | Context::Task) => {
                self.table.set_waiter(&self.slot, Waiter::Task(cx.waker().clone()));
                Poll::Pending
            }
            // Another executor would never run this worker's calls, so take a turn at that here.
            Some(w) => {
                let turn_ends = Instant::now() + Duration::from_micros(200);
                let done = || self.slot.is_settled() || Instant::now() >= turn_ends;
                w.wait(Awaited::Time(turn_ends), done)?;
                w.0.seat.activity.polls.add(1);
                w.take_deferred_unless_lost::<R>()?;
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }
}

impl<R> Drop for Reply<R> {
    #[inline(always)]
    fn drop(&mut self) {
        self.table.release(&self.slot);
    }
}

impl<R> fmt::Debug for Reply<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("ready", &self.slot.is_settled()).finish_non_exhaustive()
    }
}

/// The giving end of a reply that this worker answers itself. A barrier waits for it.
pub(super) struct Promise(u32);

impl Worker {
    pub(super) fn promise<R>(&self) -> (Promise, Reply<R>) {
        let reply =
            Reply::new(&self.0.replies, None, |_, _| unreachable!("a promise gives a value"));
        reply.slot.expect_answer();
        self.0.seat.activity.start_work();
        (Promise(reply.slot.token), reply)
    }

    /// A reply that only times out. No barrier waits for it.
    pub(crate) fn timer(&self, time: Duration) -> Reply<()> {
        Reply::new(&self.0.replies, None, |_, _| Ok(())).timeout(time)
    }

    /// A reply that is there already.
    #[inline]
    pub(crate) fn ready<R: 'static>(&self, result: Result<R>) -> Reply<R> {
        let (promise, reply) = self.promise();
        self.fulfil(promise, result);
        reply
    }

    /// As `ready`, and without the allocation.
    #[inline]
    pub(super) fn ready_number<R: bytemuck::Pod>(&self, result: Result<R>) -> Reply<R> {
        let reply =
            Reply::new(&self.0.replies, None, |bytes, _| Ok(bytemuck::pod_read_unaligned(bytes)));
        match result {
            Ok(number) => {
                self.0.replies.answer(reply.slot.token, bytemuck::bytes_of(&number), None)
            }
            Err(error) => self.0.replies.fail(reply.slot.token, error),
        }
        reply
    }

    pub(super) fn fulfil<R: 'static>(&self, promise: Promise, result: Result<R>) {
        let outcome = result.map_or_else(Outcome::Failed, |value| Outcome::Value(Box::new(value)));
        self.0.replies.conclude(promise.0, outcome, &[]);
        self.0.seat.activity.finish_work();
    }
}
