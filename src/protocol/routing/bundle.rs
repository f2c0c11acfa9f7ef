//! Bundles: what the threads of one stripe have for one target.
//!
//! ```text
//! bundle = item*
//! item   = sender:u8 count:u8 length:u16 call*            calls to the last key; count is above 0
//!        | sender:u8 0 length:u16 flags:u8 zeros bytes    a packet, whose bytes start a word
//!        | 0 0 0xffff key:u64                             the handler and state of the calls behind it
//! ```
//!
//! A sender is named by its position in the stripe.

use super::record::Header;
use crate::protocol::packet::Flags;

const ITEM_HEADER_BYTES: usize = 4;
const KEY_HEADER: [u8; ITEM_HEADER_BYTES] = [0, 0, 0xff, 0xff];
/// The most that an item adds to a bundle besides its calls or bytes: a key, or padding.
pub(super) const MAX_ITEM_OVERHEAD: usize = 2 * ITEM_HEADER_BYTES + size_of::<u64>();

/// What one sender has in a bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Item<'a> {
    /// The parts of a run.
    Calls {
        key: u64,
        count: u8,
        calls: &'a [u8],
    },
    Packet {
        flags: Flags,
        bytes: &'a [u8],
    },
}

/// How far a bundle has been read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    offset: usize,
    key: u64,
}

impl Cursor {
    #[inline]
    pub fn is_at_end(self, body: &[u8]) -> bool {
        self.offset == body.len()
    }

    /// Reads the next item, with its sender. Returns `None` at the end, or if it is cut short.
    #[inline]
    pub fn next<'a>(&mut self, body: &'a [u8]) -> Option<(u8, Item<'a>)> {
        let (mut header, mut rest) = body.get(self.offset..)?.split_first_chunk()?;
        if *header == KEY_HEADER {
            let key;
            (key, rest) = rest.split_first_chunk()?;
            self.key = u64::from_le_bytes(*key);
            (header, rest) = rest.split_first_chunk()?;
        }
        let [sender, count, low, high] = *header;
        let (mut start, len) = (body.len() - rest.len(), u16::from_le_bytes([low, high]).into());
        let item = if count > 0 {
            Item::Calls { key: self.key, count, calls: rest.get(..len)? }
        } else {
            start = (start + 1).next_multiple_of(8);
            Item::Packet { flags: Flags(*rest.first()?), bytes: body.get(start..start + len)? }
        };
        self.offset = start + len;
        Some((sender, item))
    }
}

#[inline]
pub(super) fn write_key(record: &mut Vec<u8>, key: u64) {
    record.extend_from_slice(&KEY_HEADER);
    record.extend_from_slice(&key.to_le_bytes());
}

/// Begins an item of calls, and returns where they start, for [`close_calls`].
#[inline]
pub(super) fn open_calls(record: &mut Vec<u8>, sender: u8) -> usize {
    record.extend_from_slice(&[sender, 0, 0, 0]);
    record.len()
}

/// Fills in the header of the item whose `count` calls reach from `start` to the end.
#[inline]
pub(super) fn close_calls(record: &mut [u8], start: usize, count: u8) {
    let [low, high] = ((record.len() - start) as u16).to_le_bytes();
    record[start - 3..start].copy_from_slice(&[count, low, high]);
}

pub(super) fn write_packet(record: &mut Vec<u8>, sender: u8, flags: Flags, bytes: &[u8]) {
    const { assert!(Header::BYTES.is_multiple_of(8)) };
    let [low, high] = (bytes.len() as u16).to_le_bytes();
    record.extend_from_slice(&[sender, 0, low, high, flags.0]);
    record.resize(record.len().next_multiple_of(8), 0);
    record.extend_from_slice(bytes);
}
