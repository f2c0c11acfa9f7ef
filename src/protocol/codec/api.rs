//! The functions that encode and decode whole values.

use std::{fmt, mem};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use super::error::{CodecError, is_too_deep};
use super::input::{expect_end, take, take_length};
use super::{check, deserializer, numbers, serializer};

/// Appends `value` to `out`. After an error, `out` may hold a part of it.
#[inline]
pub(crate) fn encode<T: Serialize + DeserializeOwned + 'static>(
    value: &T,
    out: &mut Vec<u8>,
) -> Result<(), CodecError> {
    if let Some((bytes, item_bytes)) = numbers::bytes_of(value).zip(numbers::item_bytes::<T>()) {
        out.extend_from_slice(&((bytes.len() / item_bytes) as u64).to_le_bytes());
        out.extend_from_slice(bytes);
        return Ok(());
    }
    let start = out.len();
    serializer::visit::<T, _, true>(value, out)
        .or_else(|error| check::resume(error, value, out, start))
}

/// Appends `value` to `out` as [`encode`] does, and consumes it.
#[inline]
pub(crate) fn encode_owned<T: Serialize + DeserializeOwned + 'static>(
    value: T,
    out: &mut Vec<u8>,
) -> Result<(), CodecError> {
    let result = encode(&value, out);
    result.inspect_err(|error| discard(value, error))
}

/// Disposes of a value that `error` kept from being sent. A value that is too deep to encode is
/// leaked, since its `Drop` would overflow the stack.
#[inline]
pub(crate) fn discard<T>(value: T, error: &dyn fmt::Display) {
    if mem::needs_drop::<T>() && is_too_deep(error) {
        mem::forget(value);
    }
}

/// Appends `value` to `out` as [`encode`] does, and also returns the error that the receiver would
/// find. To that end it decodes the bytes, if the value holds a struct or an enum.
pub(crate) fn encode_checked<T: Serialize + DeserializeOwned + 'static>(
    value: &T,
    out: &mut Vec<u8>,
) -> Result<(), CodecError> {
    let start = out.len();
    encode(value, out)?;
    let is_plain = numbers::item_bytes::<T>().is_some() || check::digest(value)? == 0;
    if is_plain { Ok(()) } else { from_bytes::<T>(&out[start..]).map(drop) }
}

/// Takes one value off the front of `input`.
#[inline]
pub(crate) fn decode<T: Serialize + DeserializeOwned + 'static>(
    input: &mut &[u8],
) -> Result<T, CodecError> {
    if let Some(item_bytes) = numbers::item_bytes::<T>() {
        let bytes = take_length(input)?.saturating_mul(item_bytes);
        return Ok(numbers::from_bytes(take(input, bytes)?).expect("it is a vector of numbers"));
    }
    let bytes = *input;
    let (value, read) = deserializer::visit::<T, Digest, false>(input)?;
    check::received(&value, read.sum, bytes)?;
    Ok(value)
}

pub(crate) fn to_bytes<T: Serialize + DeserializeOwned + 'static>(
    value: &T,
) -> Result<Vec<u8>, CodecError> {
    let mut out = Vec::new();
    encode(value, &mut out).map(|()| out)
}

#[inline]
pub(crate) fn from_bytes<T: Serialize + DeserializeOwned + 'static>(
    mut input: &[u8],
) -> Result<T, CodecError> {
    let value = decode(&mut input)?;
    expect_end(input.len()).map(|()| value)
}
