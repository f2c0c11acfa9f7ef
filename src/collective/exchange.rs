//! The rounds of a collective that moves parts from member to member.
//!
//! Each part is a record, which the butterfly relays to its target, or to all members. A small part's
//! bytes are in its record. A large part has only its length there, and then travels in pieces.
//!
//! ```text
//! message = [checksum:u64] record*
//! record  = source:u32 [target:u32] (length:u16 bytes | 0xffff length:u64)
//! ```

use smallvec::SmallVec;

use super::array::Array;
use super::channel::Channel;
use super::pipeline::{Work, move_pieces};
use super::rounds::{Algorithm, MAX_MESSAGE_BYTES, Rounds, max_small_bytes};
use crate::error::Result;
use crate::protocol::butterfly::{Butterfly, Stage, Step};
use crate::protocol::codec::{CodecError, take, take_array};

/// The length that marks a large part.
const LARGE: u16 = u16::MAX;
const _: () = assert!(MAX_MESSAGE_BYTES < LARGE as usize);

/// Some bytes for another member, or for all others if `target` is `None`.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub target: Option<usize>,
    pub bytes: &'a [u8],
}

/// A member's parts. Most collectives have one or two, which need no allocation then.
pub(super) type Parts<'a> = SmallVec<[Part<'a>; 2]>;

/// A part as the rounds carry it.
#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub source: usize,
    target: Option<usize>,
    pub len: usize,
    /// `None` if the part is large.
    pub bytes: Option<&'a [u8]>,
}

impl<'a> Record<'a> {
    #[inline]
    fn write(self, out: &mut Vec<u8>) {
        out.extend((self.source as u32).to_le_bytes());
        self.target.iter().for_each(|&target| out.extend((target as u32).to_le_bytes()));
        out.extend(self.bytes.map_or(LARGE, |bytes| bytes.len() as u16).to_le_bytes());
        out.extend_from_slice(self.bytes.unwrap_or(&(self.len as u64).to_le_bytes()));
    }

    #[inline]
    fn read(input: &mut &'a [u8], is_for_all: bool) -> Result<Self, CodecError> {
        let mut member = || take_array(input).map(|index| u32::from_le_bytes(index) as usize);
        let (source, target) = (member()?, (!is_for_all).then(member).transpose()?);
        let (len, bytes) = match u16::from_le_bytes(take_array(input)?) {
            LARGE => (u64::from_le_bytes(take_array(input)?) as usize, None),
            len => (len.into(), Some(take(input, len.into())?)),
        };
        Ok(Self { source, target, len, bytes })
    }
}

struct Exchange<'a> {
    channel: Channel<'a>,
    butterfly: Butterfly,
    own: &'a [Part<'a>],
    /// The records of other members that this one has yet to pass on.
    held: Vec<u8>,
    deliver: &'a mut dyn FnMut(Record<'_>),
    checksum: Option<u64>,
}

impl Algorithm for Exchange<'_> {
    fn write(
        &mut self,
        butterfly: Butterfly,
        step: Step,
        message: &mut Vec<u8>,
    ) -> Result<(), CodecError> {
        let (channel, is_for_all) = (self.channel, self.channel.operation.moves_to_all());
        self.checksum.iter().for_each(|checksum| message.extend(checksum.to_le_bytes()));
        for &part in self.own.iter().filter(|part| butterfly.sends_partial(step, part.target)) {
            let bytes = Some(part.bytes).filter(|_| !is_large(channel, part));
            let (source, Part { target, .. }) = (channel.team.index(), part);
            Record { source, target, len: part.bytes.len(), bytes }.write(message);
        }
        let (mut rest, mut kept) = (&self.held[..], Vec::new());
        while !rest.is_empty() {
            let record = Record::read(&mut rest, is_for_all)?;
            match record.target {
                Some(target) if !butterfly.forwards(step, target) => record.write(&mut kept),
                None if record.source == step.peer => {}
                _ => record.write(message),
            }
        }
        if !is_for_all {
            self.held = kept;
        }
        Ok(())
    }

    fn read(&mut self, step: Step, _: bool, mut message: &[u8]) -> Result<(), CodecError> {
        if let Some(checksum) = &mut self.checksum {
            let ours = if step.stage == Stage::Unfold { 0 } else { *checksum };
            *checksum = ours.wrapping_add(u64::from_le_bytes(take_array(&mut message)?));
        }
        while !message.is_empty() {
            let record = Record::read(&mut message, self.channel.operation.moves_to_all())?;
            let me = Some(self.channel.team.index());
            if record.target.is_none() || record.target == me {
                (self.deliver)(record);
            }
            if record.target != me && !self.butterfly.is_last(step) {
                record.write(&mut self.held);
            }
        }
        Ok(())
    }
}

/// Whether a part is left out of the rounds, and must be moved in pieces.
#[inline]
fn is_large(channel: Channel<'_>, part: Part<'_>) -> bool {
    part.bytes.len() > max_small_bytes(channel)
}

/// Runs the rounds, in which `own` leave and `deliver` gets the record of each part for this member.
/// Returns the wrapping sum of all members' checksums, if the collective has any.
pub(super) async fn exchange(
    rounds: &mut Rounds<'_>,
    own: &[Part<'_>],
    checksum: Option<u64>,
    deliver: &mut dyn FnMut(Record<'_>),
) -> Result<Option<u64>> {
    let channel = rounds.channel;
    let butterfly = Butterfly::new(channel.team.size(), channel.team.index());
    let mut exchange = Exchange { channel, butterfly, own, held: Vec::new(), deliver, checksum };
    rounds.run(&mut exchange).await.map(|()| exchange.checksum)
}

/// Sends those of `own` that the rounds have left out, and fills `arrays` with such parts of others.
pub(super) async fn move_large_parts<'a>(
    channel: Channel<'_>,
    own: &[Part<'a>],
    mut arrays: Vec<Array<'a>>,
    while_idle: &mut dyn FnMut(),
) -> Result<()> {
    for part in own.iter().filter(|&&part| is_large(channel, part)) {
        arrays.push(Array::new(Some(channel.team.index()), part.target, Some(part.bytes), None));
    }
    move_pieces(channel, &mut arrays, Work::Copy(while_idle)).await
}
