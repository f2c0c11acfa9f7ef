//! MessagePack with the names of fields and variants, for `SelfDescribing` values and checkpoints.
//!
//! The crate `rmp-serde` does the work. `probe` refuses what it would change without an error.

mod api;
mod guarded;
mod probe;

pub(crate) use api::{Decoder, encode, from_bytes, to_bytes};
