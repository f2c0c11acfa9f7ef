//! The bodies of the records that a thread gives to a gateway.
//!
//! ```text
//! batch  = count:u32 tag* frame        a tag for each call of the frame, in order
//! tag    = slot:u16 start:u16          the call's target, and its offset in the frame
//! packet = slot:u16 flags:u8 bytes
//! ```
//!
//! The tags let a gateway find the calls' ends without decoding them.

use crate::protocol::packet::Flags;

/// What a batch knows of one call.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, packed)]
pub(crate) struct Tag {
    pub slot: u16,
    pub start: u16,
}

pub(crate) fn write_batch(body: &mut Vec<u8>, tags: &[Tag], frame: &[u8]) {
    body.extend_from_slice(&(tags.len() as u32).to_le_bytes());
    body.extend_from_slice(bytemuck::cast_slice(tags));
    body.extend_from_slice(frame);
}

/// Returns a batch's tags and its frame.
pub(crate) fn read_batch(body: &[u8]) -> Option<(&[Tag], &[u8])> {
    let (count, rest) = body.split_first_chunk()?;
    let (tags, frame) =
        rest.split_at_checked(size_of::<Tag>() * u32::from_le_bytes(*count) as usize)?;
    Some((bytemuck::cast_slice(tags), frame))
}

pub(crate) fn write_packet(body: &mut Vec<u8>, slot: u16, flags: Flags, bytes: &[u8]) {
    body.extend_from_slice(&slot.to_le_bytes());
    body.push(flags.0);
    body.extend_from_slice(bytes);
}

/// Returns a packet's target, its flags and its bytes.
pub(crate) fn read_packet(body: &[u8]) -> Option<(u16, Flags, &[u8])> {
    let (&[low, high, flags], bytes) = body.split_first_chunk()?;
    Some((u16::from_le_bytes([low, high]), Flags(flags), bytes))
}
