//! Collectives that move values. A value is encoded once, unless it stays with its member or is a
//! vector of numbers. Such a vector is sent from its own memory, and received into its new one.

use std::any::type_name;
use std::mem;

use smallvec::{SmallVec, smallvec};

use super::array::Array;
use super::channel::{Channel, block_on};
use super::exchange::{Part, Parts, Record, exchange, move_large_parts};
use super::operation::Operation;
use super::rounds::Rounds;
use super::team::Team;
use crate::call::{Wire, cannot_decode, cannot_encode};
use crate::error::Result;
use crate::protocol::codec::{self, CodecError, numbers};
use crate::sys::fresh_pages::prepare_to_fill;
use crate::worker::Worker;

/// A value that has come from another member, or the memory that it is still to come into.
enum Incoming<T> {
    Complete(Result<T, CodecError>),
    Numbers(T),
    Encoded(Vec<u8>),
}

impl<T: Wire> Incoming<T> {
    fn new(Record { len, bytes, .. }: Record<'_>) -> Self {
        match bytes {
            Some(bytes) => Self::Complete(
                numbers::from_bytes(bytes).map_or_else(|| codec::from_bytes(bytes), Ok),
            ),
            None => numbers::zeroed(len).map_or_else(|| Self::Encoded(vec![0; len]), Self::Numbers),
        }
    }

    /// The memory that pieces must fill.
    fn memory(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Complete(_) => None,
            Self::Numbers(value) => numbers::bytes_of_mut(value),
            Self::Encoded(bytes) => Some(bytes),
        }
    }

    fn finish(self) -> Result<T, CodecError> {
        match self {
            Self::Complete(value) => value,
            Self::Numbers(value) => Ok(value),
            Self::Encoded(bytes) => codec::from_bytes(&bytes),
        }
    }
}

/// Adds a part for each value. Unless they are vectors of numbers, they are written to `encoded`, and
/// checked to decode while an error can still reach every member.
fn pack<'a, T: Wire>(
    w: &Worker,
    values: impl Iterator<Item = &'a (Option<usize>, T)> + Clone,
    encoded: &'a mut Vec<u8>,
    parts: &mut Parts<'a>,
) -> Result<()> {
    let mut ends = SmallVec::<[usize; 2]>::new();
    for (_, value) in values.clone() {
        if numbers::bytes_of(value).is_none() {
            codec::encode_checked(value, encoded)
                .map_err(|error| cannot_encode(w, type_name::<T>(), error))?;
        }
        ends.push(encoded.len());
    }
    let mut start = 0;
    for ((target, value), end) in values.zip(ends) {
        let range = mem::replace(&mut start, end)..end;
        parts.push(Part {
            target: *target,
            bytes: numbers::bytes_of(value).unwrap_or(&encoded[range]),
        });
    }
    Ok(())
}

/// Values, each with its target, or `None` for all members. Most collectives have one, which needs no
/// allocation then.
type Addressed<T> = SmallVec<[(Option<usize>, T); 1]>;

/// Moves each value to its target. Returns the values for this member, in the order of their sources.
async fn move_values<T: Wire>(
    channel: Channel<'_>,
    root: usize,
    values: Result<Addressed<T>>,
) -> Result<SmallVec<[T; 1]>> {
    let (w, me) = (channel.w, channel.team.index());
    let mut rounds = Rounds::new(channel, root as u64).with_type::<T>();
    let values = rounds.unwrap_input(values);
    let mut incoming = SmallVec::new();
    if let Err(error) = transfer(&mut rounds, &values, &mut incoming).await {
        codec::discard(values, &error);
        return Err(error);
    }
    if let Some((_, own)) = values.into_iter().find(|(to, _)| to.is_none_or(|to| to == me)) {
        incoming.push((me, Incoming::Complete(Ok(own))));
    }
    incoming.sort_unstable_by_key(|&(source, _)| source);
    let mut values = SmallVec::with_capacity(incoming.len());
    for (_, value) in incoming {
        values.push(value.finish().map_err(|error| cannot_decode(w, type_name::<T>(), error))?);
    }
    Ok(values)
}

/// Sends the values that are for other members, and receives theirs into `incoming`, with their sources.
async fn transfer<T: Wire>(
    rounds: &mut Rounds<'_>,
    values: &[(Option<usize>, T)],
    incoming: &mut SmallVec<[(usize, Incoming<T>); 2]>,
) -> Result<()> {
    let (channel, me) = (rounds.channel, Some(rounds.channel.team.index()));
    let leaving = values.iter().filter(|&&(target, _)| target != me && channel.team.size() > 1);
    let (mut encoded, mut parts) = (channel.w.spare_vector(), SmallVec::new());
    rounds.unwrap_input(pack(channel.w, leaving, &mut encoded, &mut parts));
    let deliver = &mut |record: Record<'_>| incoming.push((record.source, Incoming::new(record)));
    exchange(rounds, &parts, None, deliver).await?;

    let (mut arrays, target) = (Vec::new(), me.filter(|_| !channel.operation.moves_to_all()));
    for (source, value) in incoming {
        if let Some(bytes) = value.memory() {
            prepare_to_fill(bytes);
            arrays.push(Array::new(Some(*source), target, None, Some(bytes)));
        }
    }
    move_large_parts(channel, &parts, arrays, &mut || ()).await?;
    drop(parts);
    channel.w.recycle(encoded);
    Ok(())
}

/// Addresses `values`, which must hold one for each member.
fn one_for_each<T>(channel: Channel<'_>, values: Vec<T>) -> Result<Addressed<T>> {
    let (len, name, members) = (values.len(), channel.operation.name(), channel.team.size());
    if len != members {
        let what =
            format_args!("passed {len} values to {name}, which needs one for each of {members}");
        return Err(channel.usage_error(what));
    }
    Ok((0..).map(Some).zip(values).collect())
}

pub(super) async fn broadcast<T: Wire>(
    channel: Channel<'_>,
    root: usize,
    value: Option<T>,
) -> Result<T> {
    let values = match value {
        _ if channel.team.index() != root => Ok(SmallVec::new()),
        Some(value) => Ok(smallvec![(None, value)]),
        None => {
            Err(channel.usage_error(format_args!("is the root of a broadcast, but passed None")))
        }
    };
    Ok(move_values(channel, root, values).await?.pop().expect("the root's value reaches all"))
}

pub(super) async fn gather<T: Wire>(
    channel: Channel<'_>,
    root: usize,
    value: T,
) -> Result<Option<Vec<T>>> {
    let values = move_values(channel, root, Ok(smallvec![(Some(root), value)])).await?;
    Ok((channel.team.index() == root).then(|| values.into_vec()))
}

pub(super) async fn all_gather<T: Wire>(channel: Channel<'_>, value: T) -> Result<Vec<T>> {
    move_values(channel, 0, Ok(smallvec![(None, value)])).await.map(SmallVec::into_vec)
}

pub(super) async fn scatter<T: Wire>(
    channel: Channel<'_>,
    root: usize,
    values: Option<Vec<T>>,
) -> Result<T> {
    let is_root = channel.team.index() == root;
    let values = if is_root {
        one_for_each(channel, values.unwrap_or_default())
    } else {
        Ok(SmallVec::new())
    };
    Ok(move_values(channel, root, values).await?.pop().expect("each member gets a value"))
}

pub(super) async fn all_to_all<T: Wire>(channel: Channel<'_>, values: Vec<T>) -> Result<Vec<T>> {
    move_values(channel, 0, one_for_each(channel, values)).await.map(SmallVec::into_vec)
}

impl Team {
    /// As [`Worker::broadcast`].
    #[track_caller]
    pub fn broadcast<T: Wire>(&self, w: &Worker, root: usize, value: Option<T>) -> Result<T> {
        self.member(root);
        block_on(w, self, Operation::Broadcast, |channel| broadcast(channel, root, value))
    }

    /// As [`Worker::gather`].
    #[track_caller]
    pub fn gather<T: Wire>(&self, w: &Worker, root: usize, value: T) -> Result<Option<Vec<T>>> {
        self.member(root);
        block_on(w, self, Operation::Gather, |channel| gather(channel, root, value))
    }

    /// As [`Worker::all_gather`].
    #[track_caller]
    pub fn all_gather<T: Wire>(&self, w: &Worker, value: T) -> Result<Vec<T>> {
        block_on(w, self, Operation::AllGather, |channel| all_gather(channel, value))
    }

    /// As [`Worker::scatter`].
    #[track_caller]
    pub fn scatter<T: Wire>(&self, w: &Worker, root: usize, values: Option<Vec<T>>) -> Result<T> {
        self.member(root);
        block_on(w, self, Operation::Scatter, |channel| scatter(channel, root, values))
    }

    /// As [`Worker::all_to_all`].
    #[track_caller]
    pub fn all_to_all<T: Wire>(&self, w: &Worker, values: Vec<T>) -> Result<Vec<T>> {
        block_on(w, self, Operation::AllToAll, |channel| all_to_all(channel, values))
    }
}
