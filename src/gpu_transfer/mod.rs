//! Buffers of GPU pools as arguments and replies, moved by rendezvous.
//!
//! 1. The sender keeps the buffers in its rank's transfer table, and sends a ready-to-send (RTS) for
//!    each, in a prelude just ahead of the call.
//! 2. The prelude pauses that lane at the target, which takes as many buffers from its own pool.
//! 3. Inside a rank, the target queues one copy. Otherwise the two ranks' service threads copy the
//!    bytes, in chunks.
//! 4. The lane resumes, and the call finds the buffers.
//!
//! So a full pool holds back one lane, and the data waits where it was. A service thread has no
//! pool, so the lanes that step 3 uses are never paused. Only step 3 knows how the bytes travel.

mod copy;
mod direct;
mod outgoing;
mod receive;
mod release;
mod send;
mod spill;
mod staging;
mod staging_pool;
mod state;

pub(crate) use state::{inbound_staging, pin_neighbours};
