//! The handle to a result that is still to come.

use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll};
use std::time::Duration;

use super::arg::Value;
use super::codec_errors::cannot_decode_reply;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::{Continuation, Outcome};
use crate::lane::{Attachments, DecodeContext};
use crate::metrics::Awaited;
use crate::platform::clock;
use crate::protocol::codec::{self, CodecError};
use crate::worker::{Context, Replies, Worker, WorkerReplyEntry};

/// A function that turns the bytes of an answer into its value.
pub(crate) type Decode<R> = fn(&[u8], DecodeContext<'_>) -> Result<R, CodecError>;

#[inline]
pub(crate) fn decode_value<R: Value>(
    mut bytes: &[u8],
    context: DecodeContext<'_>,
) -> Result<R, CodecError> {
    let value = R::unpack(&mut bytes, context)?;
    codec::expect_end(bytes.len()).map(|()| value)
}

/// The result of a call, a local task or a countdown, once it comes.
///
/// [`wait`](Self::wait) for it in a body, `.await` it in async code, or give it a callback with
/// [`then`](Self::then). Dropping it cancels nothing: the call runs, and its result is discarded.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// let square = |n: u64| w.call(1, |_, n: u64| n * n, n);
/// assert_eq!(square(2).wait()?, 4);
/// assert_eq!(w.block_on(async { square(3).await })??, 9);
/// square(4).then(|_, result| assert_eq!(result.unwrap(), 16));
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "the call runs anyway; use `send` if its result is not needed"]
pub struct Reply<R> {
    replies: Rc<Replies>,
    pub(crate) entry: Rc<WorkerReplyEntry>,
    decode: Decode<R>,
}

impl<R> Reply<R> {
    /// Opens a reply that the thread `source`, or this one, is to answer.
    #[inline]
    pub(crate) fn new(replies: &Rc<Replies>, source: Option<usize>, decode: Decode<R>) -> Self {
        Self { replies: replies.clone(), entry: replies.open(source), decode }
    }

    /// The thread that was called.
    #[inline]
    pub(super) fn source(&self) -> Option<usize> {
        self.entry.source()
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.entry.is_settled()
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
        if let Some(deadline) = clock::now().checked_add(limit) {
            self.replies.set_deadline(&self.entry, deadline);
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
        let entry = &*self.entry;
        // A body ends with a barrier, so a reply that outlives its worker has come.
        match self.replies.worker() {
            Some(w) if entry.is_settled() && w.can_skip_wait() => {}
            Some(w) => {
                // The wait flushes every lane, but this one should leave first.
                if let Some(to) = entry.source() {
                    w.flush_lane(to);
                }
                w.wait(awaited, move || entry.is_settled())?
            }
            None => self.check_settled()?,
        }
        self.take()
    }

    /// A reply that is there already.
    #[inline]
    pub(crate) fn ready(w: &Worker, result: Result<R>) -> Self {
        let (promise, reply) = Promise::new(w);
        promise.fulfil(w, result);
        reply
    }

    /// As `ready`, from bytes that `decode` turns into the value when it is taken.
    #[inline(always)]
    pub(crate) fn ready_encoded(w: &Worker, result: Result<&[u8]>, decode: Decode<R>) -> Self {
        let reply = Self::new(w.replies(), None, decode);
        match result {
            Ok(bytes) => w.replies().answer_now(&reply.entry, bytes),
            Err(error) => w.replies().fail(reply.entry.token, error),
        }
        reply
    }

    /// Runs `f` with the result when it comes, on this worker, under the rules for a handler.
    ///
    /// # Panics
    /// If the body that made the call has ended.
    pub fn then(self, f: impl FnOnce(&Worker, Result<R>) + 'static) {
        let w = self.replies.worker().expect("a callback needs its worker, whose body has ended");
        w.add_callback(&self.entry.clone(), Box::new(move |w| f(w, self.take())));
    }

    /// Takes the result, which must have come.
    #[inline(always)]
    pub(super) fn take(&self) -> Result<R> {
        match self.entry.take() {
            None => self.decode_with(None),
            Some(outcome) => self.result_of(outcome),
        }
    }

    #[inline(never)]
    fn result_of(&self, outcome: Outcome<Attachments>) -> Result<R> {
        match outcome {
            Outcome::Encoded(attachments) => self.decode_with(attachments.as_deref()),
            Outcome::Value(value) => Ok(*value.downcast().expect("a promise has its reply's type")),
            Outcome::Failed(error) => Err(error),
        }
    }

    #[inline(always)]
    fn decode_with(&self, attachments: Option<&Attachments>) -> Result<R> {
        let context = self.replies.decode_context(attachments);
        (self.decode)(&self.entry.bytes(), context).map_err(cannot_decode_reply::<R>)
    }

    fn check_settled(&self) -> Result<()> {
        let never = || Error::new(ErrorKind::Failed, "the job failed before the reply came");
        self.entry.is_settled().then_some(()).ok_or_else(never)
    }
}

impl<R: 'static> Future for Reply<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Result<R>> {
        match self.replies.worker() {
            // Code that awaits only finished accesses would otherwise never let a call run.
            Some(w) if self.entry.is_settled() && self.source().is_none() && w.is_turn_due() => {
                if w.context() == Context::Task {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                w.serve_once();
                Poll::Ready(self.take())
            }
            _ if self.entry.is_settled() => Poll::Ready(self.take()),
            None => Poll::Ready(self.check_settled().and_then(|()| self.take())),
            Some(w) if matches!(w.context(), Context::Awaiting | Context::Task) => {
                self.replies.set_continuation(&self.entry, Continuation::Task(cx.waker().clone()));
                Poll::Pending
            }
            // Another executor would never run this worker's calls, so take a turn at that here.
            Some(w) => {
                let turn_ends = clock::now() + Duration::from_micros(200);
                let done = || self.entry.is_settled() || clock::now() >= turn_ends;
                w.wait(Awaited::Time(turn_ends), done)?;
                w.metrics().polls.add(1);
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
        self.replies.release(&self.entry);
    }
}

impl<R> fmt::Debug for Reply<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("ready", &self.entry.is_settled()).finish_non_exhaustive()
    }
}

impl<R: bytemuck::Pod> Reply<R> {
    /// As `ready`, for plain data, which needs no allocation.
    #[inline(always)]
    pub(crate) fn ready_plain(w: &Worker, result: Result<R>) -> Self {
        let decode: Decode<R> = |bytes, _| Ok(bytemuck::pod_read_unaligned(bytes));
        match result {
            Ok(value) => Self::ready_encoded(w, Ok(bytemuck::bytes_of(&value)), decode),
            Err(error) => Self::ready_encoded(w, Err(error), decode),
        }
    }
}

impl Reply<()> {
    /// A reply that only times out. No barrier waits for it.
    pub(crate) fn timer(w: &Worker, time: Duration) -> Self {
        Self::new(w.replies(), None, |_, _| Ok(())).timeout(time)
    }
}

/// The giving end of a reply that this worker answers itself. A barrier waits for it.
pub(super) struct Promise {
    pub token: u32,
}

impl Promise {
    #[inline]
    pub fn new<R>(w: &Worker) -> (Self, Reply<R>) {
        let reply = Reply::new(w.replies(), None, |_, _| unreachable!("a promise gives a value"));
        w.promise(&reply.entry);
        (Self { token: reply.entry.token }, reply)
    }

    pub fn fulfil<R: 'static>(self, w: &Worker, result: Result<R>) {
        let outcome = result.map_or_else(Outcome::Failed, |value| Outcome::Value(Box::new(value)));
        w.fulfil(self.token, outcome);
    }
}
