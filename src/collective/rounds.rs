//! Running the rounds of one collective, and checking that all members entered the same one.

use std::any::{TypeId, type_name};
use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::channel::Channel;
use super::guard::fail_collectives;
use super::history::history;
use super::operation::Operation;
use super::signature::Signature;
use crate::call::{cannot_decode, cannot_encode};
use crate::error::{Error, ErrorKind, Result, WireError};
use crate::protocol::butterfly::{Butterfly, Stage, Step};
use crate::protocol::codec::{self, CodecError};
use crate::protocol::topic::Topic;

/// The most data in one message of the rounds of a small team. Between hosts a further round takes as
/// long as tens of KiB do, so this is nearly a packet. Inside a host, pieces soon win by fewer copies.
pub(super) const MAX_MESSAGE_BYTES: usize = 60 << 10;
const MAX_MESSAGE_BYTES_IN_HOST: usize = 4 << 10;
/// The sizes up to which a part, and a lone array, are small in a team of any size.
const SMALL_PART_BYTES: usize = 1 << 10;
const SMALL_ARRAY_BYTES: usize = 4 << 10;

/// Returns the most bytes of a part or an array that travel in the rounds. The rounds relay each byte
/// many times, and a message has up to half of all parts, so the limit falls as the team grows.
#[inline]
pub(super) fn max_small_bytes(Channel { w, team, operation, .. }: Channel<'_>) -> usize {
    let is_in_host = w.shared().local.hosts.count() == 1;
    let message = if is_in_host { MAX_MESSAGE_BYTES_IN_HOST } else { MAX_MESSAGE_BYTES };
    let least = if operation.has_one_array() { SMALL_ARRAY_BYTES } else { SMALL_PART_BYTES };
    (message >> team.size().div_ceil(2).next_power_of_two().ilog2()).max(least)
}

/// The part that differs between collectives: the data that each round sends and receives.
pub(super) trait Algorithm {
    /// Appends the data for the step's peer to `message`.
    fn write(
        &mut self,
        butterfly: Butterfly,
        step: Step,
        message: &mut Vec<u8>,
    ) -> Result<(), CodecError>;

    /// Takes in the peer's data. `peer_is_lower` is true if the members that the peer stands for
    /// come before those that this one stands for.
    fn read(&mut self, step: Step, peer_is_lower: bool, message: &[u8]) -> Result<(), CodecError>;
}

/// The algorithm with no data, which only synchronizes the members.
impl Algorithm for () {
    fn write(&mut self, _: Butterfly, _: Step, _: &mut Vec<u8>) -> Result<(), CodecError> {
        Ok(())
    }

    fn read(&mut self, _: Step, _: bool, _: &[u8]) -> Result<(), CodecError> {
        Ok(())
    }
}

/// One member's pass through one collective.
pub(super) struct Rounds<'a> {
    pub channel: Channel<'a>,
    signature: Signature,
    type_name: &'static str,
    /// The first error of this member or a peer. It travels in place of the data, and is the result.
    error: Option<Error>,
}

impl<'a> Rounds<'a> {
    #[inline]
    pub fn new(channel: Channel<'a>, detail: u64) -> Self {
        let (operation, team) = (channel.operation, channel.team.id());
        let signature = Signature { operation, team, detail, length: None, type_hash: 0 };
        Self { channel, signature, type_name: "count", error: None }
    }

    /// Adds a length to what the members must agree on.
    #[inline]
    pub fn with_length(mut self, length: u64) -> Self {
        self.signature.length = Some(length);
        self
    }

    /// Adds the type `T` to what the members must agree on.
    pub fn with_type<T: 'static>(mut self) -> Self {
        self.signature.type_hash = FixedState::default().hash_one(TypeId::of::<T>());
        self.type_name = type_name::<T>();
        self
    }

    /// Unwraps this member's input. An error is kept and a default returned, since the collective
    /// must still run to tell the others.
    pub fn unwrap_input<T: Default>(&mut self, input: Result<T>) -> T {
        input.unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            T::default()
        })
    }

    /// Enters a blocking collective that is only these rounds, and runs them.
    #[track_caller]
    pub fn block_on(&mut self, algorithm: &mut dyn Algorithm) -> Result<()> {
        self.channel.block_on(|_| self.run(algorithm))
    }

    /// Runs all the rounds.
    #[inline]
    pub async fn run(&mut self, algorithm: &mut dyn Algorithm) -> Result<()> {
        let channel @ Channel { w, team, .. } = self.channel;
        let butterfly = Butterfly::new(team.size(), team.index());
        for step in butterfly.steps() {
            // A header also goes from the receiver of a fold to its sender, which would otherwise never
            // learn that it is waited for if it is in a barrier's wave. This delays nobody: the sender has
            // to wait for the unfold anyway.
            let goes_both_ways = step.stage == Stage::Fold && history(w).has_waves_by_host;
            if step.sends || goes_both_ways {
                channel.send(step.peer, |message| {
                    self.write(message, |message| match step.sends {
                        true => algorithm.write(butterfly, step, message),
                        false => Ok(()),
                    })
                });
            }
            if step.receives || goes_both_ways {
                let message = channel.recv(step.peer).await?;
                let data = |data: &[u8]| match step.receives {
                    true => algorithm.read(step, step.peer < team.index(), data),
                    false => Ok(()),
                };
                self.read(team.member(step.peer), Topic::payload(&message), data)
                    .map_err(|error| fail_collectives(w, error))?;
                w.recycle(message);
            }
        }
        self.error.take().map_or(Ok(()), Err)
    }

    /// Checks that `peer`, which is in a barrier's wave like this member, has entered the same kind.
    pub fn check_peer(&self, peer: usize, operation: Operation, detail: u64) -> Result<()> {
        let theirs = Signature { operation, detail, ..self.signature };
        if theirs == self.signature { Ok(()) } else { Err(self.mismatch(peer, theirs)) }
    }

    /// Runs the rounds for a member that another collective's message has taken out of a barrier's
    /// wave, and returns the error.
    #[cold]
    pub fn join_after_mismatch(mut self) -> Error {
        let w = self.channel.w;
        let read = w.peek_message(|from, message| self.read_header(from, message).map(drop));
        match read.expect("a message has ended the wave") {
            Ok(()) => self.block_on(&mut ()).expect_err("the message was of another collective"),
            Err(error) => fail_collectives(w, error),
        }
    }

    /// Writes one message: the header, and then the data unless there is an error.
    fn write(
        &mut self,
        message: &mut Vec<u8>,
        data: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
    ) {
        let start = message.len();
        self.write_header(message);
        if self.error.is_none()
            && let Err(error) = data(message)
        {
            self.error = Some(cannot_encode(self.channel.w, self.type_name, error));
            message.truncate(start);
            self.write_header(message);
        }
    }

    fn write_header(&self, message: &mut Vec<u8>) {
        self.signature.write(message);
        codec::encode(&self.error.as_ref().map(WireError::from), message).expect("plain data");
    }

    /// Reads one message: the header, and then the data unless there is an error.
    fn read(
        &mut self,
        peer: usize,
        message: &[u8],
        data: impl FnOnce(&[u8]) -> Result<(), CodecError>,
    ) -> Result<()> {
        let rest = self.read_header(peer, message)?;
        if self.error.is_none()
            && let Err(error) = data(rest)
        {
            self.error = Some(cannot_decode(self.channel.w, self.type_name, error));
        }
        Ok(())
    }

    /// Reads a message's header, and returns what follows. It fails only if the rounds cannot go on,
    /// because the peer's team has other members. Messages are then left over, which a later
    /// collective would take for its own.
    fn read_header<'m>(&mut self, peer: usize, mut message: &'m [u8]) -> Result<&'m [u8]> {
        let (theirs, their_error): (_, Option<WireError>) = Signature::read(&mut message)
            .and_then(|signature| Ok((signature, codec::decode(&mut message)?)))
            .map_err(|error| cannot_decode(self.channel.w, "collective's heading", error))?;
        if !theirs.team.has_rounds_of(self.signature.team) {
            let mismatch = self.mismatch(peer, theirs);
            let text = format!(
                "{mismatch} The teams have different members, so no later collective can run."
            );
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        if self.error.is_none() {
            match their_error {
                Some(error) => self.error = Some(error.into()),
                None if theirs != self.signature => self.error = Some(self.mismatch(peer, theirs)),
                None => {}
            }
        }
        Ok(message)
    }

    #[cold]
    fn mismatch(&self, peer: usize, theirs: Signature) -> Error {
        let mine = self.signature;
        let how = mine.difference(theirs, self.type_name);
        let message = format!(
            "{} entered {}, but {} entered {}{how}. All must enter the same collectives in the same order.",
            self.channel.name(),
            mine.operation.name(),
            self.channel.w.shape().name(peer),
            theirs.operation.name(),
        );
        Error::new(ErrorKind::Mismatch, message)
    }
}
