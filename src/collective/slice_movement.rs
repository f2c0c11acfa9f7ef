//! Collectives that copy parts of slices from member to member.
//!
//! A member knows only the lengths of the parts that it sends and receives. To check that all fit, it
//! adds a hash of each that it sends to a checksum, and takes away one for each that it expects. The
//! rounds sum the checksums, so all members see whether they cancel.

use std::hash::BuildHasher;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use foldhash::quality::FixedState;
use smallvec::SmallVec;

use super::array::{Array, Counts};
use super::channel::{Channel, block_on};
use super::exchange::{Part, Parts, Record, exchange, move_large_parts};
use super::operation::Operation;
use super::rounds::Rounds;
use super::team::Team;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::fresh_pages::prepare_to_fill;
use crate::worker::Worker;

/// How much of its own part a member copies at a time, while it waits for others.
const IDLE_COPY_BYTES: usize = 64 << 10;

/// Whom one side of a member's copies is for, or from.
#[derive(Clone, Copy)]
enum Peers<'a> {
    Nobody,
    /// The whole slice is for one member, or for all. It can only be from one.
    Whole(Option<usize>),
    /// The slice has a part for each member.
    Each(Counts<'a>),
}

impl<'a> Peers<'a> {
    /// Returns each peer of a slice of so many `bytes`, with the bytes of its part.
    fn parts(
        self,
        channel: Channel<'a>,
        bytes: usize,
        item_bytes: usize,
    ) -> Result<impl Iterator<Item = (Option<usize>, usize)>> {
        let (whole, lens) = match self {
            Self::Nobody => (None, None),
            Self::Whole(peer) => (Some((peer, bytes)), None),
            Self::Each(counts) => (None, Some(counts.divide(channel, bytes, item_bytes)?)),
        };
        Ok(whole.into_iter().chain((0..).map(Some).zip(lens.into_iter().flatten())))
    }
}

/// What one member copies.
#[derive(Default)]
struct Copies<'a> {
    /// The parts for other members.
    parts: Parts<'a>,
    /// The memory for the parts of other members, in the order of those sources.
    outputs: SmallVec<[(usize, &'a mut [u8]); 2]>,
    /// The part that stays with this member, and its memory.
    own: (&'a [u8], &'a mut [u8]),
}

impl<'a> Copies<'a> {
    fn new(
        channel: Channel<'_>,
        (targets, mut input): (Peers<'_>, &'a [u8]),
        (sources, mut output): (Peers<'_>, &'a mut [u8]),
        item_bytes: usize,
    ) -> Result<Self> {
        let (me, mut copies, mut own) = (channel.team.index(), Self::default(), &[][..]);
        for (target, len) in targets.parts(channel, input.len(), item_bytes)? {
            let bytes = input.split_off(..len).expect("the parts fill the slice");
            if target.is_none_or(|target| target == me) {
                own = bytes;
            }
            if target != Some(me) && channel.team.size() > 1 {
                copies.parts.push(Part { target, bytes });
            }
        }
        if !matches!(sources, Peers::Nobody) {
            prepare_to_fill(output);
        }
        for (source, len) in sources.parts(channel, output.len(), item_bytes)? {
            let bytes = output.split_off_mut(..len).expect("the parts fill the slice");
            match source.filter(|&source| source != me) {
                Some(source) => copies.outputs.push((source, bytes)),
                None if len == own.len() => copies.own = (own, bytes),
                None => return Err(count_mismatch(channel, me, [own.len(), len], item_bytes)),
            }
        }
        Ok(copies)
    }

    fn checksum(&self, channel: Channel<'_>) -> u64 {
        let (me, others) = (channel.team.index(), channel.team.size() as u64 - 1);
        let hash = |source, target, len| FixedState::default().hash_one((source, target, len));
        let sent = self.parts.iter().map(|&Part { target, bytes }| {
            hash(me, target, bytes.len()).wrapping_mul(target.map_or(others, |_| 1))
        });
        let target = Some(me).filter(|_| !channel.operation.moves_to_all());
        let expected = (self.outputs.iter())
            .map(|(source, bytes)| hash(*source, target, bytes.len()).wrapping_neg());
        sent.chain(expected).fold(0, u64::wrapping_add)
    }
}

/// Returns the error for a part of `source` whose bytes are not those that this member expects.
#[cold]
fn count_mismatch(
    channel: Channel<'_>,
    source: usize,
    bytes: [usize; 2],
    item_bytes: usize,
) -> Error {
    let [given, expected] = bytes.map(|bytes| bytes / item_bytes);
    let message = format!(
        "{} passed {} {given} items for {}, which expects {expected}. The lengths and counts of all \
         members must fit each other.",
        channel.w.shape().name(channel.team.member(source)),
        channel.operation.name(),
        channel.name(),
    );
    Error::new(ErrorKind::Mismatch, message)
}

/// Copies `input` to its targets, and fills `output` from its sources.
async fn copy_parts(
    mut rounds: Rounds<'_>,
    input: (Peers<'_>, &[u8]),
    output: (Peers<'_>, &mut [u8]),
    item_bytes: usize,
) -> Result<()> {
    let (channel, me) = (rounds.channel, Some(rounds.channel.team.index()));
    let copies = rounds.unwrap_input(Copies::new(channel, input, output, item_bytes));
    let (checksum, Copies { parts, mut outputs, own }) = (copies.checksum(channel), copies);
    let (mut arrays, mut mismatch) = (Vec::new(), Ok(()));
    let target = me.filter(|_| !channel.operation.moves_to_all());
    let deliver = &mut |Record { source, len, bytes, .. }: Record<'_>| {
        let at = outputs.binary_search_by_key(&source, |&(source, _)| source);
        let output = std::mem::take(&mut outputs[at.expect("the members agree on the root")].1);
        match bytes {
            _ if len != output.len() => {
                mismatch = Err(count_mismatch(channel, source, [len, output.len()], item_bytes));
            }
            Some(bytes) => output.copy_from_slice(bytes),
            None => arrays.push(Array::new(Some(source), target, None, Some(output))),
        }
    };
    if exchange(&mut rounds, &parts, Some(checksum), deliver).await? != Some(0) {
        // The members that have found a wrong length tell the others.
        let mut rounds = Rounds::new(channel, 0);
        rounds.unwrap_input(mismatch);
        return rounds.run(&mut ()).await;
    }
    mismatch?;
    let (mut from, mut into) = own;
    let copy_some = &mut || {
        let len = from.len().min(IDLE_COPY_BYTES);
        if let Some((from, into)) = from.split_off(..len).zip(into.split_off_mut(..len)) {
            into.copy_from_slice(from);
        }
    };
    move_large_parts(channel, &parts, arrays, copy_some).await?;
    into.copy_from_slice(from);
    Ok(())
}

/// As `copy_parts`, for items of a type on which the members must agree.
fn copy_items<T: Pod>(
    channel: Channel<'_>,
    root: usize,
    (targets, input): (Peers<'_>, &[T]),
    (sources, output): (Peers<'_>, &mut [T]),
) -> impl Future<Output = Result<()>> {
    let rounds = Rounds::new(channel, root as u64).with_type::<T>();
    let (input, output) = ((targets, cast_slice(input)), (sources, cast_slice_mut(output)));
    copy_parts(rounds, input, output, size_of::<T>())
}

/// The peers of an array that only the root has.
fn each_at_root<'a>(channel: Channel<'_>, root: usize, counts: Counts<'a>) -> Peers<'a> {
    if channel.team.index() == root { Peers::Each(counts) } else { Peers::Nobody }
}

pub(super) fn broadcast<T: Pod>(
    channel: Channel<'_>,
    root: usize,
    values: &mut [T],
) -> impl Future<Output = Result<()>> {
    let (input, output) = if channel.team.index() == root {
        ((Peers::Whole(None), &*values), (Peers::Nobody, &mut [][..]))
    } else {
        ((Peers::Nobody, &[][..]), (Peers::Whole(Some(root)), values))
    };
    copy_items(channel, root, input, output)
}

pub(super) fn gather<T: Pod>(
    channel: Channel<'_>,
    root: usize,
    part: &[T],
    (all, counts): (&mut [T], Counts<'_>),
) -> impl Future<Output = Result<()>> {
    let sources = each_at_root(channel, root, counts);
    copy_items(channel, root, (Peers::Whole(Some(root)), part), (sources, all))
}

pub(super) fn all_gather<T: Pod>(
    channel: Channel<'_>,
    part: &[T],
    (all, counts): (&mut [T], Counts<'_>),
) -> impl Future<Output = Result<()>> {
    copy_items(channel, 0, (Peers::Whole(None), part), (Peers::Each(counts), all))
}

pub(super) fn scatter<T: Pod>(
    channel: Channel<'_>,
    root: usize,
    (all, counts): (&[T], Counts<'_>),
    part: &mut [T],
) -> impl Future<Output = Result<()>> {
    let targets = each_at_root(channel, root, counts);
    copy_items(channel, root, (targets, all), (Peers::Whole(Some(root)), part))
}

pub(super) fn all_to_all<T: Pod>(
    channel: Channel<'_>,
    (input, input_counts): (&[T], Counts<'_>),
    (output, output_counts): (&mut [T], Counts<'_>),
) -> impl Future<Output = Result<()>> {
    copy_items(channel, 0, (Peers::Each(input_counts), input), (Peers::Each(output_counts), output))
}

impl Team {
    /// As [`Worker::broadcast_slice`].
    #[track_caller]
    pub fn broadcast_slice<T: Pod>(&self, w: &Worker, root: usize, values: &mut [T]) -> Result<()> {
        self.member(root);
        block_on(w, self, Operation::BroadcastSlice, |channel| broadcast(channel, root, values))
    }

    /// As [`Worker::gather_slice`].
    #[track_caller]
    pub fn gather_slice<T: Pod>(
        &self,
        w: &Worker,
        root: usize,
        part: &[T],
        all: &mut [T],
    ) -> Result<()> {
        self.member(root);
        let all = (all, Counts::Equal);
        block_on(w, self, Operation::GatherSlice, |channel| gather(channel, root, part, all))
    }

    /// As [`Worker::gather_uneven`].
    #[track_caller]
    pub fn gather_uneven<T: Pod>(
        &self,
        w: &Worker,
        root: usize,
        part: &[T],
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.member(root);
        let all = (all, Counts::Uneven(counts));
        block_on(w, self, Operation::GatherUneven, |channel| gather(channel, root, part, all))
    }

    /// As [`Worker::all_gather_slice`].
    #[track_caller]
    pub fn all_gather_slice<T: Pod>(&self, w: &Worker, part: &[T], all: &mut [T]) -> Result<()> {
        let all = (all, Counts::Equal);
        block_on(w, self, Operation::AllGatherSlice, |channel| all_gather(channel, part, all))
    }

    /// As [`Worker::all_gather_uneven`].
    #[track_caller]
    pub fn all_gather_uneven<T: Pod>(
        &self,
        w: &Worker,
        part: &[T],
        all: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let all = (all, Counts::Uneven(counts));
        block_on(w, self, Operation::AllGatherUneven, |channel| all_gather(channel, part, all))
    }

    /// As [`Worker::scatter_slice`].
    #[track_caller]
    pub fn scatter_slice<T: Pod>(
        &self,
        w: &Worker,
        root: usize,
        all: &[T],
        part: &mut [T],
    ) -> Result<()> {
        self.member(root);
        let all = (all, Counts::Equal);
        block_on(w, self, Operation::ScatterSlice, |channel| scatter(channel, root, all, part))
    }

    /// As [`Worker::scatter_uneven`].
    #[track_caller]
    pub fn scatter_uneven<T: Pod>(
        &self,
        w: &Worker,
        root: usize,
        all: &[T],
        counts: &[usize],
        part: &mut [T],
    ) -> Result<()> {
        self.member(root);
        let all = (all, Counts::Uneven(counts));
        block_on(w, self, Operation::ScatterUneven, |channel| scatter(channel, root, all, part))
    }

    /// As [`Worker::all_to_all_slice`].
    #[track_caller]
    pub fn all_to_all_slice<T: Pod>(
        &self,
        w: &Worker,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let (input, output) = ((input, Counts::Equal), (output, Counts::Equal));
        block_on(w, self, Operation::AllToAllSlice, |channel| all_to_all(channel, input, output))
    }

    /// As [`Worker::all_to_all_uneven`].
    #[track_caller]
    pub fn all_to_all_uneven<T: Pod>(
        &self,
        w: &Worker,
        input: &[T],
        input_counts: &[usize],
        output: &mut [T],
        output_counts: &[usize],
    ) -> Result<()> {
        let input = (input, Counts::Uneven(input_counts));
        let output = (output, Counts::Uneven(output_counts));
        block_on(w, self, Operation::AllToAllUneven, |channel| all_to_all(channel, input, output))
    }
}
