//! The workers' side of a group.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use super::member::{self, Subscriber};
use crate::call::{Parcel, Reply, State, Value};
use crate::error::{BoxError, Error, ErrorKind, Result, WireError};
use crate::memory::Buffer;
use crate::protocol::multicast::Schedule;
use crate::worker::Worker;

/// What [`Worker::group`] makes a group from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct GroupConfig {
    members: Vec<usize>,
    root: Option<usize>,
    block_bytes: usize,
    schedule: Schedule,
}

impl GroupConfig {
    /// A group of these ranks. Their order, from the root on, is their order in the schedule.
    pub fn new(members: impl IntoIterator<Item = usize>) -> Self {
        Self {
            members: members.into_iter().collect(),
            root: None,
            block_bytes: 1 << 20,
            schedule: Schedule::default(),
        }
    }

    /// The rank that sends (default the first member).
    pub fn root(self, rank: usize) -> Self {
        Self { root: Some(rank), ..self }
    }

    /// The bytes that a member receives before it can pass them on (default 1 MiB).
    pub fn block_bytes(self, block_bytes: usize) -> Self {
        Self { block_bytes, ..self }
    }

    /// How the blocks spread (default [`Schedule::BinomialPipeline`]).
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Checks the configuration against a job of so many ranks.
    pub(crate) fn check(&self, id: u64, ranks: usize) -> Result<Plan> {
        let refuse =
            |why: String| Err(Error::new(ErrorKind::Usage, format!("cannot make a group: {why}")));
        let mut sorted = self.members.clone();
        sorted.sort_unstable();
        if let Some(twice) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return refuse(format!("rank {} is listed twice", twice[0]));
        }
        let root =
            self.root.map_or(Some(0), |root| self.members.iter().position(|&rank| rank == root));
        match (sorted.last(), root) {
            (None, _) => refuse("it has no members".to_owned()),
            (Some(last), _) if *last >= ranks => {
                refuse(format!("there is no rank {last}: the job has {ranks}"))
            }
            (_, None) => refuse(format!("its root is not among its members {:?}", self.members)),
            _ if self.block_bytes == 0 => refuse("its block size is 0".to_owned()),
            (_, Some(root)) => {
                let ranks = [&self.members[root..], &self.members[..root]].concat();
                Ok(Plan { id, ranks, block_bytes: self.block_bytes, schedule: self.schedule })
            }
        }
    }
}

/// A group's checked configuration.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(super) id: u64,
    /// The root first.
    pub(super) ranks: Vec<usize>,
    pub(super) block_bytes: usize,
    #[serde(with = "ScheduleName")]
    pub(super) schedule: Schedule,
}

/// A private copy, so that the order of the variants is no public format.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Schedule")]
enum ScheduleName {
    Sequential,
    Chain,
    BinomialTree,
    BinomialPipeline,
}

/// Some ranks, whose root sends messages of `T`s to all the others in about the time of one copy.
///
/// [`Worker::group`] makes one. Any thread of a member rank may use it, and the rank gets each
/// message once, in the order sent. Service threads relay the blocks, so the workers may compute.
///
/// A message moves only when every member has a place for it: a receive, or a subscription. A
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
    plan: Arc<Plan>,
    job: u64,
    _items: PhantomData<fn() -> T>,
}

impl<T: Pod> Group<T> {
    pub(crate) fn new(w: &Worker, plan: Plan) -> Self {
        Self { plan: Arc::new(plan), job: w.shared().serial, _items: PhantomData }
    }

    /// Makes the group known to this rank's service thread, before any member sends.
    pub(crate) fn join(&self, w: &Worker) -> Result<()> {
        w.call(w.service_of(w.rank()), member::join, Plan::clone(&self.plan)).wait_in_collective()
    }

    /// Closes the group on this rank only, when all are known to be done with it.
    pub(crate) fn leave(&self, w: &Worker) {
        w.send(w.service_of(w.rank()), member::close, (self.plan.id, None));
    }

    /// The ranks, in the schedule's order: the root first.
    pub fn members(&self) -> &[usize] {
        &self.plan.ranks
    }

    /// The rank that sends.
    pub fn root(&self) -> usize {
        self.plan.ranks[0]
    }

    /// On the root: queues a message. The reply gives the buffer back when it is free again, which
    /// may be before all members have the message.
    pub fn send(&self, w: &Worker, message: Buffer<T>) -> Reply<Buffer<T>> {
        let send = async |w: &Worker, Parcel(id, message): Parcel<u64, Buffer<T>>| {
            Ok(member::send(w, id, message.cast()).await?.cast())
        };
        self.ask(w, true, send, Parcel(self.plan.id, message))
    }

    /// On the root: completes when every member has every message that this worker has sent.
    pub fn delivered(&self, w: &Worker) -> Reply<()> {
        self.ask(w, true, async |w, id| Ok(member::delivered(w, id).await?), self.plan.id)
    }

    /// On another member: takes the next message, in a new buffer. Receives may be made ahead.
    /// One that times out or is dropped still takes its message: only `close` withdraws it.
    pub fn receive(&self, w: &Worker) -> Reply<Buffer<T>> {
        self.ask(
            w,
            false,
            async |w, id| Ok(member::receive(w, id, None).await?.cast()),
            self.plan.id,
        )
    }

    /// As [`receive`](Self::receive), into `destination`, which comes back cut to the message's
    /// length. If it is too short, that is an error, and the message waits for the next receive.
    pub fn receive_into(&self, w: &Worker, destination: Buffer<T>) -> Reply<Buffer<T>> {
        let receive = async |w: &Worker, Parcel(id, into): Parcel<u64, Buffer<T>>| {
            Ok(member::receive(w, id, Some(into.cast())).await?.cast())
        };
        self.ask(w, false, receive, Parcel(self.plan.id, destination))
    }

    /// On another member: the number of items in the message that the next receive would get, as
    /// soon as the root has sent it.
    pub fn next_len(&self, w: &Worker) -> Reply<usize> {
        self.ask(
            w,
            false,
            async |w, id| Ok(member::next_len(w, id).await? / size_of::<T>()),
            self.plan.id,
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
        F: Fn(&Worker, &mut S, Result<Buffer<T>>) + Copy + Send + Sync + 'static,
    {
        if let Err(error) = state.check(w) {
            return Reply::ready(w, Err(error));
        }
        let run = move |w: &Worker,
                        Parcel((state, fault), message): Parcel<
            (State<S>, Option<WireError>),
            Buffer<T>,
        >| {
            let is_message = fault.is_none();
            let ran = state.try_with(w, |value| {
                f(w, value, fault.map_or(Ok(message), |fault| Err(fault.into())))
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
                let fault = message.as_ref().err().map(WireError::from);
                w.send(to, run, Parcel((state, fault), message.unwrap_or_default().cast::<T>()));
                // A one-way call above, so that a panic in it ends the job.
                w.call(to, |_, ()| (), ())
            });
            Ok(member::subscribe(w, id, Some(subscriber))?)
        };
        self.ask(w, false, subscribe, (self.plan.id, state))
    }

    /// Ends this rank's subscription. A message that has begun to arrive still goes to it.
    pub fn unsubscribe(&self, w: &Worker) -> Reply<()> {
        self.ask(w, false, async |w, id| Ok(member::subscribe(w, id, None)?), self.plan.id)
    }

    /// On any member: closes the group for all. Whatever is under way or comes later fails with the
    /// kind [`Cancelled`](ErrorKind::Cancelled). The reply comes when all members know.
    pub fn close(&self, w: &Worker) -> Reply<()> {
        if let Err(error) = self.check_role(w, w.rank() == self.root()) {
            return Reply::ready(w, Err(error));
        }
        // Through the service thread, so that it follows this worker's earlier requests.
        let close = async |w: &Worker, (id, ranks): (u64, Vec<usize>)| {
            // The others must hear of a failure, and not only of the close that it led to.
            let (all, failure) = (w.countdown(), member::failure(id).as_ref().map(WireError::from));
            ranks.into_iter().for_each(|rank| {
                all.add(w.call(w.service_of(rank), member::close, (id, failure.clone())))
            });
            Ok(all.finished().await?)
        };
        let reply =
            w.call_async(w.service_of(w.rank()), close, (self.plan.id, self.plan.ranks.clone()));
        w.flush();
        reply
    }

    /// Calls this rank's service thread, at once: others may be waiting for it.
    fn ask<A, R, F>(&self, w: &Worker, as_root: bool, f: F, a: A) -> Reply<R>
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

    fn check_role(&self, w: &Worker, as_root: bool) -> Result<()> {
        let why = match w.rank() {
            _ if w.shared().serial != self.job => "is of another job than",
            rank if !self.plan.ranks.contains(&rank) => "is no member of",
            rank if as_root && rank != self.root() => "cannot send, since it is not the root of",
            rank if !as_root && rank == self.root() => "cannot receive, since it is the root of",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Usage, format!("rank {} {why} {self:?}", w.rank())))
    }
}

impl<T> Clone for Group<T> {
    fn clone(&self) -> Self {
        Self { plan: self.plan.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Group<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the group of the ranks {:?}", self.plan.ranks)
    }
}
