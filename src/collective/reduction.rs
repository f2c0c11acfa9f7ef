//! Collectives that combine values, always in member order.

use std::any::type_name;

use bytemuck::Pod;

use super::Team;
use super::exchange::{Exchange, Operation, Plan, conclude};
use crate::call::{Wire, cannot_encode};
use crate::error::Result;
use crate::protocol::butterfly::{Butterfly, Stage, Step};
use crate::protocol::codec::{self, CodecError};
use crate::worker::Worker;

fn in_order<T>(f: impl Fn(T, T) -> T, ours: T, theirs: T, theirs_first: bool) -> T {
    if theirs_first { f(theirs, ours) } else { f(ours, theirs) }
}

/// Combines one value from each member, for all of them or for a root.
pub(super) struct Reduce<T, F> {
    /// `None` once it has been passed towards the root.
    pub value: Option<T>,
    root: Option<usize>,
    f: F,
    /// The member's own value has yet to prove that it can be decoded. It does so before the first
    /// message, from where an error still reaches every member.
    is_unchecked: bool,
}

impl<T, F> Reduce<T, F> {
    fn new(value: T, root: Option<usize>, f: F) -> Self {
        Self { value: Some(value), root, f, is_unchecked: true }
    }

    /// For a value of the runtime's own.
    pub fn trusted(value: T, root: Option<usize>, f: F) -> Self {
        Self { is_unchecked: false, ..Self::new(value, root, f) }
    }
}

/// Encodes `value`, and the first time also checks it.
fn encode<T: Wire>(
    value: &T,
    is_unchecked: &mut bool,
    letter: &mut Vec<u8>,
) -> Result<(), CodecError> {
    if std::mem::take(is_unchecked) {
        codec::encode_checked(value, letter)
    } else {
        codec::encode(value, letter)
    }
}

impl<T: Wire, F: Fn(T, T) -> T> Plan for Reduce<T, F> {
    fn write(
        &mut self,
        butterfly: Butterfly,
        step: Step,
        letter: &mut Vec<u8>,
    ) -> Result<(), CodecError> {
        let leaves = self.root.is_none_or(|root| butterfly.forwards(step, root));
        letter.push((leaves && self.value.is_some()).into());
        let start = letter.len();
        if let Some(value) = self.value.as_ref().filter(|_| leaves || self.is_unchecked) {
            encode(value, &mut self.is_unchecked, letter)?;
        }
        if !leaves {
            letter.truncate(start);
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
        mut letter: &[u8],
    ) -> Result<(), CodecError> {
        if codec::decode(&mut letter)? {
            let theirs = codec::from_bytes(letter)?;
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

struct ReduceSlice<'a, T, F>(&'a mut [T], F);

impl<T: Pod, F: Fn(T, T) -> T> Plan for ReduceSlice<'_, T, F> {
    fn write(&mut self, _: Butterfly, _: Step, letter: &mut Vec<u8>) -> Result<(), CodecError> {
        letter.extend_from_slice(bytemuck::cast_slice(self.0));
        Ok(())
    }

    fn read(&mut self, step: Step, peer_is_lower: bool, letter: &[u8]) -> Result<(), CodecError> {
        let theirs = letter.chunks_exact(size_of::<T>().max(1)).map(bytemuck::pod_read_unaligned);
        let pairs = self.0.iter_mut().zip(theirs);
        match (step.stage, peer_is_lower) {
            (Stage::Unfold, _) => pairs.for_each(|(ours, theirs)| *ours = theirs),
            (_, true) => pairs.for_each(|(ours, theirs)| *ours = self.1(theirs, *ours)),
            (_, false) => pairs.for_each(|(ours, theirs)| *ours = self.1(*ours, theirs)),
        }
        Ok(())
    }
}

/// Combines the values of the members before this one. A value that is needed twice is decoded
/// twice, so `T` need not be `Clone`.
struct Scan<T, F> {
    /// Of all the members heard of so far.
    total: Option<T>,
    /// Of those among them that come before this member and its folded neighbour.
    before: Option<T>,
    neighbour: Option<T>,
    f: F,
    /// As for [`Reduce`].
    is_unchecked: bool,
}

impl<T: Wire, F: Fn(T, T) -> T> Scan<T, F> {
    fn join(&self, first: Option<T>, second: Option<T>) -> Option<T> {
        first.into_iter().chain(second).reduce(&self.f)
    }
}

impl<T: Wire, F: Fn(T, T) -> T> Plan for Scan<T, F> {
    fn write(&mut self, _: Butterfly, step: Step, letter: &mut Vec<u8>) -> Result<(), CodecError> {
        let value = if step.stage == Stage::Unfold { &self.before } else { &self.total };
        encode(value, &mut self.is_unchecked, letter)
    }

    fn read(&mut self, step: Step, peer_is_lower: bool, letter: &[u8]) -> Result<(), CodecError> {
        let theirs = || codec::from_bytes::<Option<T>>(letter);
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
        conclude(w, value.expect("without a root, every member keeps a value"))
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
        conclude(w, self.reduce_to(w, Operation::Reduce, Some(root), value, f)?)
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
        let mut plan = Reduce::new(value, root, f);
        let exchange = Exchange::new(w, self, operation, root.unwrap_or(0) as u64).of::<T>();
        exchange.run(&mut plan).inspect_err(|error| codec::discard(plan.value.take(), error))?;
        Ok(plan.value)
    }

    /// As [`Worker::all_reduce_slice`].
    #[track_caller]
    pub fn all_reduce_slice<T: Pod>(
        &self,
        w: &Worker,
        values: &mut [T],
        f: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let exchange = Exchange::new(w, self, Operation::AllReduceSlice, values.len() as u64);
        exchange.of::<T>().run(&mut ReduceSlice(values, f))?;
        conclude(w, ())
    }

    /// As [`Worker::scan`].
    #[track_caller]
    pub fn scan<T: Wire>(&self, w: &Worker, value: T, f: impl Fn(T, T) -> T) -> Result<T> {
        let copy = codec::to_bytes(&value).and_then(|bytes| codec::from_bytes(&bytes));
        let copy = copy.map_err(|error| cannot_encode(w, type_name::<T>(), error));
        match self.scan_before(w, Operation::Scan, copy, &f) {
            Ok(Some(before)) => conclude(w, f(before, value)),
            Ok(None) => conclude(w, value),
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
        conclude(w, self.scan_before(w, Operation::ExclusiveScan, Ok(value), f)?)
    }

    #[track_caller]
    fn scan_before<T: Wire>(
        &self,
        w: &Worker,
        operation: Operation,
        value: Result<T>,
        f: impl Fn(T, T) -> T,
    ) -> Result<Option<T>> {
        let mut exchange = Exchange::new(w, self, operation, 0).of::<T>();
        let total = exchange.accept(value.map(Some));
        let mut plan = Scan { total, before: None, neighbour: None, f, is_unchecked: true };
        exchange.run(&mut plan).inspect_err(|error| codec::discard(plan.total.take(), error))?;
        let (before, neighbour) = (plan.before.take(), plan.neighbour.take());
        Ok(plan.join(before, neighbour))
    }
}
