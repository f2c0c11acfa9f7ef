//! The functions that encode and decode whole values.

use std::any::{Any, TypeId};
use std::{fmt, mem};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use super::error::{CodecError, is_too_deep};
use super::input::{expect_end, take_numbers};
use super::{check, deserializer, serializer};

#[cfg(target_endian = "big")]
compile_error!("rankwire needs a little-endian target");

/// Runs the code for each number type whose vector is copied whole instead of by element. The
/// bytes are the same either way, and the tests of type fold away at compile time.
macro_rules! for_each_number {
    ($number:ident => $code:block) => {
        for_each_number!($number => $code for u8 i8 u16 i16 u32 i32 u64 i64 f32 f64);
        #[cfg(target_pointer_width = "64")]
        for_each_number!($number => $code for usize);
    };
    ($number:ident => $code:block for $($each:ty)*) => {
        $({
            type $number = $each;
            $code
        })*
    };
}

/// Appends `value` to `out`. After an error, `out` may hold a part of it.
#[inline]
pub(crate) fn encode<T: Serialize + DeserializeOwned + 'static>(
    value: &T,
    out: &mut Vec<u8>,
) -> Result<(), CodecError> {
    for_each_number!(Number => {
        if let Some(numbers) = (value as &dyn Any).downcast_ref::<Vec<Number>>() {
            out.extend_from_slice(&(numbers.len() as u64).to_le_bytes());
            out.extend_from_slice(bytemuck::cast_slice(numbers));
            return Ok(());
        }
    });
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
    if check::digest(value)? == 0 { Ok(()) } else { from_bytes::<T>(&out[start..]).map(drop) }
}

/// Takes one value off the front of `input`.
#[inline]
pub(crate) fn decode<T: Serialize + DeserializeOwned + 'static>(
    input: &mut &[u8],
) -> Result<T, CodecError> {
    for_each_number!(Number => {
        if TypeId::of::<T>() == TypeId::of::<Vec<Number>>() {
            let mut numbers = Some(take_numbers::<Number>(input)?);
            let same = (&mut numbers as &mut dyn Any).downcast_mut::<Option<T>>();
            return Ok(same.and_then(Option::take).expect("the types are equal"));
        }
    });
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
