//! The address of a call.

use std::panic::Location;

use super::handler_ref::Handler;
use crate::protocol::frame::{self, StateKey};

/// The line of the program that makes a call, for stall reports.
pub(super) type Site = &'static Location<'static>;

/// Where a call goes, and what runs it.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub to: usize,
    pub handler: Handler,
    pub state: StateKey,
    pub site: Site,
    /// True if the argument holds no slice or buffer, so that its bytes may be moved at will.
    pub is_plain: bool,
}

impl Address {
    #[inline(always)]
    #[track_caller]
    pub fn new(to: usize, handler: Handler, state: StateKey, is_plain: bool) -> Self {
        Self { to, handler, state, site: Location::caller(), is_plain }
    }

    /// The tag of a lane whose open run this call belongs to.
    #[inline(always)]
    pub(super) fn tag(self) -> u64 {
        frame::key(self.handler.tag(), self.state)
    }
}
