//! The table of a thread's outgoing lanes.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::sender::LaneSender;
use crate::protocol::frame::StateKey;

/// The tag of a lane with no open run. Its state has the last slot, which no `State` gets.
pub(super) const NO_RUN: u64 = StateKey::MAX_SLOTS as u64;

/// The open frame of one lane. It is all that a small call touches, and takes one cache line.
#[repr(align(64))]
pub(super) struct Lane {
    /// The handler's tag and the state of the open run, or `NO_RUN` if the frame is empty.
    pub tag: u64,
    /// Where the open run's calls begin.
    pub run_start: u32,
    pub run_calls: u32,
    pub frame: Vec<u8>,
    /// The length at which the frame must be extended or sealed.
    pub full_at: usize,
    /// The rest of the lane, which is made on first use.
    pub sender: Option<Box<LaneSender>>,
}

const _: () = assert!(size_of::<Lane>() == 64);

/// The lanes, by their target's id. It is a boxed slice that the fast path's pointer may alias, as
/// a `Box` may not be.
pub(super) struct LaneTable(NonNull<[Lane]>);

// SAFETY: it owns the lanes, which are `Send`.
unsafe impl Send for LaneTable where Lane: Send {}

impl LaneTable {
    pub fn new(lane_count: usize) -> Self {
        let empty = |_| Lane {
            tag: NO_RUN,
            run_start: 0,
            run_calls: 0,
            frame: Vec::new(),
            full_at: 0,
            sender: None,
        };
        Self(Box::leak((0..lane_count).map(empty).collect::<Box<[_]>>()).into())
    }

    pub fn as_non_null(&self) -> NonNull<[Lane]> {
        self.0
    }
}

impl Deref for LaneTable {
    type Target = [Lane];

    #[inline]
    fn deref(&self) -> &[Lane] {
        // SAFETY: `FastPath::append` uses its own pointer only while it does not use this one.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for LaneTable {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Lane] {
        // SAFETY: as for `deref`.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for LaneTable {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and a `FastPath` is used only while its outbox lives.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
