//! Collectives that combine slices item by item. Small ones do so in the rounds, and large ones in
//! pieces. Both combine in the butterfly's order, so a result does not depend on the length.

use std::hash::BuildHasher;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use foldhash::quality::FixedState;
use smallvec::SmallVec;

use super::array::{Array, Combine, Counts, Partial, combine_items};
use super::channel::{Channel, block_on};
use super::operation::Operation;
use super::pipeline::{Work, move_pieces};
use super::rounds::{Algorithm, Rounds, max_small_bytes};
use super::team::Team;
use crate::error::Result;
use crate::protocol::butterfly::{Butterfly, Stage, Step};
use crate::protocol::codec::{CodecError, take};
use crate::worker::Worker;

/// The algorithm that sends each array whole, as far as its target.
struct ReduceWhole<'a, 'b> {
    w: &'a Worker,
    butterfly: Butterfly,
    arrays: &'a mut [Array<'b>],
    /// The state of each array.
    partials: &'a mut [Partial],
    combine: &'a Combine<'a>,
}

impl Algorithm for ReduceWhole<'_, '_> {
    fn write(&mut self, _: Butterfly, step: Step, message: &mut Vec<u8>) -> Result<(), CodecError> {
        for (array, partial) in self.arrays.iter().zip(&*self.partials) {
            if self.butterfly.sends_partial(step, array.flow.target) {
                message.extend_from_slice(array.read(0..array.flow.bytes, partial));
            }
        }
        Ok(())
    }

    fn read(
        &mut self,
        step: Step,
        peer_is_lower: bool,
        mut message: &[u8],
    ) -> Result<(), CodecError> {
        for (array, partial) in self.arrays.iter_mut().zip(&mut *self.partials) {
            if self.butterfly.receives_partial(step, array.flow.target) {
                let (whole, theirs) = (0..array.flow.bytes, take(&mut message, array.flow.bytes)?);
                match step.stage {
                    Stage::Unfold => array.write(whole, theirs, partial),
                    _ => {
                        (self.combine)(array.update(self.w, whole, partial), theirs, peer_is_lower)
                    }
                }
            }
        }
        Ok(())
    }
}

/// Combines all members' `arrays`, each at its flow's target.
async fn combine_arrays(
    rounds: &mut Rounds<'_>,
    arrays: &mut [Array<'_>],
    combine: &Combine<'_>,
    item_bytes: usize,
) -> Result<()> {
    let channel @ Channel { w, team, .. } = rounds.channel;
    let bytes: usize = arrays.iter().map(|array| array.flow.bytes).sum();
    if team.size() == 1 {
        rounds.run(&mut ()).await?;
        arrays.iter_mut().for_each(|array| _ = array.update(w, 0..bytes, &mut None));
        return Ok(());
    }
    if bytes > arrays.len() * max_small_bytes(channel) {
        rounds.run(&mut ()).await?;
        return move_pieces(channel, arrays, Work::Combine(combine, item_bytes)).await;
    }
    let butterfly = Butterfly::new(team.size(), team.index());
    let partials = &mut SmallVec::<[Partial; 2]>::from_elem(None, arrays.len());
    rounds.run(&mut ReduceWhole { w, butterfly, arrays, partials, combine }).await?;
    partials.drain(..).flatten().for_each(|scratch| w.recycle(scratch));
    Ok(())
}

/// Combines `values` in place at `root`, or at all members.
pub(super) async fn reduce<T: Pod>(
    channel: Channel<'_>,
    root: Option<usize>,
    values: &mut [T],
    f: impl Fn(T, T) -> T,
) -> Result<()> {
    let rounds = Rounds::new(channel, root.unwrap_or(0) as u64).with_type::<T>();
    let (mut rounds, bytes) = (rounds.with_length(values.len() as u64), cast_slice_mut(values));
    let array = match root.is_none_or(|root| root == channel.team.index()) {
        true => Array::new(None, root, None, Some(bytes)),
        false => Array::new(None, root, Some(bytes), None),
    };
    combine_arrays(&mut rounds, &mut [array], &combine_items(channel.w, f), size_of::<T>()).await
}

pub(super) async fn reduce_scatter<T: Pod>(
    channel: Channel<'_>,
    (values, counts): (&[T], Counts<'_>),
    part: &mut [T],
    f: impl Fn(T, T) -> T,
) -> Result<()> {
    let length = match counts {
        Counts::Equal => values.len() as u64,
        Counts::Uneven(counts) => FixedState::default().hash_one(counts),
    };
    let mut rounds = Rounds::new(channel, 0).with_type::<T>().with_length(length);
    let arrays = divide(channel, cast_slice(values), counts, cast_slice_mut(part), size_of::<T>());
    let mut arrays = rounds.unwrap_input(arrays);
    combine_arrays(&mut rounds, &mut arrays, &combine_items(channel.w, f), size_of::<T>()).await
}

/// Returns an array for each member's part of `input`. This member's has `output`.
fn divide<'a>(
    channel: Channel<'_>,
    mut input: &'a [u8],
    counts: Counts<'_>,
    output: &'a mut [u8],
    item_bytes: usize,
) -> Result<Vec<Array<'a>>> {
    let mut output = Some(output);
    let lens = counts.divide(channel, input.len(), item_bytes)?;
    let array = |(member, len)| match output.take_if(|_| member == channel.team.index()) {
        Some(output) if output.len() != len => Err(channel.usage_error(format_args!(
            "passed {} room for {} items, but its part has {}",
            channel.operation.name(),
            output.len() / item_bytes,
            len / item_bytes,
        ))),
        output => Ok(Array::new(None, Some(member), input.split_off(..len), output)),
    };
    lens.enumerate().map(array).collect()
}

impl Team {
    /// As [`Worker::all_reduce_slice`].
    #[track_caller]
    pub fn all_reduce_slice<T: Pod>(
        &self,
        w: &Worker,
        values: &mut [T],
        f: impl Fn(T, T) -> T,
    ) -> Result<()> {
        block_on(w, self, Operation::AllReduceSlice, |channel| reduce(channel, None, values, f))
    }

    /// As [`Worker::reduce_slice`].
    #[track_caller]
    pub fn reduce_slice<T: Pod>(
        &self,
        w: &Worker,
        root: usize,
        values: &mut [T],
        f: impl Fn(T, T) -> T,
    ) -> Result<()> {
        self.member(root);
        block_on(w, self, Operation::ReduceSlice, |channel| reduce(channel, Some(root), values, f))
    }

    /// As [`Worker::reduce_scatter_slice`].
    #[track_caller]
    pub fn reduce_scatter_slice<T: Pod>(
        &self,
        w: &Worker,
        values: &[T],
        part: &mut [T],
        f: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let (operation, values) = (Operation::ReduceScatterSlice, (values, Counts::Equal));
        block_on(w, self, operation, |channel| reduce_scatter(channel, values, part, f))
    }

    /// As [`Worker::reduce_scatter_uneven`].
    #[track_caller]
    pub fn reduce_scatter_uneven<T: Pod>(
        &self,
        w: &Worker,
        values: &[T],
        counts: &[usize],
        part: &mut [T],
        f: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let (operation, values) =
            (Operation::ReduceScatterUneven, (values, Counts::Uneven(counts)));
        block_on(w, self, operation, |channel| reduce_scatter(channel, values, part, f))
    }
}
