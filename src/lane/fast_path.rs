//! The fast path of a call: appending it to the open run of its lane.
//!
//! By the owning pointers a lane is four loads away, each waiting for the one before. A worker holds
//! a `FastPath` by value, so a loop of sends keeps its two pointers in registers.
#![allow(unsafe_code)]

use std::mem;
use std::ptr::NonNull;

use super::address::{Address, Site};
use super::handler_ref::Handler;
use super::outbox::Outbox;
use super::payload::Encoder;
use super::table::Lane;
use crate::protocol::codec::CodecError;
use crate::protocol::frame::StateKey;
use crate::sync::biased_lock::{Owner, OwnerPtr, Signal};

/// Plain pointers to an outbox's lock and to its lanes.
#[derive(Clone, Copy)]
pub(crate) struct FastPath {
    outbox: OwnerPtr<Outbox>,
    /// The lanes to the threads that this one may call, or none in a routed job. An outbox never
    /// replaces them.
    lanes: NonNull<[Lane]>,
}

impl FastPath {
    /// Makes a fast path for a thread that calls only the first `lane_count` threads.
    ///
    /// # Safety
    /// The result and its copies are used only while `outbox` lives, by the thread that has it.
    pub unsafe fn new(outbox: &Owner<Outbox>, lane_count: usize) -> Self {
        let lanes = outbox.enter(false, |outbox, _| outbox.frames.lanes.dense());
        let lanes = lanes.expect("nobody is inside");
        Self {
            outbox: outbox.as_ptr(),
            lanes: NonNull::slice_from_raw_parts(lanes.cast(), lane_count.min(lanes.len())),
        }
    }

    /// Whether the lane to `to` is on the fast path.
    #[inline(always)]
    pub fn reaches(&self, to: usize) -> bool {
        to < self.lanes.len()
    }

    /// As [`Lane::append`], after opening a run if need be. Returns `None` if it is called from
    /// inside `encode`.
    #[inline(always)]
    pub fn append(
        self,
        address: Address,
        encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    ) -> Option<Result<bool, CodecError>> {
        if !self.reaches(address.to) {
            std::hint::cold_path();
            let Address { to, handler, state, site, is_plain } = address;
            // SAFETY: as below.
            return unsafe {
                append_routed(self.outbox, to, handler, state, encode, site, is_plain)
            };
        }
        // SAFETY: in bounds, as just checked.
        let mut lane = unsafe { self.lanes.cast::<Lane>().add(address.to) };
        let append = |outbox: &mut Outbox, signal| {
            if signal != Signal::None {
                outbox.on_flush_signal_before_call(signal, address.to);
            }
            // SAFETY: the lock gives us the outbox, and so its lanes. This borrow ends at once.
            if unsafe { lane.as_ref() }.tag != address.tag() {
                // Even where it is common, the loop of sends is what needs the registers.
                std::hint::cold_path();
                outbox.frames.open_run(address.to, address.handler, address.state, address.site);
            }
            // SAFETY: as above, and `outbox` is not used again.
            unsafe { lane.as_mut() }.append(encode)
        };
        // SAFETY: the caller of `new` keeps the lock's owner alive and on this thread.
        unsafe { self.outbox.enter(true, append) }
    }
}

/// As [`FastPath::append`], in a routed job. It is a function of its own, so that a small job's loop of
/// sends is compiled as if there were no routing.
///
/// # Safety
/// As for [`OwnerPtr::enter`].
#[inline(never)]
unsafe fn append_routed(
    outbox: OwnerPtr<Outbox>,
    to: usize,
    handler: Handler,
    state: StateKey,
    encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    site: Site,
    is_plain: bool,
) -> Option<Result<bool, CodecError>> {
    let append = |outbox: &mut Outbox, signal| {
        if signal != Signal::None {
            outbox.on_flush_signal_before_call(signal, to);
        }
        let address = Address { to, handler, state, site, is_plain };
        match outbox.continue_routed_run(address) {
            Some(lane) => lane,
            None => outbox.open_routed_call(to, handler, state, site, is_plain),
        }
        .append(encode)
    };
    // SAFETY: the caller's promise is the same.
    unsafe { outbox.enter(true, append) }
}

impl Lane {
    /// Adds a call to the open run, or nothing if `encode` fails or panics. Returns true if the
    /// frame is now full, and so must be sealed.
    #[inline(always)]
    fn append(
        &mut self,
        encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    ) -> Result<bool, CodecError> {
        /// Cuts the frame back to a length. A block that was attached meanwhile stays, and the target
        /// drops it.
        struct Rollback<'a>(&'a mut Vec<u8>, usize);
        impl Drop for Rollback<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.truncate(self.1);
            }
        }

        let (start, calls) = (self.frame.len(), self.run_calls);
        let rollback = Rollback(&mut self.frame, start);
        let outgoing = self.sender.as_mut().map(|sender| &mut sender.outgoing);
        encode(&mut Encoder {
            bytes: rollback.0,
            outgoing: outgoing.map(|blocks| (blocks, &mut self.full_at)),
        })?;
        mem::forget(rollback);
        let end = self.frame.len();
        self.run_calls = calls + 1;
        if end <= start {
            // Calls with empty arguments fill a frame too.
            self.full_at = self.full_at.saturating_sub(1);
        }
        Ok(end >= self.full_at)
    }
}
