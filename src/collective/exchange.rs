//! The rounds of one collective.

use std::any::{TypeId, type_name};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::Location;

use serde::{Deserialize, Serialize};

use super::guard::{CollectiveGuard, fail_collectives};
use super::team::{Team, TeamId};
use crate::call::{cannot_decode, cannot_encode};
use crate::error::{Error, ErrorKind, Result, WireError};
use crate::metrics::Awaited;
use crate::protocol::butterfly::{Butterfly, Step};
use crate::protocol::codec::{self, CodecError};
use crate::worker::Worker;

macro_rules! operations {
    ($($operation:ident $name:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        pub(crate) enum Operation { $($operation,)* }

        impl Operation {
            pub fn name(self) -> &'static str {
                match self { $(Self::$operation => $name,)* }
            }
        }
    };
}

operations! {
    Barrier "barrier",
    EndOfBody "the barrier at the end of the body",
    Finish "Runtime::finish",
    NewState "state",
    NewRankState "rank_state",
    IntoInner "into_inner",
    NewGroup "group",
    Sync "sync",
    Split "split",
    Broadcast "broadcast",
    Reduce "reduce",
    AllReduce "all_reduce",
    AllReduceSlice "all_reduce_slice",
    Scan "scan",
    ExclusiveScan "exclusive_scan",
    Gather "gather",
    AllGather "all_gather",
    Scatter "scatter",
    AllToAll "all_to_all",
}

/// What all members must agree on.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Signature {
    operation: Operation,
    team: TeamId,
    /// The root, the length or the state, where the operation has one.
    detail: u64,
    type_hash: u64,
}

/// What a collective adds to the messages of the butterfly, and makes of those that come.
pub(super) trait Plan {
    fn write(
        &mut self,
        butterfly: Butterfly,
        step: Step,
        letter: &mut Vec<u8>,
    ) -> Result<(), CodecError>;

    /// `peer_is_lower` tells whether the members that the peer stands for come before ours.
    fn read(&mut self, step: Step, peer_is_lower: bool, letter: &[u8]) -> Result<(), CodecError>;
}

/// Nothing: the members only meet.
impl Plan for () {
    fn write(&mut self, _: Butterfly, _: Step, _: &mut Vec<u8>) -> Result<(), CodecError> {
        Ok(())
    }

    fn read(&mut self, _: Step, _: bool, _: &[u8]) -> Result<(), CodecError> {
        Ok(())
    }
}

/// One member's pass through one collective.
pub(super) struct Exchange<'a> {
    w: &'a Worker,
    team: &'a Team,
    signature: Signature,
    type_name: &'static str,
    site: &'static Location<'static>,
    /// Once set, it travels in place of the data, and is the result.
    fault: Option<Error>,
}

impl<'a> Exchange<'a> {
    #[track_caller]
    pub fn new(w: &'a Worker, team: &'a Team, operation: Operation, detail: u64) -> Self {
        let signature = Signature { operation, team: team.id(), detail, type_hash: 0 };
        Self { w, team, signature, type_name: "count", site: Location::caller(), fault: None }
    }

    /// The members must also agree on this type.
    pub fn of<T: 'static>(mut self) -> Self {
        let mut hasher = DefaultHasher::new();
        TypeId::of::<T>().hash(&mut hasher);
        (self.signature.type_hash, self.type_name) = (hasher.finish(), type_name::<T>());
        self
    }

    /// Takes this member's input. If that is bad, the collective still runs, to tell the others.
    pub fn accept<T: Default>(&mut self, input: Result<T>) -> T {
        input.unwrap_or_else(|error| {
            self.fault.get_or_insert(error);
            T::default()
        })
    }

    pub fn run(mut self, plan: &mut dyn Plan) -> Result<()> {
        let (w, team) = (self.w, self.team);
        team.check_entry(w)?;
        let name = self.signature.operation.name();
        let _guard =
            CollectiveGuard::enter(w, || team.meeting(self.signature.operation, self.site));
        let butterfly = Butterfly::new(team.size(), team.index());
        for step in butterfly.steps() {
            let peer = team.member(step.peer);
            if step.sends {
                w.send_message(peer, |letter| {
                    self.write(letter, |letter| plan.write(butterfly, step, letter))
                });
            }
            if step.receives {
                let read = |_, letter: &[u8]| {
                    self.read(peer, letter, |letter| {
                        plan.read(step, step.peer < team.index(), letter)
                    })
                };
                w.recv_message(Awaited::Collective(name, Some(peer)), |from| from == peer, read)?
                    .map_err(|error| fail_collectives(w, error))?;
            }
        }
        w.flush_messages(name)?;
        self.fault.map_or(Ok(()), Err)
    }

    fn write(
        &mut self,
        letter: &mut Vec<u8>,
        data: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
    ) {
        let heading = |fault: &Option<Error>, letter: &mut Vec<u8>| {
            letter.clear();
            codec::encode(&(self.signature, fault.as_ref().map(WireError::from)), letter)
                .expect("plain data");
        };
        heading(&self.fault, letter);
        if self.fault.is_none()
            && let Err(error) = data(letter)
        {
            self.fault = Some(cannot_encode(self.w, self.type_name, error));
            heading(&self.fault, letter);
        }
    }

    /// Fails only if the rounds cannot go on, because the peer is in those of other members. Letters
    /// are then left over, which a later collective would take for its own.
    fn read(
        &mut self,
        peer: usize,
        mut letter: &[u8],
        data: impl FnOnce(&[u8]) -> Result<(), CodecError>,
    ) -> Result<()> {
        let (theirs, fault): (Signature, Option<WireError>) = codec::decode(&mut letter)
            .map_err(|error| cannot_decode(self.w, "collective's heading", error))?;
        if !theirs.team.has_rounds_of(self.signature.team) {
            let mismatch = self.mismatch(peer, theirs);
            let message = format!(
                "{mismatch} The teams have different members, so no later collective can run."
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        if self.fault.is_none() {
            self.fault = match fault {
                Some(fault) => Some(fault.into()),
                None if theirs != self.signature => Some(self.mismatch(peer, theirs)),
                None => {
                    data(letter).err().map(|error| cannot_decode(self.w, self.type_name, error))
                }
            };
        }
        Ok(())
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

/// A collective is never cut short by an error under an earlier `send`. That shows at its end,
/// unless the collective's result would be lost.
pub(super) fn conclude<T>(w: &Worker, value: T) -> Result<T> {
    w.take_deferred_unless_lost::<T>().map(|()| value)
}
