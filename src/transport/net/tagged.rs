//! Transfers on a network that matches sends with receives, as MPI does.
//!
//! The rank that begins a transfer picks a tag, starts its own half, and tells the peer in a message.
//! The peer must always start the other half, if only to discard the bytes.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use futures_channel::oneshot;
use slab::Slab;

use super::access::DirectMessage;
use super::demux::Demux;
use crate::memory::{Block, HeldAccess};
use crate::platform::random::HashMap;
use crate::sys::sync::lock;

/// The operation of a network that matches sends with receives.
pub(crate) trait Tagged {
    /// Starts one half of a transfer, and finishes it once the other half has matched it and the
    /// bytes have moved. A send may be empty in place of its full length.
    fn start(&self, transfer: TaggedTransfer);
}

/// The tags of the open transfers that this rank has begun, by peer.
#[derive(Clone, Default)]
pub(super) struct Tags(Arc<Mutex<HashMap<usize, Slab<()>>>>);

/// The number that the two halves of a transfer share.
pub(super) struct Tag {
    number: u32,
    /// Where the tag is free again when this is dropped. `None` if the peer picked it.
    picked_from: Option<(Tags, usize)>,
}

impl Tags {
    /// Picks a tag for a transfer with the rank `peer`. It is even if this rank sends, so it differs
    /// from all that the peer may pick for bytes that go the same way.
    pub fn pick(&self, peer: usize, is_send: bool) -> Tag {
        let slot = lock(&self.0).entry(peer).or_default().insert(()) as u32;
        Tag { number: 2 * slot + u32::from(!is_send), picked_from: Some((self.clone(), peer)) }
    }
}

impl Tag {
    pub fn of_peer(number: u32) -> Self {
        Self { number, picked_from: None }
    }

    pub fn number(&self) -> u32 {
        self.number
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        if let Some((tags, peer)) = &self.picked_from {
            lock(&tags.0).entry(*peer).or_default().remove(self.number as usize / 2);
        }
    }
}

/// The local memory of a transfer, and who is told when the transfer is complete.
pub(super) enum Content {
    Block(Arc<Block>, Range<usize>, Option<oneshot::Sender<Arc<Block>>>),
    /// A part of a region. MPI forbids two receives into the same bytes at once. A program that makes
    /// such accesses gets mixed bytes here, as on every other path.
    Region(HeldAccess, Option<DirectMessage>),
    /// So many bytes that nobody wants. For a send, the number is 0.
    Discarded(usize, Option<oneshot::Sender<()>>),
}

/// One half of a transfer.
pub(crate) struct TaggedTransfer {
    /// The rank that has the other half.
    pub peer: usize,
    pub is_send: bool,
    pub(super) tag: Tag,
    pub(super) content: Content,
}

impl TaggedTransfer {
    pub fn tag(&self) -> u32 {
        self.tag.number
    }

    pub fn len(&self) -> usize {
        match &self.content {
            Content::Block(_, range, _) => range.len(),
            Content::Region(access, _) => access.bytes().len(),
            Content::Discarded(len, _) => *len,
        }
    }

    /// The first byte, or `None` if the bytes are discarded. They are valid for as long as the
    /// transfer, and nobody holds a reference to those that it receives.
    pub fn start(&self) -> Option<NonNull<u8>> {
        match &self.content {
            Content::Block(block, range, _) => {
                assert!(range.start <= range.end && range.end <= block.len());
                NonNull::new(block.start().as_ptr().wrapping_add(range.start))
            }
            Content::Region(access, _) => Some(access.bytes().cast()),
            Content::Discarded(..) => None,
        }
    }

    /// Gives up the memory, and tells whoever waits.
    pub fn finish(self, demux: &Demux) {
        match self.content {
            // If nobody waits any more, the block is freed.
            Content::Block(block, _, Some(done)) => drop(done.send(block)),
            Content::Discarded(_, Some(done)) => drop(done.send(())),
            Content::Region(access, Some(answer)) => {
                drop(access);
                demux.push_direct(answer);
            }
            _ => {}
        }
    }
}
