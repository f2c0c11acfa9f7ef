//! Direct accesses to a region on another host, and the messages that carry them.
//!
//! ```text
//! request = [bytes to write] AccessRequest
//! answer  = [bytes read, or an integer's previous value] AnswerTrailer
//! ```

use bytemuck::{Pod, Zeroable};

use crate::memory::{AtomicOp, RegionId};
use crate::protocol::packet::{Envelope, Flags, split_trailer};

/// The most bytes of a buffer or an access that are copied into a message. For so few, a transfer's
/// further messages cost more than the copies that it saves.
pub(crate) const MAX_INLINE_BYTES: usize = 8 << 10;

/// What a direct access does.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Read,
    Write,
    Atomic(AtomicOp),
}

/// An access that the thread which polls at the owner's rank does at once.
#[derive(Clone, Copy)]
pub(crate) struct DirectAccess {
    pub operation: Operation,
    pub region: RegionId,
    /// The first byte, and the number of bytes.
    pub at: usize,
    pub len: usize,
    /// The token of the reply that awaits the answer.
    pub token: u32,
}

/// A [`DirectAccess`] in a message.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct AccessRequest {
    region: u64,
    at: usize,
    len: usize,
    operands: [u64; 2],
    token: u32,
    tag: u32,
    operation: u32,
    /// 1 if the bytes go in a transfer under `tag`.
    has_tag: u32,
}

impl AccessRequest {
    pub fn new(access: DirectAccess, tag: Option<u32>) -> Self {
        let DirectAccess { operation, region, at, len, token } = access;
        let (operation, operands) = match operation {
            Operation::Read => (0, [0; 2]),
            Operation::Write => (1, [0; 2]),
            Operation::Atomic(AtomicOp::FetchAdd(value)) => (2, [value, 0]),
            Operation::Atomic(AtomicOp::CompareSwap { expected, new }) => (3, [expected, new]),
        };
        let (region, has_tag, tag) = (region.to_bits(), tag.is_some().into(), tag.unwrap_or(0));
        Self { region, at, len, operands, token, tag, operation, has_tag }
    }

    /// Splits a request into its access, its tag and its bytes. Returns `None` if it is damaged.
    pub fn parse(payload: &[u8]) -> Option<(DirectAccess, Option<u32>, &[u8])> {
        let (request, bytes) = split_trailer::<Self>(payload)?;
        let Self { region, at, len, operands: [first, second], token, tag, .. } = request;
        let operation = match request.operation {
            0 => Operation::Read,
            1 => Operation::Write,
            2 => Operation::Atomic(AtomicOp::FetchAdd(first)),
            3 => Operation::Atomic(AtomicOp::CompareSwap { expected: first, new: second }),
            _ => return None,
        };
        let access =
            DirectAccess { operation, region: RegionId::from_bits(region), at, len, token };
        let tag = (request.has_tag != 0).then_some(tag);
        (tag.is_some() || len <= MAX_INLINE_BYTES).then_some((access, tag, bytes))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AnswerTrailer {
    token: u32,
    is_refused: u32,
}

/// The room that a vector needs besides a result, to be sent as an answer without growing.
pub(super) const ANSWER_EXTRA_BYTES: usize = size_of::<AnswerTrailer>() + Envelope::BYTES;

/// A request or an answer, ready to send.
pub(super) struct DirectMessage {
    pub envelope: Envelope,
    pub payload: Vec<u8>,
}

impl DirectMessage {
    /// Answers the access of the thread `to` to a region of the thread `owner`. `None` refuses it.
    pub fn answer(owner: usize, to: usize, token: u32, result: Option<Vec<u8>>) -> Self {
        let trailer = AnswerTrailer { token, is_refused: result.is_none().into() };
        let mut payload = result.unwrap_or_default();
        payload.reserve(ANSWER_EXTRA_BYTES);
        payload.extend_from_slice(bytemuck::bytes_of(&trailer));
        Self { envelope: Envelope::new(owner, to, Flags::ANSWER), payload }
    }
}

/// Splits an answer into its token and its result. Returns `None` if it is damaged.
pub(super) fn parse_answer(payload: &[u8]) -> Option<(u32, Option<&[u8]>)> {
    let (AnswerTrailer { token, is_refused }, result) = split_trailer(payload)?;
    Some((token, (is_refused == 0).then_some(result)))
}
