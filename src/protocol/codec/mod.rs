//! A serde format with fixed-width, little-endian integers and no field names.
//!
//! Lengths are `u64`, enum variants `u32`, and `bool` and `Option` tags one byte. `benches/codec.rs`
//! measures it beside the fastest published codec of this kind.
//!
//! Positions are all that identify a field or a variant, and serde's `skip` attributes can move them
//! on one side only. `check` makes that an error.

mod address;
mod api;
mod bytes;
mod check;
mod compare;
mod deserializer;
mod digest;
mod error;
mod hash;
mod input;
pub(crate) mod numbers;
mod observer;
mod serializer;
pub(crate) mod stack;
#[cfg(test)]
mod tests;
mod trace;

pub(crate) use api::{decode, discard, encode, encode_checked, encode_owned, from_bytes, to_bytes};
pub(crate) use bytes::Bytes;
pub use error::CodecError;
pub(crate) use error::TOO_DEEP;
pub(crate) use input::{expect_end, take, take_array};
