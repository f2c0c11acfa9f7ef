//! The flag by which senders that found a network full are woken when it has room again.
//!
//! A sender raises the flag and then looks for room once more. Whoever makes room looks at the flag
//! afterwards. Each has a sequentially consistent fence between its write and its read, so at least
//! one of them sees the other.

use super::primitives::{AtomicBool, Ordering, fence};

/// A flag that is raised while some sender may be waiting for room.
#[derive(Default)]
pub(crate) struct RoomFlag(AtomicBool);

// All accesses are SeqCst, like the two fences that give the order.
impl RoomFlag {
    /// Records that the caller found no room. The caller must then look once more before it sleeps.
    pub fn raise(&self) {
        self.0.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// Lowers the flag, after the caller has made room. Returns true if senders must be woken.
    pub fn lower(&self) -> bool {
        fence(Ordering::SeqCst);
        self.0.load(Ordering::SeqCst) && self.0.swap(false, Ordering::SeqCst)
    }
}
