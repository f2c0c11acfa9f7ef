//! Calls from threads that are not workers.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use super::answer::handler_failed;
use super::arg::{Arg, Value, sealed};
use super::capture::{CapturesNothing, refuse_captures};
use super::codec_errors::cannot_decode_reply;
use super::reply::decode_value;
use super::request::{handler_for_async, handler_for_requests};
use super::state::State;
use super::trampoline::{Scope, Stateless, handler_for_sends};
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::exec::JobTag;
use crate::lane::{Address, Encoder, Handler};
use crate::protocol::codec::CodecError;
use crate::protocol::frame::StateKey;
use crate::protocol::shape::Shape;
use crate::worker::{Answer, SharedWorker, Worker};

/// A handle through which any thread makes calls: one of rayon's, tokio's or the program's own.
///
/// ```
/// use rayon::prelude::*;
///
/// # rankwire::run(rankwire::Config::new().standalone().workers(2), |w| {
/// let (total, client) = (w.state(0u64)?, w.client()?);
/// let add = |n: u64| total.send_from(&client, 0, |_, total, n: u64| *total += n, n);
/// w.offload(|| (1..=100).into_par_iter().try_for_each(add))??;
/// assert_eq!(total.into_inner(w)?, if w.id() == 0 { 2 * 5050 } else { 0 });
/// # Ok(()) }).unwrap();
/// ```
///
/// All clients of a rank share one set of lanes. So if one call is made before another, on any threads
/// of the rank, and both have one target, they start in that order. They have no order against a
/// worker's own calls. In their handlers, [`Worker::caller`] is the rank's service thread.
///
/// A call blocks its thread while its lane is full, and while a barrier is ending. Async code awaits
/// [`ready`](Self::ready) first. On a worker's own thread a call never blocks, but queues as a handler's
/// does. A handler must not block on another thread that uses a client, since a barrier would then wait
/// for both. Once the job has finished or failed, every call is an error.
///
/// # Panics
///
/// Methods that take an id or a rank panic if it is out of range.
#[derive(Clone)]
pub struct Client {
    shared: Arc<SharedWorker>,
    shape: Shape,
    rank: usize,
    job: JobTag,
}

impl Worker {
    /// Returns a [`Client`] of this rank. In a handler it is an error: keep one in a [`State`] instead.
    ///
    /// A client lasts from run to run. Once the job has one, each barrier takes up to two more waves.
    pub fn client(&self) -> Result<Client> {
        if !self.may_wait() {
            let message = "only a body can make a Client. Make it there, and keep it in a State.";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let shared = SharedWorker::of(self.shared()).clone();
        shared.start(self)?;
        Ok(Client { shared, shape: self.shape(), rank: self.rank(), job: self.job_tag() })
    }
}

impl Client {
    /// The number of workers in the job.
    pub fn size(&self) -> usize {
        self.shape.size()
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn ranks(&self) -> usize {
        self.shape.ranks
    }

    /// The id of a rank's service thread, as [`Worker::service_of`] gives it.
    #[track_caller]
    pub fn service_of(&self, rank: usize) -> usize {
        self.shape.service_of(rank)
    }

    /// As [`Worker::send`]. It is an error if `a` cannot be encoded. If the target cannot run the call,
    /// the error comes from the next barrier of this rank's first worker.
    #[inline]
    #[track_caller]
    pub fn send<A, F>(&self, to: usize, f: F, a: A) -> Result<()>
    where
        A: Arg,
        F: Fn(&Worker, A::Received<'_>) + CapturesNothing,
    {
        refuse_captures!(F);
        self.send_in::<Stateless, A, _>(to, StateKey::NONE, move |w, _, a| f(w, a), a)
    }

    /// As [`Worker::call`].
    #[inline]
    #[track_caller]
    pub fn call<A, R, F>(&self, to: usize, f: F, a: A) -> ClientReply<R>
    where
        A: Arg,
        R: Value,
        F: Fn(&Worker, A::Received<'_>) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        self.call_in::<Stateless, A, R, _>(to, Ok(StateKey::NONE), move |w, _, a| Ok(f(w, a)), a)
    }

    /// As [`Worker::call_fallible`].
    #[inline]
    #[track_caller]
    pub fn call_fallible<A, R, E, F>(&self, to: usize, f: F, a: A) -> ClientReply<R>
    where
        A: Arg,
        R: Value,
        E: Into<BoxError>,
        F: Fn(&Worker, A::Received<'_>) -> Result<R, E> + CapturesNothing,
    {
        refuse_captures!(F);
        self.call_in::<Stateless, A, R, _>(
            to,
            Ok(StateKey::NONE),
            move |w, _, a| f(w, a).map_err(|error| handler_failed(w, error.into())),
            a,
        )
    }

    /// As [`Worker::call_async`].
    #[track_caller]
    pub fn call_async<A, R, F>(&self, to: usize, f: F, a: A) -> ClientReply<R>
    where
        A: Value,
        R: Value,
        F: AsyncFn(&Worker, A) -> Result<R, BoxError> + CapturesNothing,
    {
        refuse_captures!(F);
        self.request::<A, R>(to, handler_for_async(f), Ok(StateKey::NONE), |out| a.pack(out))
    }

    /// Completes when a call to `to` would not block. The call may still do so, if another thread
    /// fills the lane first.
    #[track_caller]
    pub fn ready(&self, to: usize) -> impl Future<Output = Result<()>> + Send + '_ {
        self.shape.check_id(to, self.shape.callable());
        self.shared.room(to)
    }

    /// Sends every batch now. Without this, a batch leaves when it is full, when a reply is waited for,
    /// or after the flush interval.
    pub fn flush(&self) -> Result<()> {
        self.shared.hand_over()
    }

    #[inline]
    #[track_caller]
    fn address<A: sealed::Arg>(&self, to: usize, handler: Handler, state: StateKey) -> Address {
        const { assert!(A::PRELUDE.is_none(), "{}", NO_GPU_BUFFERS) };
        self.shape.check_id(to, self.shape.callable());
        Address::new(to, handler, state, A::IS_PLAIN)
    }

    #[inline]
    #[track_caller]
    fn send_in<S, A, F>(&self, to: usize, state: StateKey, f: F, a: A) -> Result<()>
    where
        S: Scope,
        A: Arg,
        F: Fn(&Worker, &mut S::Data, A::Received<'_>) + CapturesNothing,
    {
        let address = self.address::<A>(to, handler_for_sends::<S, A, F>(f), state);
        self.shared.send(address, |out| a.encode(out))?.map_err(cannot_encode::<A>)
    }

    #[inline]
    #[track_caller]
    fn call_in<S, A, R, F>(&self, to: usize, state: Result<StateKey>, f: F, a: A) -> ClientReply<R>
    where
        S: Scope,
        A: Arg,
        R: Value,
        F: Fn(&Worker, &mut S::Data, A::Received<'_>) -> Result<R> + CapturesNothing,
    {
        let handler = handler_for_requests::<S, A, R, F, false>(f);
        self.request::<A, R>(to, handler, state, |out| a.encode(out))
    }

    /// Sends a request, unless `state` is an error, which then is the reply's.
    #[inline]
    #[track_caller]
    fn request<A: sealed::Arg, R: Value>(
        &self,
        to: usize,
        handler: Handler,
        state: Result<StateKey>,
        encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    ) -> ClientReply<R> {
        const { assert!(R::PRELUDE.is_none(), "{}", NO_GPU_BUFFERS) };
        let answer = match state {
            Ok(state) => (self.shared.request(self.address::<A>(to, handler, state), encode))
                .and_then(|sent| sent.map_err(cannot_encode::<A>)),
            Err(error) => Err(error),
        };
        ClientReply { shared: self.shared.clone(), answer, _type: PhantomData }
    }
}

const NO_GPU_BUFFERS: &str =
    "a Client cannot carry the buffers of a GPU pool: let a worker send them";

#[cold]
fn cannot_encode<A>(error: CodecError) -> Error {
    let what = format_args!("a Client cannot encode a {}", type_name::<A>());
    Error::wrap(ErrorKind::Codec, what, error.into_inner())
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("rank", &self.rank).finish_non_exhaustive()
    }
}

/// # Through a [`Client`]
impl<T: 'static> State<T> {
    /// As [`Client::send`], and the handler also gets the target's value.
    #[inline]
    #[track_caller]
    pub fn send_from<A, F>(self, client: &Client, to: usize, f: F, a: A) -> Result<()>
    where
        A: Arg,
        F: Fn(&Worker, &mut T, A::Received<'_>) + CapturesNothing,
    {
        refuse_captures!(F);
        client.send_in::<Self, A, F>(to, self.key_of_job(client.job)?, f, a)
    }

    /// As [`Client::call`], and the handler also gets the target's value.
    #[inline]
    #[track_caller]
    pub fn call_from<A, R, F>(self, client: &Client, to: usize, f: F, a: A) -> ClientReply<R>
    where
        A: Arg,
        R: Value,
        F: Fn(&Worker, &mut T, A::Received<'_>) -> R + CapturesNothing,
    {
        refuse_captures!(F);
        let key = self.key_of_job(client.job);
        client.call_in::<Self, A, R, _>(to, key, move |w, value, a| Ok(f(w, value, a)), a)
    }

    /// As [`Client::call_fallible`], and the handler also gets the target's value.
    #[inline]
    #[track_caller]
    pub fn call_fallible_from<A, R, E, F>(
        self,
        client: &Client,
        to: usize,
        f: F,
        a: A,
    ) -> ClientReply<R>
    where
        A: Arg,
        R: Value,
        E: Into<BoxError>,
        F: Fn(&Worker, &mut T, A::Received<'_>) -> Result<R, E> + CapturesNothing,
    {
        refuse_captures!(F);
        client.call_in::<Self, A, R, _>(
            to,
            self.key_of_job(client.job),
            move |w, value, a| f(w, value, a).map_err(|error| handler_failed(w, error.into())),
            a,
        )
    }
}

/// The result of a [`Client`]'s call, once it comes: a `Send` future for any executor.
///
/// Dropping it cancels nothing: the call runs, and its result is discarded.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// let (client, tokio) = (w.client()?, tokio::runtime::Runtime::new()?);
/// let square = |n: u64| client.call(0, |_, n: u64| n * n, n);
/// assert_eq!(w.offload(|| square(3).wait())??, 9);            // a thread blocks
/// assert_eq!(w.block_on(tokio.spawn(square(4)))???, 16);      // a task awaits
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "the call runs anyway; use `send` if its result is not needed"]
pub struct ClientReply<R> {
    shared: Arc<SharedWorker>,
    /// Where the answer comes, or why the call was not made.
    answer: Result<oneshot::AsyncReceiver<Result<Answer>>>,
    _type: PhantomData<fn() -> R>,
}

impl<R: Value> ClientReply<R> {
    /// Blocks this thread until the result comes.
    ///
    /// On a worker's own thread it is an error at once, since that worker would run no calls meanwhile.
    /// Use [`Worker::block_on`] there.
    #[inline]
    pub fn wait(mut self) -> Result<R> {
        let receiver = self.answer.as_mut().map_err(|error| error.clone())?;
        if SharedWorker::is_on_worker_thread() {
            let message = "a worker's thread cannot block on a ClientReply, since it would run no calls. \
                           Use Worker::block_on, or wait inside Worker::offload.";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        let answer = self.shared.wait(receiver)?;
        self.result_of(answer)
    }

    #[inline]
    fn result_of(&self, answer: Option<Result<Answer>>) -> Result<R> {
        let answer = answer.unwrap_or_else(|| Err(self.shared.failure()))?;
        answer.decode(decode_value).map_err(cannot_decode_reply::<R>)
    }
}

impl<R: Value> Future for ClientReply<R> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Result<R>> {
        let receiver = self.answer.as_mut().map_err(|error| error.clone())?;
        match Pin::new(receiver).poll(cx) {
            Poll::Ready(answer) => Poll::Ready(self.result_of(answer.ok())),
            Poll::Pending => match self.shared.hand_over() {
                Err(error) if error.kind() == ErrorKind::Usage => Poll::Ready(Err(error)),
                // If the job has ended, the answer was sent or its sender dropped, and either wakes.
                _ => Poll::Pending,
            },
        }
    }
}

impl<R> fmt::Debug for ClientReply<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientReply").finish_non_exhaustive()
    }
}
