//! A rank's membership of its groups, on its service thread: what is queued, and how a group ends.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use futures_channel::{mpsc, oneshot};

use super::group::Plan;
use super::transfer::{self, Event};
use crate::call::Reply;
use crate::error::{Error, ErrorKind, Result, WireError};
use crate::memory::Buffer;
use crate::rma::retire_abandoned_regions;
use crate::worker::Worker;

/// Messages that a subscriber may be behind.
const UNSEEN: usize = 4;

/// Hands a message to a worker. The reply comes once the worker has seen it.
pub(super) type Subscriber = Rc<dyn Fn(&Worker, Result<Buffer<u8>>) -> Reply<()>>;

type Answer<T> = oneshot::Sender<Result<T>>;

/// The buffer of a send or a receive, if it has one yet, and who gets it afterwards.
type Place = (Option<Buffer<u8>>, Answer<Buffer<u8>>);

/// Who gets a message's buffer once it has been carried.
enum Taker {
    Request(Answer<Buffer<u8>>),
    Subscriber(Subscriber),
}

thread_local! {
    /// A service thread belongs to one runtime. A closed group is removed, so what still comes for
    /// it is ignored; a failed one stays, to repeat its error.
    static GROUPS: RefCell<HashMap<u64, Result<Member>>> = RefCell::default();
}

struct Member {
    plan: Rc<Plan>,
    me: usize,
    /// The lengths of the messages that have been announced and not begun.
    announced: VecDeque<usize>,
    /// Their places, as far as there are any: the root's sends, or another member's receives.
    places: VecDeque<Place>,
    /// Messages are numbered from 0. They are carried one at a time.
    begun: u64,
    carrying: bool,
    /// By message. Another member may be ready for one before this one has heard of it.
    events: HashMap<u64, (mpsc::UnboundedSender<Event>, Option<mpsc::UnboundedReceiver<Event>>)>,
    /// Each with the number of the message that it asks about.
    length_queries: Vec<(u64, Answer<usize>)>,
    subscriber: Option<Subscriber>,
    unseen: usize,
    /// On the root: how many messages each member has, and who waits for all to have so many.
    received: Vec<u64>,
    delivery_queries: Vec<(u64, Answer<()>)>,
}

fn closed() -> Error {
    Error::new(ErrorKind::Cancelled, "the group was closed")
}

/// Changes a live group, and then does whatever has become possible.
fn update<R>(w: &Worker, id: u64, change: impl FnOnce(&mut Member) -> R) -> Result<R> {
    GROUPS.with_borrow_mut(|groups| {
        let member =
            groups.get_mut(&id).ok_or_else(closed)?.as_mut().map_err(|error| error.clone())?;
        let result = change(member);
        member.advance(w);
        Ok(result)
    })
}

/// As `update`, for news that a group that has ended has no use for.
fn note(w: &Worker, id: u64, change: impl FnOnce(&mut Member)) {
    let _ended = update(w, id, change);
}

/// As `ask`, on a member that may be waiting for the root.
async fn ask_heeding_root<T>(
    w: &Worker,
    id: u64,
    leave: impl FnOnce(&mut Member, Answer<T>),
) -> Result<T> {
    let root =
        || update(w, id, |member| (!member.carrying).then(|| member.plan.ranks[0])).ok().flatten();
    transfer::heed(w, id, ask(w, id, leave), root).await
}

/// Leaves a question with a group, and awaits the answer.
async fn ask<T>(w: &Worker, id: u64, leave: impl FnOnce(&mut Member, Answer<T>)) -> Result<T> {
    let (answer, answered) = oneshot::channel();
    update(w, id, |member| leave(member, answer))?;
    answered.await.unwrap_or_else(|_| Err(why_ended(id)))
}

pub(super) fn failure(id: u64) -> Option<Error> {
    GROUPS.with_borrow(|groups| groups.get(&id)?.as_ref().err().cloned())
}

pub(super) fn why_ended(id: u64) -> Error {
    failure(id).unwrap_or_else(closed)
}

pub(super) fn join(w: &Worker, plan: Plan) {
    let me = plan.ranks.iter().position(|&rank| rank == w.rank()).expect("only members join");
    let member = Member {
        me,
        announced: VecDeque::new(),
        places: VecDeque::new(),
        begun: 0,
        carrying: false,
        events: HashMap::new(),
        length_queries: Vec::new(),
        subscriber: None,
        unseen: 0,
        received: vec![0; if me == 0 { plan.ranks.len() } else { 0 }],
        delivery_queries: Vec::new(),
        plan: Rc::new(plan),
    };
    GROUPS.with_borrow_mut(|groups| groups.insert(member.plan.id, Ok(member)));
}

pub(super) async fn send(w: &Worker, id: u64, message: Buffer<u8>) -> Result<Buffer<u8>> {
    let queue = |member: &mut Member, answer| {
        let announce = |w: &Worker, (id, len): (u64, usize)| {
            note(w, id, |member| member.announced.push_back(len))
        };
        member.plan.ranks[1..]
            .iter()
            .for_each(|&rank| w.send(w.service_of(rank), announce, (id, message.len())));
        member.announced.push_back(message.len());
        member.places.push_back((Some(message), answer));
    };
    ask(w, id, queue).await
}

pub(super) async fn receive(
    w: &Worker,
    id: u64,
    destination: Option<Buffer<u8>>,
) -> Result<Buffer<u8>> {
    ask_heeding_root(w, id, |member, answer| member.places.push_back((destination, answer))).await
}

pub(super) async fn next_len(w: &Worker, id: u64) -> Result<usize> {
    ask_heeding_root(w, id, |member, answer| {
        member.length_queries.push((member.begun + member.places.len() as u64, answer))
    })
    .await
}

pub(super) async fn delivered(w: &Worker, id: u64) -> Result<()> {
    let query = |member: &mut Member, answer| {
        member.delivery_queries.push((member.begun + member.announced.len() as u64, answer))
    };
    let slowest = || {
        let slowest = |member: &mut Member| {
            member.received.iter().zip(&member.plan.ranks).min().map(|(_, &rank)| rank)
        };
        update(w, id, slowest).ok().flatten()
    };
    transfer::heed(w, id, ask(w, id, query), slowest).await
}

pub(super) fn subscribe(w: &Worker, id: u64, subscriber: Option<Subscriber>) -> Result<()> {
    let taken = || {
        Error::new(
            ErrorKind::Usage,
            format!("rank {} already has a subscription to this group", w.rank()),
        )
    };
    update(w, id, |member| match member.subscriber {
        Some(_) if subscriber.is_some() => Err(taken()),
        _ => {
            member.subscriber = subscriber;
            Ok(())
        }
    })?
}

/// Passes an event to the task that carries that message, or will.
pub(super) fn pass(w: &Worker, id: u64, message: u64, event: Event) {
    note(w, id, |member| drop(member.channel(message).0.unbounded_send(event)));
}

pub(super) fn close(w: &Worker, (id, fault): (u64, Option<WireError>)) {
    fault.into_iter().for_each(|fault| hear_of_failure(w, (id, fault)));
    if failure(id).is_none()
        && let Some(Ok(member)) = GROUPS.with_borrow_mut(|groups| groups.remove(&id))
        && (member.carrying || !member.announced.is_empty())
    {
        member.tell_subscriber(w, closed());
    }
}

/// Ends a group on this rank, unless it has ended. Dropping the member fails all that waits on it.
fn fail_here(w: &Worker, id: u64, error: &Error) -> Option<Rc<Plan>> {
    let end = |groups: &mut HashMap<_, Result<Member>>| {
        groups
            .get_mut(&id)
            .filter(|group| group.is_ok())
            .map(|group| std::mem::replace(group, Err(error.clone())))
    };
    let member = GROUPS.with_borrow_mut(end)?.ok()?;
    member.tell_subscriber(w, error.clone());
    Some(member.plan)
}

/// Ends a group on all its members, because this one cannot do its part.
fn fail_everywhere(w: &Worker, id: u64, cause: &Error) {
    let error =
        Error::new(cause.kind(), format!("the multicast failed on rank {}: {cause}", w.rank()));
    for &rank in fail_here(w, id, &error)
        .iter()
        .flat_map(|plan| &plan.ranks)
        .filter(|&&rank| rank != w.rank())
    {
        w.send(w.service_of(rank), hear_of_failure, (id, WireError::from(&error)));
    }
}

fn hear_of_failure(w: &Worker, (id, fault): (u64, WireError)) {
    fail_here(w, id, &fault.into());
}

/// The prober may have missed the news of a failure, if that took the link that broke.
pub(super) fn answer_probe(w: &Worker, id: u64) {
    w.shared().metrics[w.index()].keepalives.add(1);
    failure(id).inspect(|error| w.send(w.caller(), hear_of_failure, (id, WireError::from(error))));
}

/// On the service thread of a rank that has failed: tells the members that it can still reach.
pub(crate) fn report_failure(w: &Worker, cause: &Error) {
    let ids: Vec<_> = GROUPS.with_borrow(|groups| groups.keys().copied().collect());
    ids.into_iter().for_each(|id| fail_everywhere(w, id, cause));
    w.flush();
}

impl Member {
    fn channel(
        &mut self,
        message: u64,
    ) -> &mut (mpsc::UnboundedSender<Event>, Option<mpsc::UnboundedReceiver<Event>>) {
        self.events.entry(message).or_insert_with(|| {
            let (sender, receiver) = mpsc::unbounded();
            (sender, Some(receiver))
        })
    }

    fn tell_subscriber(&self, w: &Worker, error: Error) {
        drop(self.subscriber.as_ref().map(|subscriber| subscriber(w, Err(error))));
    }

    fn answer_length_queries(&mut self) {
        let length_of =
            |message: u64| self.announced.get(message.saturating_sub(self.begun) as usize).copied();
        for (message, answer) in
            self.length_queries.extract_if(.., |(message, _)| length_of(*message).is_some())
        {
            let _unwanted = answer.send(Ok(length_of(message).expect("just seen")));
        }
    }

    fn advance(&mut self, w: &Worker) {
        self.answer_length_queries();
        if !self.delivery_queries.is_empty() {
            let everywhere = self.received.iter().min().copied();
            for (_, answer) in
                self.delivery_queries.extract_if(.., |(wanted, _)| Some(*wanted) <= everywhere)
            {
                let _unwanted = answer.send(Ok(()));
            }
        }
        while let Some(&len) = self.announced.front().filter(|_| !self.carrying) {
            match self.places.pop_front() {
                Some((given, answer)) => match place_for(w, given, len) {
                    Ok(buffer) => self.begin(w, Ok(buffer), Taker::Request(answer)),
                    Err(error) => {
                        let _unwanted = answer.send(Err(error));
                        // Every later receive now gets an earlier message.
                        self.length_queries.iter_mut().for_each(|(message, _)| *message -= 1);
                        self.answer_length_queries();
                    }
                },
                None if let Some(subscriber) =
                    self.subscriber.clone().filter(|_| self.unseen < UNSEEN) =>
                {
                    let place = place_for(w, None, len);
                    // The messages that the subscriber has yet to see may free enough.
                    if place.is_err() && self.unseen > 0 {
                        break;
                    }
                    self.begin(w, place, Taker::Subscriber(subscriber));
                }
                None => break,
            }
        }
    }

    /// ZeroCopy the next message.
    fn begin(&mut self, w: &Worker, buffer: Result<Buffer<u8>>, taker: Taker) {
        let (plan, me, message) = (self.plan.clone(), self.me, self.begun);
        self.announced.pop_front();
        (self.begun, self.carrying) = (message + 1, true);
        let events = self.channel(message).1.take().expect("a message begins once");
        drop(w.spawn(async move |w| {
            match async { transfer::carry(w, &plan, me, message, buffer?, events).await }.await {
                Ok(buffer) => note(w, plan.id, |member| member.finish(w, message, buffer, taker)),
                Err(error) => {
                    fail_everywhere(w, plan.id, &error);
                    retire_abandoned_regions(w);
                }
            }
        }));
    }

    fn finish(&mut self, w: &Worker, message: u64, buffer: Buffer<u8>, taker: Taker) {
        let id = self.plan.id;
        self.carrying = false;
        self.events.remove(&message);
        let acknowledge =
            |w: &Worker, (id, from): (u64, usize)| note(w, id, |root| root.received[from] += 1);
        w.send(w.service_of(self.plan.ranks[0]), acknowledge, (id, self.me));
        match taker {
            Taker::Request(answer) => drop(answer.send(Ok(buffer))),
            Taker::Subscriber(subscriber) => {
                self.unseen += 1;
                let seen = subscriber(w, Ok(buffer));
                seen.then(move |w, _| note(w, id, |member| member.unseen -= 1));
            }
        }
    }
}

fn place_for(w: &Worker, given: Option<Buffer<u8>>, len: usize) -> Result<Buffer<u8>> {
    let mut buffer = given.map_or_else(|| w.buffer_unfilled(len), Ok)?;
    if buffer.len() < len {
        let message = format!(
            "a destination of {} bytes is too short for a message of {len}: see Group::next_len",
            buffer.len()
        );
        return Err(Error::new(ErrorKind::Usage, message));
    }
    buffer.truncate(len);
    Ok(buffer)
}
