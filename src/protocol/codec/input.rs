//! Taking bytes and numbers off the front of an input.

use super::error::{CodecError, asymmetric, truncated};

/// Fails if any bytes are left over, which shows a type whose two halves disagree.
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
pub(super) fn take_length(input: &mut &[u8]) -> Result<usize, CodecError> {
    usize::try_from(u64::from_le_bytes(take_array(input)?)).map_err(|_| truncated())
}
