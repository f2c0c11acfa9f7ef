//! The short way from a `Worker` to its lanes.
//!
//! By the owning pointers a lane is four loads away, each waiting for the one before. A `&Worker`
//! holds these two itself, so a loop of sends keeps them in registers.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::Rc;

use super::cargo::Output;
use super::outbox::{Address, Lane, Outbox};
use super::{Core, Worker};
use crate::protocol::codec::CodecError;
use crate::sync::biased_lock::{OwnerPtr, Signal};

/// A boxed slice that other pointers may alias, as a `Box` may not be.
pub(super) struct Lanes(NonNull<[Lane]>);

// SAFETY: it owns the lanes, which are `Send`.
unsafe impl Send for Lanes where Lane: Send {}

impl FromIterator<Lane> for Lanes {
    fn from_iter<I: IntoIterator<Item = Lane>>(lanes: I) -> Self {
        Self(Box::leak(lanes.into_iter().collect::<Box<[_]>>()).into())
    }
}

impl Deref for Lanes {
    type Target = [Lane];

    #[inline]
    fn deref(&self) -> &[Lane] {
        // SAFETY: `Worker::append_to_lane` uses its own pointer only while it does not use this one.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Lanes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Lane] {
        // SAFETY: as for `deref`.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and an `Express` is used only while its outbox lives.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[derive(Clone, Copy)]
pub(super) struct Express {
    door: OwnerPtr<Outbox>,
    /// Those of the threads that this one may call. An outbox never replaces its lanes.
    lanes: NonNull<[Lane]>,
}

impl Express {
    pub fn new(outbox: &crate::sync::biased_lock::Owner<Outbox>, reach: usize) -> Self {
        let lanes = outbox.enter(false, |outbox, _| outbox.lanes().0).expect("nobody is inside");
        assert!(reach <= lanes.len());
        Self { door: outbox.as_ptr(), lanes: NonNull::slice_from_raw_parts(lanes.cast(), reach) }
    }
}

impl Worker {
    /// The only way to make one. `core.express` must be that of `core.seat.outbox`.
    #[inline]
    pub(super) fn of(core: Rc<Core>) -> Self {
        let (express, job) = (core.express, super::state::JobTag::of(core.rank.job));
        Self(core, express, job)
    }

    /// Ids below this can be called.
    #[inline]
    pub(super) fn reach(&self) -> usize {
        self.1.lanes.len()
    }

    /// As [`Lane::append`], after opening a run if need be. `None` from inside `encode`.
    #[inline(always)]
    pub(super) fn append_to_lane(
        &self,
        address: Address,
        encode: impl FnOnce(&mut Output<'_>) -> Result<(), CodecError>,
    ) -> Option<Result<bool, CodecError>> {
        let Express { door, lanes } = self.1;
        assert!(address.to < lanes.len());
        // SAFETY: in bounds, as just checked.
        let mut lane = unsafe { lanes.cast::<Lane>().add(address.to) };
        let append = |outbox: &mut Outbox, news| {
            if news != Signal::None {
                self.hear(news, outbox, address.to);
            }
            // SAFETY: the gate gives us the outbox, and so its lanes. This borrow ends at once.
            if !unsafe { lane.as_ref() }.continues(address) {
                // Even where it is common, the loop of sends is what needs the registers.
                std::hint::cold_path();
                outbox.open_run(address.to, address.handler, address.state, address.site);
            }
            // SAFETY: as above, and `outbox` is not used again.
            unsafe { lane.as_mut() }.append(encode)
        };
        // SAFETY: `self` keeps the seat, and so the gate's owner, alive and on this thread.
        unsafe { door.enter(true, append) }
    }
}
