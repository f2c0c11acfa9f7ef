//! The messages of one member in one collective.
//!
//! A worker's own messages need no name, since it is in one collective at a time, and all that it is
//! sent for the next come later on their lanes. A service thread runs many collectives for many
//! workers, so its messages end with an [`Address`].

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::Location;
use std::pin::pin;
use std::task::{self, Poll, Waker};

use bytemuck::{Pod, Zeroable};

use super::guard::{CollectiveGuard, check_deferred};
use super::operation::Operation;
use super::team::Team;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::Receive;
use crate::lane::Mailbox;
use crate::metrics::Awaited;
use crate::protocol::topic::Topic;
use crate::worker::Worker;

/// Names one member's part in one nonblocking collective.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Key {
    pub worker: usize,
    pub team: u64,
    /// The number of nonblocking collectives that the team has started before.
    pub sequence: u64,
}

/// The end of a message between service threads.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Address {
    pub to: Key,
    /// The worker that it is sent for.
    pub from: usize,
}

/// What a nonblocking collective shares with the service thread's loop.
pub(super) struct Endpoint {
    pub key: Key,
    pub mailbox: RefCell<Mailbox>,
    /// True if the collective must be polled in the next round.
    pub is_due: Cell<bool>,
    /// True if its last poll has moved pieces, so that the thread must not sleep.
    pub has_moved: Cell<bool>,
}

/// One member's way to the others, for one collective. Peers are named by their index in the team.
#[derive(Clone, Copy)]
pub(super) struct Channel<'a> {
    /// The thread that runs the collective: the member, or its service thread.
    pub w: &'a Worker,
    pub team: &'a Team,
    pub operation: Operation,
    /// `None` on the member itself.
    pub endpoint: Option<&'a Endpoint>,
}

impl<'a> Channel<'a> {
    /// Makes the channel of a blocking collective.
    #[inline]
    pub fn new(w: &'a Worker, team: &'a Team, operation: Operation) -> Self {
        Self { w, team, operation, endpoint: None }
    }

    /// Enters a blocking collective on this channel, and runs it to its end.
    #[inline]
    #[track_caller]
    pub fn block_on<R, F>(self, collective: impl FnOnce(Self) -> F) -> Result<R>
    where
        F: Future<Output = Result<R>>,
    {
        let (Self { w, team, operation, .. }, site) = (self, Location::caller());
        team.check_entry(w)?;
        let _guard = CollectiveGuard::enter(w, || team.enter(operation, site));
        self.finish(collective)
    }

    /// As `block_on`, for a part of a collective that this worker has entered.
    #[inline]
    pub fn finish<R, F>(self, collective: impl FnOnce(Self) -> F) -> Result<R>
    where
        F: Future<Output = Result<R>>,
    {
        let Poll::Ready(result) =
            pin!(collective(self)).poll(&mut task::Context::from_waker(Waker::noop()))
        else {
            unreachable!("a worker's channel waits in place");
        };
        if self.w.has_backlog() && !self.w.is_mailbox_closed() {
            self.w.flush_messages(self.operation.name())?;
        }
        result
    }

    /// The member's name in messages.
    pub fn name(self) -> impl std::fmt::Display {
        self.w.shape().name(self.team.member(self.team.index()))
    }

    /// Returns a usage error. `what` continues a sentence that begins with the member's name.
    #[cold]
    pub fn usage_error(self, what: std::fmt::Arguments<'_>) -> Error {
        Error::new(ErrorKind::Usage, format!("{} {what}", self.name()))
    }

    /// Sends `peer` what `write` appends to a vector. It never waits.
    #[inline]
    pub fn send(self, peer: usize, write: impl FnOnce(&mut Vec<u8>)) {
        let (thread, address) = self.address(peer);
        self.w.send_message(thread, |message| {
            write(message);
            address.iter().for_each(|address| message.extend(bytemuck::bytes_of(address)));
        });
    }

    /// Sends `peer` a piece, whose header begins with the topic. Returns false if the lane is full.
    pub fn try_send_piece(self, peer: usize, header: &[u8], bytes: &[u8]) -> bool {
        let (thread, address) = self.address(peer);
        self.w.try_send_parts(thread, &[header, bytes, bytemuck::cast_slice(address.as_slice())])
    }

    /// Returns the thread that runs the collective for `peer`, and what a message to it ends with.
    #[inline]
    fn address(self, peer: usize) -> (usize, Option<Address>) {
        let worker = self.team.member(peer);
        let Some(&Endpoint { key, .. }) = self.endpoint else { return (worker, None) };
        let address = Address { to: Key { worker, ..key }, from: key.worker };
        (self.w.service_of(self.w.rank_of(worker)), Some(address))
    }

    /// Waits for the next message of the rounds from `peer`. It begins with its topic.
    #[inline]
    pub async fn recv(self, peer: usize) -> Result<Vec<u8>> {
        let (w, peer) = (self.w, self.team.member(peer));
        let Some(endpoint) = self.endpoint else {
            return w.recv_message(Awaited::Collective(self.operation.name(), Some(peer)), peer);
        };
        poll_fn(|_| {
            w.check_mailbox()?;
            let found = endpoint.mailbox.borrow_mut().take(Topic::Main, |from| from == peer);
            found.map_or(Poll::Pending, |found| Poll::Ready(Ok(found?.1)))
        })
        .await
    }

    /// Takes a piece that has been kept in the mailbox, with the worker that it is from.
    pub fn take_piece(self) -> Option<(usize, Vec<u8>)> {
        let mailbox = self.endpoint.map_or(self.w.mailbox(), |endpoint| &endpoint.mailbox);
        mailbox.borrow_mut().take(Topic::Piece, |_| true)?.ok()
    }

    /// Waits until `advance` returns true. It is tried whenever a piece may have come, or a lane may have
    /// room. A worker offers `receive` each piece before it copies that to the mailbox.
    pub async fn wait_for_pieces(
        self,
        peer: Option<usize>,
        receive: &Receive<'_>,
        mut advance: impl FnMut() -> bool,
    ) -> Result<()> {
        let Some(endpoint) = self.endpoint else {
            let peer = peer.map(|peer| self.team.member(peer));
            let awaited = Awaited::Collective(self.operation.name(), peer);
            return self.w.wait_for_pieces(awaited, receive, advance);
        };
        // It yields once more after it has advanced, so that the thread's other work gets a turn.
        let mut has_advanced = false;
        poll_fn(|_| {
            self.w.check_mailbox()?;
            if has_advanced {
                return Poll::Ready(Ok(()));
            }
            has_advanced = advance();
            endpoint.is_due.set(true);
            endpoint.has_moved.set(has_advanced);
            Poll::Pending
        })
        .await
    }
}

/// Runs a collective that the program has called in its blocking form.
#[inline]
#[track_caller]
pub(super) fn block_on<'a, R, F: Future<Output = Result<R>>>(
    w: &'a Worker,
    team: &'a Team,
    operation: Operation,
    collective: impl FnOnce(Channel<'a>) -> F,
) -> Result<R> {
    check_deferred(w, Channel::new(w, team, operation).block_on(collective)?)
}
