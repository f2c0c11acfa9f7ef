//! The workers' interface to a group. Each method is a call to the rank's service thread.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::config::GroupSpec;
use super::member;
use super::table::{self, Subscriber};
use crate::call::{CapturesNothing, Parcel, Reply, State, Value, refuse_captures};
use crate::error::{BoxError, Error, ErrorKind, Result, WireError};
use crate::memory::Buffer;
use crate::worker::Worker;

/// A set of ranks whose root sends messages of `T`s to all the others, in about the time of one copy.
///
/// [`Worker::group`] makes one. Any worker of a member rank may use it, as may its service thread, and
/// the rank gets each message once, in the order sent. Service threads relay the blocks, so the workers
/// may compute.
///
/// A message moves only when every member is ready for it, with a receive or a subscription. A
/// barrier waits for sends and receives like any other call, so do not leave one half of a message
/// waiting across a barrier for the other. A group lasts until it is closed or the runtime ends.
///
/// ```
/// # use rankwire::GroupConfig;
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// let group = w.group::<f32>(GroupConfig::new(0..w.ranks()))?;
/// if w.index() == 0 {
///     let weights = match w.rank() {
///         0 => group.send(w, w.buffer_from(&[0.5; 1000])?).wait()?,
///         _ => group.receive(w).wait()?,
///     };
///     assert_eq!(weights[999], 0.5);
/// }
/// # Ok(()) }).unwrap();
/// ```
pub struct Group<T> {
    spec: Arc<GroupSpec>,
    job: u64,
    _items: PhantomData<fn() -> T>,
}

impl<T: Pod> Group<T> {
    pub(crate) fn new(w: &Worker, spec: GroupSpec) -> Self {
        Self { spec: Arc::new(spec), job: w.shared().serial, _items: PhantomData }
    }

    /// Makes the group known to this rank's service thread. All members must join before any sends.
    pub(crate) fn join(&self, w: &Worker) -> Result<()> {
        w.call(w.service_of(w.rank()), table::join, GroupSpec::clone(&self.spec))
            .wait_in_collective()
    }

    /// The member ranks in the schedule's order, with the root first.
    pub fn members(&self) -> &[usize] {
        &self.spec.ranks
    }

    /// The rank that sends.
    pub fn root(&self) -> usize {
        self.spec.ranks[0]
    }

    /// On the root: queues a message. The reply gives the buffer back when it is free again, which
    /// may be before all members have the message.
    pub fn send(&self, w: &Worker, message: Buffer<T>) -> Reply<Buffer<T>> {
        let send = async |w: &Worker, Parcel(id, message): Parcel<u64, Buffer<T>>| {
            Ok(member::send(w, id, message.cast()).await?.cast())
        };
        self.call_service(w, true, send, Parcel(self.spec.id, message))
    }

    /// On the root: completes when every member has every message that this worker has sent.
    pub fn delivered(&self, w: &Worker) -> Reply<()> {
        self.call_service(w, true, async |w, id| Ok(member::delivered(w, id).await?), self.spec.id)
    }

    /// On another member: takes the next message, in a new buffer. Receives may be made ahead.
    /// One that times out or is dropped still takes its message: only `close` withdraws it.
    pub fn receive(&self, w: &Worker) -> Reply<Buffer<T>> {
        self.call_service(
            w,
            false,
            async |w, id| Ok(member::receive(w, id, None).await?.cast()),
            self.spec.id,
        )
    }

    /// As [`receive`](Self::receive), into `destination`, which comes back cut to the message's
    /// length. If it is too short, that is an error, and the message waits for the next receive.
    pub fn receive_into(&self, w: &Worker, destination: Buffer<T>) -> Reply<Buffer<T>> {
        let receive = async |w: &Worker, Parcel(id, into): Parcel<u64, Buffer<T>>| {
            Ok(member::receive(w, id, Some(into.cast())).await?.cast())
        };
        self.call_service(w, false, receive, Parcel(self.spec.id, destination))
    }

    /// On another member: the number of items in the message that the next receive would get, as
    /// soon as the root has sent it.
    pub fn next_len(&self, w: &Worker) -> Reply<usize> {
        self.call_service(
            w,
            false,
            async |w, id| Ok(member::next_len(w, id).await? / size_of::<T>()),
            self.spec.id,
        )
    }

    /// On another member: from now on, runs `f` on this thread with each message that no receive
    /// takes. If the group fails, or is closed with a message under way, `f` gets the error once.
    ///
    /// A barrier does not wait for a subscription. The rank takes in up to four messages that `f` has
    /// not yet seen, and then holds the root back. A rank has one subscription at a time. If `state`
    /// is gone when a message comes, this thread gets an error as from a [`Worker::send`].
    pub fn subscribe<S, F>(&self, w: &Worker, state: State<S>, f: F) -> Reply<()>
    where
        S: 'static,
        F: Fn(&Worker, &mut S, Result<Buffer<T>>) + CapturesNothing,
    {
        refuse_captures!(F);
        if let Err(error) = state.check(w) {
            return Reply::ready(w, Err(error));
        }
        let run = move |w: &Worker,
                        Parcel((state, error), message): Parcel<
            (State<S>, Option<WireError>),
            Buffer<T>,
        >| {
            let is_message = error.is_none();
            let ran = state.try_with(w, |value| {
                f(w, value, error.map_or(Ok(message), |error| Err(error.into())))
            });
            if let (Err(error), true) = (ran, is_message) {
                w.defer(Error::new(
                    error.kind(),
                    format!("a subscription dropped a multicast message: {error}"),
                ));
            }
        };
        let subscribe = async move |w: &Worker, (id, state): (u64, State<S>)| {
            let to = w.caller();
            let subscriber: Subscriber = std::rc::Rc::new(move |w, message| {
                let error = message.as_ref().err().map(WireError::from);
                w.send(to, run, Parcel((state, error), message.unwrap_or_default().cast::<T>()));
                // The call above is one-way, so that a panic in it ends the job. This one's reply
                // tells that it has run.
                w.call(to, |_, ()| (), ())
            });
            Ok(member::subscribe(w, id, Some(subscriber))?)
        };
        self.call_service(w, false, subscribe, (self.spec.id, state))
    }

    /// Ends this rank's subscription. A message that has begun to arrive still goes to it.
    pub fn unsubscribe(&self, w: &Worker) -> Reply<()> {
        self.call_service(w, false, async |w, id| Ok(member::subscribe(w, id, None)?), self.spec.id)
    }

    /// On any member: closes the group for all. Whatever is under way or comes later fails with the
    /// kind [`Cancelled`](ErrorKind::Cancelled). The reply comes when all members know.
    pub fn close(&self, w: &Worker) -> Reply<()> {
        if let Err(error) = self.check_role(w, w.rank() == self.root()) {
            return Reply::ready(w, Err(error));
        }
        // The close goes through the service thread, so that it follows this worker's earlier requests.
        let close = async |w: &Worker, (id, ranks): (u64, Vec<usize>)| {
            // The others must hear of a failure, and not only of the close that it led to.
            let (all, failure) =
                (w.countdown(), table::failure(w, id).as_ref().map(WireError::from));
            ranks.into_iter().for_each(|rank| {
                all.add(w.call(w.service_of(rank), table::close, (id, failure.clone())))
            });
            Ok(all.finished().await?)
        };
        let reply =
            w.call_async(w.service_of(w.rank()), close, (self.spec.id, self.spec.ranks.clone()));
        w.flush();
        reply
    }

    /// Calls this rank's service thread, and flushes, since other members may be waiting for the call.
    fn call_service<A, R, F>(&self, w: &Worker, as_root: bool, f: F, a: A) -> Reply<R>
    where
        A: Value,
        R: Value,
        F: AsyncFn(&Worker, A) -> Result<R, BoxError> + Copy + Send + Sync + 'static,
    {
        let reply = match self.check_role(w, as_root) {
            Ok(()) => w.call_async(w.service_of(w.rank()), f, a),
            Err(error) => Reply::ready(w, Err(error)),
        };
        w.flush();
        reply
    }

    /// Checks that `w` is on the root if `as_root` is true, and otherwise on another member.
    fn check_role(&self, w: &Worker, as_root: bool) -> Result<()> {
        let why = match w.rank() {
            _ if w.shared().serial != self.job => "is of another job than",
            rank if !self.spec.ranks.contains(&rank) => "is no member of",
            rank if as_root && rank != self.root() => "cannot send, since it is not the root of",
            rank if !as_root && rank == self.root() => "cannot receive, since it is the root of",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Usage, format!("rank {} {why} {self:?}", w.rank())))
    }
}

impl<T> Clone for Group<T> {
    fn clone(&self) -> Self {
        Self { spec: self.spec.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Group<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the group of the ranks {:?}", self.spec.ranks)
    }
}
