//! Encoding and decoding, always with the same options.
//!
//! Types are told that the format is for humans. serde tells them so when it decodes an `untagged` or
//! `flatten`ed value, whatever the format, and they must hear the same when they are encoded.

use std::io::{self, Read, Write};

use rmp_serde::config::{DefaultConfig, HumanReadableConfig};
use rmp_serde::decode::ReadReader;
use rmp_serde::{Deserializer, Serializer, encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::guarded::Guarded;
use super::probe;
use crate::protocol::codec::CodecError;

/// Writes `value` to `out`. After an error, `out` may hold a part of it.
#[inline]
pub(crate) fn encode<T: Serialize + ?Sized>(value: &T, out: impl Write) -> Result<(), CodecError> {
    probe::check(value)?;
    let mut serializer = Serializer::new(Guarded::new(out)).with_struct_map().with_human_readable();
    value.serialize(&mut serializer).map_err(cause_of)
}

/// The text of `rmp-serde`'s error leaves out the stream's.
#[cold]
fn cause_of(error: encode::Error) -> CodecError {
    match error {
        encode::Error::InvalidValueWrite(cause) => CodecError::new(io::Error::from(cause)),
        error => CodecError::new(error),
    }
}

pub(crate) fn to_bytes<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, CodecError> {
    let mut bytes = Vec::new();
    encode(value, &mut bytes).map(|()| bytes)
}

/// Decodes bytes that hold exactly one value.
pub(crate) fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    let mut decoder = Decoder::new(bytes);
    let value = decoder.take()?;
    decoder.finish().map(|()| value)
}

/// Takes values off a stream. It allocates for a string only as the bytes come, whatever its length says.
pub(crate) struct Decoder<R: Read>(
    Deserializer<ReadReader<Guarded<R>>, HumanReadableConfig<DefaultConfig>>,
);

impl<R: Read> Decoder<R> {
    pub fn new(input: R) -> Self {
        Self(Deserializer::new(Guarded::new(input)).with_human_readable())
    }

    #[inline]
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T, CodecError> {
        T::deserialize(&mut self.0).map_err(CodecError::new)
    }

    /// What has not been taken yet.
    #[inline]
    pub fn rest(&self) -> &R {
        &self.0.get_ref().stream
    }

    /// Fails unless the stream has ended.
    pub fn finish(self) -> Result<(), CodecError> {
        match self.0.into_inner().read(&mut [0]).map_err(CodecError::new)? {
            0 => Ok(()),
            _ => Err(CodecError::new("there are bytes behind its end")),
        }
    }
}
