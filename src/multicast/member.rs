//! A member's requests, on its service thread: matching each announced message with a send, a
//! receive or the subscription, and starting its transfer.

use futures_channel::oneshot;

use super::table::{self, MemberState, PostedRequest, Responder, Subscriber};
use super::transfer::{transfer, with_keepalive};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Buffer;
use crate::rma::retire_abandoned_regions;
use crate::worker::Worker;

/// The most messages that a subscriber may be behind.
const MAX_UNCONSUMED: usize = 4;

/// Who gets a message's buffer once its transfer has ended.
enum Consumer {
    Request(Responder<Buffer<u8>>),
    Subscriber(Subscriber),
}

/// Changes a live group, and then does whatever has become possible.
fn update<R>(w: &Worker, id: u64, change: impl FnOnce(&mut MemberState) -> R) -> Result<R> {
    table::with_member(w, id, |member| {
        let result = change(member);
        member.advance(w);
        result
    })
}

/// As [`update`], but does nothing if the group has ended.
fn update_if_live(w: &Worker, id: u64, change: impl FnOnce(&mut MemberState)) {
    let _ended = update(w, id, change);
}

/// Queues a request with `enqueue`, and awaits its result.
async fn submit<T>(
    w: &Worker,
    id: u64,
    enqueue: impl FnOnce(&mut MemberState, Responder<T>),
) -> Result<T> {
    let (responder, response) = oneshot::channel();
    update(w, id, |member| enqueue(member, responder))?;
    response.await.unwrap_or_else(|_| Err(table::why_ended(w, id)))
}

/// As [`submit`], with keepalives to the root while no transfer runs.
async fn submit_with_keepalive<T>(
    w: &Worker,
    id: u64,
    enqueue: impl FnOnce(&mut MemberState, Responder<T>),
) -> Result<T> {
    let root = || {
        update(w, id, |member| (!member.is_transferring).then(|| member.spec.ranks[0]))
            .ok()
            .flatten()
    };
    with_keepalive(w, id, submit(w, id, enqueue), root).await
}

/// Announces `message` to the other members, and returns its buffer when the root has sent its blocks.
pub(super) async fn send(w: &Worker, id: u64, message: Buffer<u8>) -> Result<Buffer<u8>> {
    let enqueue = |member: &mut MemberState, responder| {
        let announce = |w: &Worker, (id, len): (u64, usize)| {
            update_if_live(w, id, |member| member.announced.push_back(len))
        };
        member.spec.ranks[1..]
            .iter()
            .for_each(|&rank| w.send(w.service_of(rank), announce, (id, message.len())));
        member.announced.push_back(message.len());
        member.posted.push_back(PostedRequest { buffer: Some(message), responder });
    };
    submit(w, id, enqueue).await
}

/// Receives the next message, into `destination` or a new buffer.
pub(super) async fn receive(
    w: &Worker,
    id: u64,
    destination: Option<Buffer<u8>>,
) -> Result<Buffer<u8>> {
    submit_with_keepalive(w, id, |member, responder| {
        member.posted.push_back(PostedRequest { buffer: destination, responder })
    })
    .await
}

/// Returns the length in bytes of the message that the next receive would get.
pub(super) async fn next_len(w: &Worker, id: u64) -> Result<usize> {
    submit_with_keepalive(w, id, |member, responder| {
        member.length_queries.push((member.started + member.posted.len() as u64, responder))
    })
    .await
}

/// Waits until every member has every message that has been announced so far.
pub(super) async fn delivered(w: &Worker, id: u64) -> Result<()> {
    let query = |member: &mut MemberState, responder| {
        member.delivery_queries.push((member.started + member.announced.len() as u64, responder))
    };
    let slowest = || {
        let slowest = |member: &mut MemberState| {
            member.received.iter().zip(&member.spec.ranks).min().map(|(_, &rank)| rank)
        };
        update(w, id, slowest).ok().flatten()
    };
    with_keepalive(w, id, submit(w, id, query), slowest).await
}

/// Sets the subscriber, or removes it if that is `None`.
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

impl MemberState {
    fn answer_length_queries(&mut self) {
        let length_of = |message: u64| {
            self.announced.get(message.saturating_sub(self.started) as usize).copied()
        };
        for (message, responder) in
            self.length_queries.extract_if(.., |(message, _)| length_of(*message).is_some())
        {
            let _unwanted = responder.send(Ok(length_of(message).expect("just seen")));
        }
    }

    /// Answers the queries that can be answered, and starts the next transfer if it has a buffer.
    fn advance(&mut self, w: &Worker) {
        self.answer_length_queries();
        if !self.delivery_queries.is_empty() {
            let min_received = self.received.iter().min().copied();
            for (_, responder) in
                self.delivery_queries.extract_if(.., |(wanted, _)| Some(*wanted) <= min_received)
            {
                let _unwanted = responder.send(Ok(()));
            }
        }
        while let Some(&len) = self.announced.front().filter(|_| !self.is_transferring) {
            match self.posted.pop_front() {
                Some(PostedRequest { buffer, responder }) => match buffer_for(w, buffer, len) {
                    Ok(buffer) => self.start_transfer(w, Ok(buffer), Consumer::Request(responder)),
                    Err(error) => {
                        let _unwanted = responder.send(Err(error));
                        // The failed receive took no message, so every later one gets an earlier one.
                        self.length_queries.iter_mut().for_each(|(message, _)| *message -= 1);
                        self.answer_length_queries();
                    }
                },
                None if let Some(subscriber) =
                    self.subscriber.clone().filter(|_| self.unconsumed < MAX_UNCONSUMED) =>
                {
                    let buffer = buffer_for(w, None, len);
                    // The messages that the subscriber has yet to consume may free enough memory.
                    if buffer.is_err() && self.unconsumed > 0 {
                        break;
                    }
                    self.start_transfer(w, buffer, Consumer::Subscriber(subscriber));
                }
                None => break,
            }
        }
    }

    /// Starts the next message's transfer in a task. An error in place of `buffer` fails the group.
    fn start_transfer(&mut self, w: &Worker, buffer: Result<Buffer<u8>>, consumer: Consumer) {
        let (spec, position, message) = (self.spec.clone(), self.position, self.started);
        self.announced.pop_front();
        (self.started, self.is_transferring) = (message + 1, true);
        let events = self.channel(message).receiver.take().expect("a transfer starts once");
        drop(w.spawn(async move |w| {
            match async { transfer(w, &spec, position, message, buffer?, events).await }.await {
                Ok(buffer) => update_if_live(w, spec.id, |member| {
                    member.finish_transfer(w, message, buffer, consumer)
                }),
                Err(error) => {
                    table::fail_everywhere(w, spec.id, &error);
                    retire_abandoned_regions(w);
                }
            }
        }));
    }

    /// Acknowledges a transferred message to the root, and hands its buffer to `consumer`.
    fn finish_transfer(
        &mut self,
        w: &Worker,
        message: u64,
        buffer: Buffer<u8>,
        consumer: Consumer,
    ) {
        let id = self.spec.id;
        self.is_transferring = false;
        self.events.remove(&message);
        let acknowledge = |w: &Worker, (id, from): (u64, usize)| {
            update_if_live(w, id, |root| root.received[from] += 1)
        };
        w.send(w.service_of(self.spec.ranks[0]), acknowledge, (id, self.position));
        match consumer {
            Consumer::Request(responder) => drop(responder.send(Ok(buffer))),
            Consumer::Subscriber(subscriber) => {
                self.unconsumed += 1;
                let consumed = subscriber(w, Ok(buffer));
                consumed.then(move |w, _| update_if_live(w, id, |member| member.unconsumed -= 1));
            }
        }
    }
}

/// Returns a buffer of `len` bytes: the `given` one cut to that length, or a new one.
fn buffer_for(w: &Worker, given: Option<Buffer<u8>>, len: usize) -> Result<Buffer<u8>> {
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
