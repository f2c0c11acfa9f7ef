//! Buffers of GPU pools as arguments and replies.
//!
//! 1. The sender leaves the buffers in its rank's dock, and sends a notice just ahead of the call.
//! 2. The notice shuts that lane at the target, which takes as many buffers from its own pool.
//! 3. The two ranks' service threads move the bytes, in chunks.
//! 4. The lane opens, and the call finds the buffers.
//!
//! So a full pool holds back one lane, and the data waits where it was. A service thread has no
//! pool, so the lanes that step 3 uses are never shut. Only step 3 knows how the bytes travel.

mod copy;
mod outgoing;
mod receive;
mod send;
mod staging;
mod state;
