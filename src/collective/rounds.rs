//! Running the rounds of one collective, and checking that all members entered the same one.

use std::any::{TypeId, type_name};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;

use serde::{Deserialize, Serialize};

use super::guard::{CollectiveGuard, fail_collectives};
use super::history::history;
use super::operation::Operation;
use super::team::{Team, TeamId};
use crate::call::{cannot_decode, cannot_encode};
use crate::error::{Error, ErrorKind, Result, WireError};
use crate::metrics::Awaited;
use crate::protocol::butterfly::{Butterfly, Stage, Step};
use crate::protocol::codec::{self, CodecError};
use crate::worker::Worker;

/// The description of a collective, on which all members must agree. Every message starts with it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Signature {
    operation: Operation,
    team: TeamId,
    /// The root, the length or the state, where the operation has one.
    detail: u64,
    type_hash: u64,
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
    w: &'a Worker,
    team: &'a Team,
    signature: Signature,
    type_name: &'static str,
    site: &'static Location<'static>,
    /// The first error of this member or a peer. It travels in place of the data, and is the result.
    error: Option<Error>,
}

impl<'a> Rounds<'a> {
    #[track_caller]
    pub fn new(w: &'a Worker, team: &'a Team, operation: Operation, detail: u64) -> Self {
        let signature = Signature { operation, team: team.id(), detail, type_hash: 0 };
        Self { w, team, signature, type_name: "count", site: Location::caller(), error: None }
    }

    /// Adds the type `T` to what the members must agree on.
    pub fn with_type<T: 'static>(mut self) -> Self {
        let mut hasher = DefaultHasher::new();
        TypeId::of::<T>().hash(&mut hasher);
        (self.signature.type_hash, self.type_name) = (hasher.finish(), type_name::<T>());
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

    /// Runs all the rounds.
    pub fn run(mut self, algorithm: &mut dyn Algorithm) -> Result<()> {
        let (w, team) = (self.w, self.team);
        team.check_entry(w)?;
        let name = self.signature.operation.name();
        let _guard =
            CollectiveGuard::enter(w, || team.collective_info(self.signature.operation, self.site));
        let butterfly = Butterfly::new(team.size(), team.index());
        for step in butterfly.steps() {
            let peer = team.member(step.peer);
            if step.sends {
                w.send_message(peer, |message| {
                    self.write(message, |message| algorithm.write(butterfly, step, message))
                });
            }
            if step.stage == Stage::Fold && history(w).has_waves_by_host {
                self.pass_header_against_fold(step, peer)?;
            }
            if step.receives {
                let read = |_, message: &[u8]| {
                    self.read(peer, message, |message| {
                        algorithm.read(step, step.peer < team.index(), message)
                    })
                };
                w.recv_message(Awaited::Collective(name, Some(peer)), |from| from == peer, read)?
                    .map_err(|error| fail_collectives(w, error))?;
            }
        }
        w.flush_messages(name)?;
        self.error.map_or(Ok(()), Err)
    }

    /// Passes a header from the receiver of a fold to its sender. A sender that is in a barrier's wave
    /// instead would otherwise never learn that it is waited for. This delays nobody: the sender has
    /// to wait for the unfold anyway.
    #[inline(never)]
    fn pass_header_against_fold(&mut self, fold: Step, peer: usize) -> Result<()> {
        let w = self.w;
        if fold.receives {
            w.send_message(peer, |message| self.write_header(message));
            return Ok(());
        }
        let awaited = Awaited::Collective(self.signature.operation.name(), Some(peer));
        let read = |_, message: &[u8]| self.read_header(peer, message).map(drop);
        w.recv_message(awaited, |from| from == peer, read)?
            .map_err(|error| fail_collectives(w, error))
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
        let w = self.w;
        let read = w.peek_message(|from, message| self.read_header(from, message).map(drop));
        match read.expect("a message has ended the wave") {
            Ok(()) => self.run(&mut ()).expect_err("the message was of another collective"),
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
            self.error = Some(cannot_encode(self.w, self.type_name, error));
            message.truncate(start);
            self.write_header(message);
        }
    }

    fn write_header(&self, message: &mut Vec<u8>) {
        codec::encode(&(self.signature, self.error.as_ref().map(WireError::from)), message)
            .expect("plain data");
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
            self.error = Some(cannot_decode(self.w, self.type_name, error));
        }
        Ok(())
    }

    /// Reads a message's header, and returns what follows. It fails only if the rounds cannot go on,
    /// because the peer's team has other members. Messages are then left over, which a later
    /// collective would take for its own.
    fn read_header<'m>(&mut self, peer: usize, mut message: &'m [u8]) -> Result<&'m [u8]> {
        let (theirs, their_error): (Signature, Option<WireError>) = codec::decode(&mut message)
            .map_err(|error| cannot_decode(self.w, "collective's heading", error))?;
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
        let how = match mine.operation {
            _ if mine.team != theirs.team => " on another team".to_owned(),
            operation if operation != theirs.operation => String::new(),
            _ if mine.type_hash != theirs.type_hash => {
                format!(" with another type than {}", self.type_name)
            }
            Operation::AllReduceSlice => {
                format!(" with length {}, not {}", theirs.detail, mine.detail)
            }
            Operation::NewGroup => " with another configuration".to_owned(),
            Operation::IntoInner => " with another state".to_owned(),
            _ => format!(" with root {}, not {}", theirs.detail, mine.detail),
        };
        let message = format!(
            "{} entered {}, but {} entered {}{how}. All must enter the same collectives in the same order.",
            self.w.name(),
            mine.operation.name(),
            self.w.shape().name(peer),
            theirs.operation.name(),
        );
        Error::new(ErrorKind::Mismatch, message)
    }
}
