//! The service thread's table of groups: the state of this rank's membership, and how a group ends.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use futures_channel::{mpsc, oneshot};
use serde::{Deserialize, Serialize};

use super::config::GroupSpec;
use crate::call::Reply;
use crate::error::{Error, ErrorKind, Result, WireError};
use crate::memory::Buffer;
use crate::rma::Region;
use crate::worker::Worker;

/// A function that hands a message to a worker. Its reply comes once the worker has consumed it.
pub(super) type Subscriber = Rc<dyn Fn(&Worker, Result<Buffer<u8>>) -> Reply<()>>;

/// The sending end of the channel on which a request awaits its result.
pub(super) type Responder<T> = oneshot::Sender<Result<T>>;

/// A send or a receive that waits for its transfer to start.
pub(super) struct PostedRequest {
    /// The message or the destination. A receive without one gets a new buffer.
    pub buffer: Option<Buffer<u8>>,
    pub responder: Responder<Buffer<u8>>,
}

/// An input of one message's transfer. `from` and `to` are positions in the schedule.
#[derive(Serialize, Deserialize)]
pub(super) enum TransferEvent {
    /// The member `from` can take its next block, into `region`.
    Ready { from: usize, region: Region<u8> },
    /// The member `from` has written `block` into this member's buffer.
    Received { from: usize, block: usize },
    /// This member's copy of `block` to the member `to` has ended.
    Sent { to: usize, block: usize, error: Option<WireError> },
}

/// The queue of one message's events.
pub(super) struct EventChannel {
    sender: mpsc::UnboundedSender<TransferEvent>,
    /// The receiving end, until the transfer starts and takes it.
    pub receiver: Option<mpsc::UnboundedReceiver<TransferEvent>>,
}

/// This rank's state as a member of one group. Dropping it fails all the requests that wait on it.
pub(super) struct MemberState {
    pub spec: Rc<GroupSpec>,
    /// This rank's position in the schedule. The root's is 0.
    pub position: usize,
    /// The lengths of the messages that have been announced and not started.
    pub announced: VecDeque<usize>,
    /// The root's sends, or another member's receives. They match the announced messages in order.
    pub posted: VecDeque<PostedRequest>,
    /// The count of transfers started, which is also the next message's number.
    pub started: u64,
    /// True while a transfer runs. Messages are transferred one at a time.
    pub is_transferring: bool,
    /// The events, by message number. Another member may be ready for a message before this one has
    /// heard of it.
    pub events: BTreeMap<u64, EventChannel>,
    /// The waiting `next_len` requests, each with the number of the message that it asks about.
    pub length_queries: Vec<(u64, Responder<usize>)>,
    pub subscriber: Option<Subscriber>,
    /// The count of messages that the subscriber has been sent and has not yet consumed.
    pub unconsumed: usize,
    /// The count of messages that each member has received. Only the root keeps it.
    pub received: Vec<u64>,
    /// The waiting `delivered` requests, each with the count that every member must reach.
    pub delivery_queries: Vec<(u64, Responder<()>)>,
}

impl MemberState {
    /// Returns the channel of the message with this number, and makes it on first use.
    pub fn channel(&mut self, message: u64) -> &mut EventChannel {
        self.events.entry(message).or_insert_with(|| {
            let (sender, receiver) = mpsc::unbounded();
            EventChannel { sender, receiver: Some(receiver) }
        })
    }

    fn fail_subscriber(&self, w: &Worker, error: Error) {
        drop(self.subscriber.as_ref().map(|subscriber| subscriber(w, Err(error))));
    }
}

/// The groups by id, as a run extension of the service thread. A closed group is removed, so what
/// still comes for it is ignored. A failed one stays, to repeat its error.
#[derive(Default)]
struct GroupTable(RefCell<BTreeMap<u64, Result<MemberState>>>);

fn groups(w: &Worker) -> &RefCell<BTreeMap<u64, Result<MemberState>>> {
    &w.run_extensions().get_or_default::<GroupTable>().0
}

/// Adds a group of which this rank is a member.
pub(super) fn join(w: &Worker, spec: GroupSpec) {
    let position = spec.ranks.iter().position(|&rank| rank == w.rank()).expect("only members join");
    let member = MemberState {
        position,
        announced: VecDeque::new(),
        posted: VecDeque::new(),
        started: 0,
        is_transferring: false,
        events: BTreeMap::new(),
        length_queries: Vec::new(),
        subscriber: None,
        unconsumed: 0,
        received: vec![0; if position == 0 { spec.ranks.len() } else { 0 }],
        delivery_queries: Vec::new(),
        spec: Rc::new(spec),
    };
    groups(w).borrow_mut().insert(member.spec.id, Ok(member));
}

/// Runs `f` on a live group's state. If the group has ended, it returns why.
pub(super) fn with_member<R>(
    w: &Worker,
    id: u64,
    f: impl FnOnce(&mut MemberState) -> R,
) -> Result<R> {
    let mut groups = groups(w).borrow_mut();
    groups.get_mut(&id).ok_or_else(closed)?.as_mut().map(f).map_err(|error| error.clone())
}

/// Queues an event for the transfer of `message`, which need not have started.
pub(super) fn push_event(w: &Worker, id: u64, message: u64, event: TransferEvent) {
    let _ended =
        with_member(w, id, |member| drop(member.channel(message).sender.unbounded_send(event)));
}

fn closed() -> Error {
    Error::new(ErrorKind::Cancelled, "the group was closed")
}

/// Returns the group's error, if it has failed.
pub(super) fn failure(w: &Worker, id: u64) -> Option<Error> {
    groups(w).borrow().get(&id)?.as_ref().err().cloned()
}

/// Returns the error for a group that has failed or been closed.
pub(super) fn why_ended(w: &Worker, id: u64) -> Error {
    failure(w, id).unwrap_or_else(closed)
}

/// Closes a group on this rank, or fails it if the closing rank knows of an `error`.
pub(super) fn close(w: &Worker, (id, error): (u64, Option<WireError>)) {
    error.into_iter().for_each(|error| on_remote_failure(w, (id, error)));
    if failure(w, id).is_some() {
        return;
    }
    let removed = groups(w).borrow_mut().remove(&id);
    if let Some(Ok(member)) = removed
        && (member.is_transferring || !member.announced.is_empty())
    {
        member.fail_subscriber(w, closed());
    }
}

/// Fails a group on this rank, and returns its configuration. Returns `None` if it had ended.
fn fail_locally(w: &Worker, id: u64, error: &Error) -> Option<Rc<GroupSpec>> {
    let replaced = (groups(w).borrow_mut().get_mut(&id))
        .filter(|group| group.is_ok())
        .map(|group| std::mem::replace(group, Err(error.clone())));
    let member = replaced?.ok()?;
    member.fail_subscriber(w, error.clone());
    Some(member.spec)
}

/// Fails a group on all its members, because this one cannot do its part.
pub(super) fn fail_everywhere(w: &Worker, id: u64, cause: &Error) {
    let error =
        Error::new(cause.kind(), format!("the multicast failed on rank {}: {cause}", w.rank()));
    let Some(spec) = fail_locally(w, id, &error) else { return };
    for &rank in spec.ranks.iter().filter(|&&rank| rank != w.rank()) {
        w.send(w.service_of(rank), on_remote_failure, (id, WireError::from(&error)));
    }
}

fn on_remote_failure(w: &Worker, (id, error): (u64, WireError)) {
    fail_locally(w, id, &error.into());
}

/// Counts a keepalive, and tells its sender if the group has failed. The sender may have missed the
/// first notice, if that took the link that broke.
pub(super) fn on_keepalive(w: &Worker, id: u64) {
    w.shared().metrics[w.index()].keepalives.add(1);
    if let Some(error) = failure(w, id) {
        w.send(w.caller(), on_remote_failure, (id, WireError::from(&error)));
    }
}

/// Fails all this rank's groups, and tells the members that it can still reach. The service thread
/// calls it when the rank has failed.
pub(crate) fn report_failure(w: &Worker, cause: &Error) {
    let ids: Vec<_> = groups(w).borrow().keys().copied().collect();
    ids.into_iter().for_each(|id| fail_everywhere(w, id, cause));
    w.flush();
}
