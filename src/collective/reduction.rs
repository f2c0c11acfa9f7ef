//! Collectives that combine values, always in member order.

use std::any::type_name;

use super::channel::{Channel, block_on};
use super::operation::Operation;
use super::rounds::{Algorithm, Rounds};
use super::team::Team;
use crate::call::{Wire, cannot_encode};
use crate::error::Result;
use crate::protocol::butterfly::{Butterfly, Stage, Step};
use crate::protocol::codec::{self, CodecError};
use crate::worker::Worker;

fn in_order<T>(f: impl Fn(T, T) -> T, ours: T, theirs: T, theirs_first: bool) -> T {
    if theirs_first { f(theirs, ours) } else { f(ours, theirs) }
}

/// The algorithm that combines one value from each member, for all of them or for a root.
pub(super) struct Reduce<T, F> {
    /// The partial result, or `None` once it has been passed towards the root.
    pub value: Option<T>,
    root: Option<usize>,
    f: F,
    /// True until this member's own value has been shown to decode. That is checked before the first
    /// message, while an error can still reach every member.
    is_unchecked: bool,
}

impl<T, F> Reduce<T, F> {
    /// Starts a reduction of one of the runtime's own values, which needs no check that it decodes.
    pub fn trusted(value: T, f: F) -> Self {
        Self { value: Some(value), root: None, f, is_unchecked: false }
    }
}

/// Encodes `value`, and the first time also checks that it can be decoded.
fn encode<T: Wire>(
    value: &T,
    is_unchecked: &mut bool,
    message: &mut Vec<u8>,
) -> Result<(), CodecError> {
    if std::mem::take(is_unchecked) {
        codec::encode_checked(value, message)
    } else {
        codec::encode(value, message)
    }
}

impl<T: Wire, F: Fn(T, T) -> T> Algorithm for Reduce<T, F> {
    fn write(
        &mut self,
        butterfly: Butterfly,
        step: Step,
        message: &mut Vec<u8>,
    ) -> Result<(), CodecError> {
        let leaves = self.root.is_none_or(|root| butterfly.forwards(step, root));
        message.push((leaves && self.value.is_some()).into());
        let start = message.len();
        if let Some(value) = self.value.as_ref().filter(|_| leaves || self.is_unchecked) {
            encode(value, &mut self.is_unchecked, message)?;
        }
        if !leaves {
            message.truncate(start);
        }
        if leaves && self.root.is_some() {
            self.value = None;
        }
        Ok(())
    }

    fn read(
        &mut self,
        step: Step,
        peer_is_lower: bool,
        mut message: &[u8],
    ) -> Result<(), CodecError> {
        if codec::decode(&mut message)? {
            let theirs = codec::from_bytes(message)?;
            self.value = Some(match self.value.take() {
                Some(ours) if step.stage != Stage::Unfold => {
                    in_order(&self.f, ours, theirs, peer_is_lower)
                }
                _ => theirs,
            });
        }
        Ok(())
    }
}

/// The algorithm that combines the values of the members before this one. A value that is needed
/// twice is decoded twice, so `T` need not be `Clone`.
struct Scan<T, F> {
    /// The combined values of all the members that this one has heard of so far.
    total: Option<T>,
    /// The combined values of those members that come before this one and its folded neighbour.
    before: Option<T>,
    /// The value of the neighbour that folded into this member, if one did.
    neighbour: Option<T>,
    f: F,
    /// True until this member's own value has been shown to decode, as in [`Reduce`].
    is_unchecked: bool,
}

impl<T: Wire, F: Fn(T, T) -> T> Scan<T, F> {
    fn join(&self, first: Option<T>, second: Option<T>) -> Option<T> {
        first.into_iter().chain(second).reduce(&self.f)
    }
}

impl<T: Wire, F: Fn(T, T) -> T> Algorithm for Scan<T, F> {
    fn write(&mut self, _: Butterfly, step: Step, message: &mut Vec<u8>) -> Result<(), CodecError> {
        let value = if step.stage == Stage::Unfold { &self.before } else { &self.total };
        encode(value, &mut self.is_unchecked, message)
    }

    fn read(&mut self, step: Step, peer_is_lower: bool, message: &[u8]) -> Result<(), CodecError> {
        let theirs = || codec::from_bytes::<Option<T>>(message);
        let (total, before) = (self.total.take(), self.before.take());
        (self.total, self.before) = match step.stage {
            Stage::Fold => {
                self.neighbour = theirs()?;
                (self.join(theirs()?, total), None)
            }
            Stage::Swap { .. } if peer_is_lower => {
                (self.join(theirs()?, total), self.join(theirs()?, before))
            }
            Stage::Swap { .. } => (self.join(total, theirs()?), before),
            Stage::Unfold => (None, theirs()?),
        };
        Ok(())
    }
}

/// Combines the members' values at `root`, or at all of them.
pub(super) async fn reduce<T: Wire>(
    channel: Channel<'_>,
    root: Option<usize>,
    value: T,
    f: impl Fn(T, T) -> T,
) -> Result<Option<T>> {
    // The root's own value leaves it only in a fold, whose receiver can still tell all of an error.
    let is_unchecked = root != Some(channel.team.index());
    let mut algorithm = Reduce { value: Some(value), root, f, is_unchecked };
    let mut rounds = Rounds::new(channel, root.unwrap_or(0) as u64).with_type::<T>();
    let outcome = rounds.run(&mut algorithm).await;
    outcome.inspect_err(|error| codec::discard(algorithm.value.take(), error))?;
    Ok(algorithm.value)
}

pub(super) async fn all_reduce<T: Wire>(
    channel: Channel<'_>,
    value: T,
    f: impl Fn(T, T) -> T,
) -> Result<T> {
    Ok(reduce(channel, None, value, f).await?.expect("without a root, every member keeps a value"))
}

pub(super) async fn scan<T: Wire>(
    channel: Channel<'_>,
    value: T,
    f: impl Fn(T, T) -> T,
) -> Result<T> {
    let copy = codec::to_bytes(&value).and_then(|bytes| codec::from_bytes(&bytes));
    let copy = copy.map_err(|error| cannot_encode(channel.w, type_name::<T>(), error));
    match scan_before(channel, copy, &f).await {
        Ok(Some(before)) => Ok(f(before, value)),
        Ok(None) => Ok(value),
        Err(error) => {
            codec::discard(value, &error);
            Err(error)
        }
    }
}

/// Combines the values of the members before this one. The first member gets `None`.
pub(super) async fn scan_before<T: Wire>(
    channel: Channel<'_>,
    value: Result<T>,
    f: impl Fn(T, T) -> T,
) -> Result<Option<T>> {
    let mut rounds = Rounds::new(channel, 0).with_type::<T>();
    let total = rounds.unwrap_input(value.map(Some));
    let mut algorithm = Scan { total, before: None, neighbour: None, f, is_unchecked: true };
    let outcome = rounds.run(&mut algorithm).await;
    outcome.inspect_err(|error| codec::discard(algorithm.total.take(), error))?;
    let (before, neighbour) = (algorithm.before.take(), algorithm.neighbour.take());
    Ok(algorithm.join(before, neighbour))
}

impl Team {
    /// As [`Worker::all_reduce`].
    #[track_caller]
    pub fn all_reduce<T: Wire>(&self, w: &Worker, value: T, f: impl Fn(T, T) -> T) -> Result<T> {
        block_on(w, self, Operation::AllReduce, |channel| all_reduce(channel, value, f))
    }

    /// As [`Worker::reduce`].
    #[track_caller]
    pub fn reduce<T: Wire>(
        &self,
        w: &Worker,
        root: usize,
        value: T,
        f: impl Fn(T, T) -> T,
    ) -> Result<Option<T>> {
        self.member(root);
        block_on(w, self, Operation::Reduce, |channel| reduce(channel, Some(root), value, f))
    }

    /// As [`Worker::scan`].
    #[track_caller]
    pub fn scan<T: Wire>(&self, w: &Worker, value: T, f: impl Fn(T, T) -> T) -> Result<T> {
        block_on(w, self, Operation::Scan, |channel| scan(channel, value, f))
    }

    /// As [`Worker::exclusive_scan`].
    #[track_caller]
    pub fn exclusive_scan<T: Wire>(
        &self,
        w: &Worker,
        value: T,
        f: impl Fn(T, T) -> T,
    ) -> Result<Option<T>> {
        block_on(w, self, Operation::ExclusiveScan, |channel| scan_before(channel, Ok(value), f))
    }
}
