//! The caller's memory in a collective on slices, as bytes.

use std::ops::Range;

use bytemuck::Pod;

use super::channel::Channel;
use crate::error::Result;
use crate::protocol::pieces::Flow;
use crate::worker::{Context, Worker};

/// A function that combines a peer's items into this member's. Its flag is true if the peer's come first.
pub(super) type Combine<'a> = dyn Fn(&mut [u8], &[u8], bool) + 'a;

/// Makes a [`Combine`] that applies `f` to each pair of items. Neither side need be aligned.
///
/// `f` runs under the rules for a handler, since it may be called while a packet is being read.
pub(super) fn combine_items<T: Pod>(
    w: &Worker,
    f: impl Fn(T, T) -> T,
) -> impl Fn(&mut [u8], &[u8], bool) {
    // As a function of its own, it tells the compiler that the two do not overlap.
    #[inline(never)]
    fn apply<T: Pod>(ours: &mut [u8], theirs: &[u8], f: impl Fn(T, T) -> T) {
        let size = size_of::<T>().max(1);
        for (ours, theirs) in ours.chunks_exact_mut(size).zip(theirs.chunks_exact(size)) {
            let item = f(bytemuck::pod_read_unaligned(ours), bytemuck::pod_read_unaligned(theirs));
            ours.copy_from_slice(bytemuck::bytes_of(&item));
        }
    }
    move |ours, theirs, are_theirs_first| {
        w.within(Context::Handler, w.id(), || match are_theirs_first {
            true => apply(ours, theirs, |ours, theirs| f(theirs, ours)),
            false => apply(ours, theirs, &f),
        })
    }
}

/// This member's memory for one flow. With an output and no input, it works in place.
pub(super) struct Array<'a> {
    pub flow: Flow,
    input: Option<&'a [u8]>,
    output: Option<&'a mut [u8]>,
}

/// The state of a range of an array, in a reduction. It is `None` until something is combined into the
/// range. The vector holds the partial result, unless the array has an output for that.
pub(super) type Partial = Option<Vec<u8>>;

impl<'a> Array<'a> {
    pub fn new(
        source: Option<usize>,
        target: Option<usize>,
        input: Option<&'a [u8]>,
        output: Option<&'a mut [u8]>,
    ) -> Self {
        let bytes = input.or(output.as_deref()).map_or(0, <[u8]>::len);
        Self { flow: Flow { source, target, bytes }, input, output }
    }

    /// Returns what this member has of a range so far.
    pub fn read<'b>(&'b self, range: Range<usize>, partial: &'b Partial) -> &'b [u8] {
        match (partial, self.input, self.output.as_deref()) {
            (None, Some(input), _) => &input[range],
            (_, _, Some(output)) => &output[range],
            (scratch, ..) => scratch.as_deref().expect("an array has an input or an output"),
        }
    }

    /// As `read`, for combining into it. The first time, that copies the input.
    pub fn update<'b>(
        &'b mut self,
        w: &Worker,
        range: Range<usize>,
        partial: &'b mut Partial,
    ) -> &'b mut [u8] {
        let input = self.input.filter(|_| partial.is_none()).map(|input| &input[range.clone()]);
        let Some(output) = self.output.as_deref_mut().map(|output| &mut output[range]) else {
            let scratch = partial.get_or_insert_with(|| w.spare_vector());
            scratch.extend_from_slice(input.unwrap_or_default());
            return scratch;
        };
        input.inspect(|input| output.copy_from_slice(input));
        partial.get_or_insert_default();
        output
    }

    /// Stores the final bytes of a range.
    pub fn write(&mut self, range: Range<usize>, bytes: &[u8], partial: &mut Partial) {
        self.output.as_deref_mut().expect("only a target receives")[range].copy_from_slice(bytes);
        partial.get_or_insert_default();
    }
}

/// How an array is divided among the members, in their order.
#[derive(Clone, Copy)]
pub(super) enum Counts<'a> {
    Equal,
    /// The number of items of each.
    Uneven(&'a [usize]),
}

impl Counts<'_> {
    /// Returns the bytes of each member's part of an array of so many `bytes`.
    pub fn divide(
        self,
        channel: Channel<'_>,
        bytes: usize,
        item_bytes: usize,
    ) -> Result<impl Iterator<Item = usize>> {
        let (members, name) = (channel.team.size(), channel.operation.name());
        let items = bytes / item_bytes.max(1);
        let total = |counts: &[usize]| counts.iter().map(|&count| count as u128).sum::<u128>();
        match self {
            Self::Equal if !items.is_multiple_of(members) => {
                Err(channel.usage_error(format_args!(
                    "passed {name} an array of {items} items, which {members} members cannot share \
                 equally. Give each a count, with the uneven form."
                )))
            }
            Self::Uneven(counts) if counts.len() != members => {
                Err(channel.usage_error(format_args!(
                    "passed {} counts to {name}, which needs one for each of {members}",
                    counts.len()
                )))
            }
            Self::Uneven(counts) if item_bytes > 0 && total(counts) != items as u128 => {
                Err(channel.usage_error(format_args!(
                    "passed {name} counts that add up to {}, for an array of {items} items",
                    total(counts)
                )))
            }
            _ => Ok((0..members).map(move |member| match self {
                Self::Equal => bytes / members,
                Self::Uneven(counts) => counts[member] * item_bytes,
            })),
        }
    }
}
