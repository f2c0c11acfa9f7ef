//! Collectives that combine values, always in member order.

use std::any::type_name;

use bytemuck::Pod;

use super::guard::check_deferred;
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
    fn new(value: T, root: Option<usize>, f: F) -> Self {
        Self { value: Some(value), root, f, is_unchecked: true }
    }

    /// Starts a reduction of one of the runtime's own values, which needs no check that it decodes.
    pub fn trusted(value: T, root: Option<usize>, f: F) -> Self {
        Self { is_unchecked: false, ..Self::new(value, root, f) }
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

/// The algorithm that combines the members' slices element by element, in place.
struct ReduceSlice<'a, T, F>(&'a mut [T], F);

impl<T: Pod, F: Fn(T, T) -> T> Algorithm for ReduceSlice<'_, T, F> {
    fn write(&mut self, _: Butterfly, _: Step, message: &mut Vec<u8>) -> Result<(), CodecError> {
        message.extend_from_slice(bytemuck::cast_slice(self.0));
        Ok(())
    }

    fn read(&mut self, step: Step, peer_is_lower: bool, message: &[u8]) -> Result<(), CodecError> {
        let theirs = message.chunks_exact(size_of::<T>().max(1)).map(bytemuck::pod_read_unaligned);
        let pairs = self.0.iter_mut().zip(theirs);
        match (step.stage, peer_is_lower) {
            (Stage::Unfold, _) => pairs.for_each(|(ours, theirs)| *ours = theirs),
            (_, true) => pairs.for_each(|(ours, theirs)| *ours = self.1(theirs, *ours)),
            (_, false) => pairs.for_each(|(ours, theirs)| *ours = self.1(*ours, theirs)),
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

impl Team {
    /// As [`Worker::all_reduce`].
    #[track_caller]
    pub fn all_reduce<T: Wire>(&self, w: &Worker, value: T, f: impl Fn(T, T) -> T) -> Result<T> {
        let value = self.reduce_to(w, Operation::AllReduce, None, value, f)?;
        check_deferred(w, value.expect("without a root, every member keeps a value"))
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
        check_deferred(w, self.reduce_to(w, Operation::Reduce, Some(root), value, f)?)
    }

    /// Combines the members' values at `root`, or at all of them.
    #[track_caller]
    fn reduce_to<T: Wire>(
        &self,
        w: &Worker,
        operation: Operation,
        root: Option<usize>,
        value: T,
        f: impl Fn(T, T) -> T,
    ) -> Result<Option<T>> {
        let mut algorithm = Reduce::new(value, root, f);
        let rounds = Rounds::new(w, self, operation, root.unwrap_or(0) as u64).with_type::<T>();
        rounds
            .run(&mut algorithm)
            .inspect_err(|error| codec::discard(algorithm.value.take(), error))?;
        Ok(algorithm.value)
    }

    /// As [`Worker::all_reduce_slice`].
    #[track_caller]
    pub fn all_reduce_slice<T: Pod>(
        &self,
        w: &Worker,
        values: &mut [T],
        f: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let rounds = Rounds::new(w, self, Operation::AllReduceSlice, values.len() as u64);
        rounds.with_type::<T>().run(&mut ReduceSlice(values, f))?;
        check_deferred(w, ())
    }

    /// As [`Worker::scan`].
    #[track_caller]
    pub fn scan<T: Wire>(&self, w: &Worker, value: T, f: impl Fn(T, T) -> T) -> Result<T> {
        let copy = codec::to_bytes(&value).and_then(|bytes| codec::from_bytes(&bytes));
        let copy = copy.map_err(|error| cannot_encode(w, type_name::<T>(), error));
        match self.scan_before(w, Operation::Scan, copy, &f) {
            Ok(Some(before)) => check_deferred(w, f(before, value)),
            Ok(None) => check_deferred(w, value),
            Err(error) => {
                codec::discard(value, &error);
                Err(error)
            }
        }
    }

    /// As [`Worker::exclusive_scan`].
    #[track_caller]
    pub fn exclusive_scan<T: Wire>(
        &self,
        w: &Worker,
        value: T,
        f: impl Fn(T, T) -> T,
    ) -> Result<Option<T>> {
        check_deferred(w, self.scan_before(w, Operation::ExclusiveScan, Ok(value), f)?)
    }

    /// Combines the values of the members before this one. The first member gets `None`.
    #[track_caller]
    fn scan_before<T: Wire>(
        &self,
        w: &Worker,
        operation: Operation,
        value: Result<T>,
        f: impl Fn(T, T) -> T,
    ) -> Result<Option<T>> {
        let mut rounds = Rounds::new(w, self, operation, 0).with_type::<T>();
        let total = rounds.unwrap_input(value.map(Some));
        let mut algorithm = Scan { total, before: None, neighbour: None, f, is_unchecked: true };
        rounds
            .run(&mut algorithm)
            .inspect_err(|error| codec::discard(algorithm.total.take(), error))?;
        let (before, neighbour) = (algorithm.before.take(), algorithm.neighbour.take());
        Ok(algorithm.join(before, neighbour))
    }
}
