//! A serde format with fixed-width, little-endian integers and no field names.
//!
//! Lengths are `u64`, enum variants `u32`, and `bool` and `Option` tags one byte. `benches/codec.rs`
//! measures it beside the fastest published codec of this kind.
//!
//! Positions are all that identify a field or a variant, and serde's `skip` attributes can move them
//! on one side only. `check` makes that an error.

mod address;
mod check;
mod compare;
mod decode;
mod digest;
mod encode;
mod hash;
mod observer;
mod stack;
#[cfg(test)]
mod tests;
mod trace;

use std::any::{Any, TypeId};
use std::{fmt, mem};

use bytemuck::Pod;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[cfg(target_endian = "big")]
compile_error!("rankwire needs a little-endian target");

/// One word wide, so that results travel in registers.
#[derive(Debug)]
pub struct CodecError(Box<Cause>);

type Cause = Box<dyn std::error::Error + Send + Sync>;

impl CodecError {
    #[cold]
    #[inline(never)]
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        Self::wrap(message.to_string())
    }

    #[cold]
    pub(crate) fn wrap(cause: impl Into<Cause>) -> Self {
        Self(Box::new(cause.into()))
    }

    pub(crate) fn into_inner(self) -> Cause {
        *self.0
    }

    fn is_truncated(&self) -> bool {
        self.to_string().contains(&truncated().to_string())
    }
}

impl fmt::Display for CodecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for CodecError {}

impl serde::ser::Error for CodecError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message)
    }
}

impl serde::de::Error for CodecError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message)
    }
}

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
    encode::visit::<T, _, true>(value, out).or_else(|error| check::resume(error, value, out, start))
}

/// Like [`encode`], but consumes the value.
#[inline]
pub(crate) fn encode_owned<T: Serialize + DeserializeOwned + 'static>(
    value: T,
    out: &mut Vec<u8>,
) -> Result<(), CodecError> {
    let result = encode(&value, out);
    result.inspect_err(|error| discard(value, error))
}

/// Disposes of a value that `error` kept from travelling. One that is too deep to encode is leaked,
/// since its `Drop` would overflow the stack.
#[inline]
pub(crate) fn discard<T>(value: T, error: &dyn fmt::Display) {
    if mem::needs_drop::<T>() && is_too_deep(error) {
        mem::forget(value);
    }
}

/// Goes by the message, which survives a `Serialize` that wraps the error, and a trip between ranks.
#[cold]
fn is_too_deep(error: &dyn fmt::Display) -> bool {
    error.to_string().contains(stack::TOO_DEEP)
}

/// Like [`encode`], for a sender that must learn of the receiver's error itself. If the value holds
/// a struct or an enum, this also decodes the bytes.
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
    let (value, read) = decode::visit::<T, digest::Digest, false>(input)?;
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

/// Bytes that are left over show a type whose two halves disagree.
#[inline]
pub(crate) fn expect_end(bytes_left: usize) -> Result<(), CodecError> {
    if bytes_left == 0 { Ok(()) } else { Err(asymmetric("fewer")) }
}

#[inline]
pub(crate) fn take<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], CodecError> {
    input.split_off(..length).ok_or_else(truncated)
}

#[inline]
pub(crate) fn take_array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], CodecError> {
    let (array, rest) = input.split_first_chunk().ok_or_else(truncated)?;
    *input = rest;
    Ok(*array)
}

#[inline]
pub(crate) fn take_length(input: &mut &[u8]) -> Result<usize, CodecError> {
    usize::try_from(u64::from_le_bytes(take_array(input)?)).map_err(|_| truncated())
}

fn take_numbers<N: Pod>(input: &mut &[u8]) -> Result<Vec<N>, CodecError> {
    let bytes = take_length(input)?.saturating_mul(size_of::<N>());
    let bytes = take(input, bytes)?;
    Ok(bytemuck::try_cast_slice(bytes)
        .map_or_else(|_| bytemuck::pod_collect_to_vec(bytes), <[N]>::to_vec))
}

#[cold]
#[inline(never)]
fn truncated() -> CodecError {
    asymmetric("more")
}

#[cold]
#[inline(never)]
fn asymmetric(how_many: &str) -> CodecError {
    CodecError::new(format_args!(
        "its Deserialize reads {how_many} bytes than its Serialize wrote: is a field skipped on one side only?"
    ))
}

/// Bytes that are copied whole even inside another value.
#[derive(Clone, Default)]
pub(crate) struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(bytes.to_vec()))
    }
}
