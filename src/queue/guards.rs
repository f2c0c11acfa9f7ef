//! The guards through which a message's bytes are written or read in place.
#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use super::handle::Handle;
use super::ring::Claim;

/// Room for one message, to be filled in place. It dereferences to the bytes, which at first hold
/// whatever earlier messages left there.
///
/// Its place in the order is already fixed, so readers wait for it. If it is dropped without
/// [`commit`](Self::commit), as in a panic, they skip it.
///
/// ```
/// # use rankwire::queue::{Queue, QueueConfig};
/// let queue = Queue::create(QueueConfig::new(1 << 20))?;
/// let mut room = queue.reserve(3)?;
/// room.fill(7);
/// room.commit();
/// assert_eq!(*queue.receive()?, [7, 7, 7]);
/// # Ok::<(), rankwire::Error>(())
/// ```
#[must_use = "the message is sent only by `commit`"]
pub struct Reservation<'a> {
    pub(super) handle: &'a Handle,
    pub(super) claim: Claim,
}

impl Reservation<'_> {
    /// Hands the message to the readers, even if the queue was closed meanwhile.
    #[inline]
    pub fn commit(self) {
        let this = ManuallyDrop::new(self);
        this.handle.ring().commit(this.claim.ticket);
    }
}

impl Deref for Reservation<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the borrowed handle keeps the bytes mapped, and keeps the claim from being
        // evicted. Until the claim ends, the ring gives them to nobody else.
        unsafe { self.handle.bytes(self.claim.record).as_ref() }
    }
}

impl DerefMut for Reservation<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { self.handle.bytes(self.claim.record).as_mut() }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.handle.ring().abandon(self.claim.ticket);
    }
}

/// A received message, read in place. It dereferences to the bytes, and dropping it releases them.
///
/// Messages may be dropped in any order, but room returns to the writers oldest first.
///
/// ```
/// # use rankwire::queue::{Queue, QueueConfig};
/// let queue = Queue::create(QueueConfig::new(1 << 20))?;
/// queue.send(&[1, 2, 3])?;
/// let message = queue.receive()?;
/// assert_eq!(message.iter().sum::<u8>(), 6);
/// # Ok::<(), rankwire::Error>(())
/// ```
pub struct Message<'a> {
    pub(super) handle: &'a Handle,
    pub(super) claim: Claim,
}

impl Deref for Message<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: as for a `Reservation`.
        unsafe { self.handle.bytes(self.claim.record).as_ref() }
    }
}

impl AsRef<[u8]> for Message<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Message<'_> {
    #[inline]
    fn drop(&mut self) {
        self.handle.ring().release(self.claim.ticket);
    }
}

impl fmt::Debug for Reservation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("len", &self.len()).finish_non_exhaustive()
    }
}
