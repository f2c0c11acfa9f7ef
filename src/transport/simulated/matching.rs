//! The simulated network's tagged transfers: matching their halves, and the copy.
#![allow(unsafe_code)]

use crate::platform::random::HashMap;
use crate::sys::copy::copy_racing;
use crate::transport::net::TaggedTransfer;

/// The halves that wait for their other, by sending rank, receiving rank and tag.
#[derive(Default)]
pub(super) struct Unmatched(HashMap<(usize, usize, u32), TaggedTransfer>);

impl Unmatched {
    /// Adds a half of `rank`. Returns the send and the receive if they are now both there.
    pub fn add(
        &mut self,
        rank: usize,
        half: TaggedTransfer,
    ) -> Option<(TaggedTransfer, TaggedTransfer)> {
        let (from, to) = if half.is_send { (rank, half.peer) } else { (half.peer, rank) };
        let key = (from, to, half.tag());
        let Some(other) = self.0.remove(&key) else {
            self.0.insert(key, half);
            return None;
        };
        assert_ne!(half.is_send, other.is_send, "two open transfers have one tag");
        Some(if half.is_send { (half, other) } else { (other, half) })
    }
}

pub(super) fn copy(send: &TaggedTransfer, receive: &TaggedTransfer) {
    if let (Some(from), Some(into)) = (send.start(), receive.start()) {
        assert_eq!(send.len(), receive.len());
        // SAFETY: both halves keep so many bytes valid, and two hosts share no mapping.
        unsafe { copy_racing(into.as_ptr(), from.as_ptr(), send.len()) };
    }
}
