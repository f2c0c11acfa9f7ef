//! The fast path of a call: appending it to the open run of its lane.
//!
//! By the owning pointers a lane is four loads away, each waiting for the one before. A worker holds
//! a `FastPath` by value, so a loop of sends keeps its two pointers in registers.
#![allow(unsafe_code)]

use std::mem;
use std::ptr::NonNull;

use super::address::Address;
use super::outbox::Outbox;
use super::payload::Encoder;
use super::table::Lane;
use crate::protocol::codec::CodecError;
use crate::sync::biased_lock::{Owner, OwnerPtr, Signal};

/// Plain pointers to an outbox's lock and to its lanes.
#[derive(Clone, Copy)]
pub(crate) struct FastPath {
    outbox: OwnerPtr<Outbox>,
    /// The lanes to the threads that this one may send to, or none in a routed job. An outbox never
    /// replaces them. The lane behind the last never has a run open.
    lanes: NonNull<[Lane]>,
}

impl FastPath {
    /// Makes the fast path into an outbox.
    ///
    /// # Safety
    /// The result and its copies are used only while `outbox` lives, by the thread that has it.
    pub unsafe fn new(outbox: &Owner<Outbox>) -> Self {
        let lanes = outbox.enter(false, |outbox, _| {
            let dense = outbox.frames.lanes.dense();
            NonNull::slice_from_raw_parts(dense.cast(), outbox.target_count().min(dense.len()))
        });
        Self { outbox: outbox.as_ptr(), lanes: lanes.expect("nobody is inside") }
    }

    /// Whether the lane to `to` is on the fast path.
    #[inline(always)]
    fn reaches(&self, to: usize) -> bool {
        to < self.lanes.len()
    }

    /// As [`Lane::append`], after opening a run if need be. It is an error if the thread cannot call
    /// that id. Returns `None` if it is called from inside `encode`.
    #[inline(always)]
    pub fn append(
        self,
        address: Address,
        encode: impl FnOnce(&mut Encoder<'_>) -> Result<(), CodecError>,
    ) -> Option<Result<bool, CodecError>> {
        let Address { to, handler, state, site, is_plain } = address;
        // Any other id finds no open run, so that routing and the check of the id cost no branch here.
        let position = to.min(self.lanes.len());
        // SAFETY: in bounds, since the table has a lane behind its last.
        let mut lane = unsafe { self.lanes.cast::<Lane>().add(position) };
        let append = |outbox: &mut Outbox, signal| {
            if signal != Signal::None {
                outbox.on_flush_signal_before_call(signal, to);
            }
            // SAFETY: the lock gives us the outbox, and so its lanes. This borrow ends at once.
            if unsafe { lane.as_ref() }.tag != address.tag() {
                // Even where it is common, the loop of sends is what needs the registers.
                std::hint::cold_path();
                if self.reaches(to) && outbox.may_call(to, state) {
                    outbox.frames.open_run(to, handler, state, site);
                } else {
                    let open = match is_plain {
                        true => outbox.continue_routed_run::<true>(to, address.tag()),
                        false => outbox.continue_routed_run::<false>(to, address.tag()),
                    };
                    lane = match open {
                        Some(open) => open.into(),
                        None => outbox.open_routed_call(to, handler, state, site, is_plain)?.into(),
                    };
                }
            }
            // SAFETY: as above, and `outbox` is not used again.
            unsafe { lane.as_mut() }.append(encode)
        };
        // SAFETY: the caller of `new` keeps the lock's owner alive and on this thread.
        unsafe { self.outbox.enter(true, append) }
    }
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

        let start = self.frame.len();
        let rollback = Rollback(&mut self.frame, start);
        let outgoing = self.sender.as_mut().map(|sender| &mut sender.outgoing);
        encode(&mut Encoder {
            bytes: rollback.0,
            outgoing: outgoing.map(|blocks| (blocks, &mut self.full_at)),
        })?;
        mem::forget(rollback);
        let end = self.frame.len();
        self.run_calls += 1;
        if end <= start {
            // Calls with empty arguments fill a frame too.
            self.full_at = self.full_at.saturating_sub(1);
        }
        Ok(end >= self.full_at)
    }
}
