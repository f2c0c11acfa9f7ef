//! The errors for values that cannot travel.

use crate::error::{Error, ErrorKind};
use crate::protocol::codec::CodecError;
use crate::worker::Worker;

#[cold]
pub(crate) fn cannot_encode(w: &Worker, type_name: &str, error: CodecError) -> Error {
    let what = format_args!("{} cannot encode a {type_name}", w.name());
    Error::wrap(ErrorKind::Codec, what, error.into_inner())
}

#[cold]
pub(crate) fn cannot_decode(w: &Worker, type_name: &str, error: CodecError) -> Error {
    let what = format_args!("{} cannot decode a {type_name}", w.name());
    Error::wrap(ErrorKind::Codec, what, error.into_inner())
}

#[cold]
pub(super) fn cannot_decode_reply<R>(error: CodecError) -> Error {
    let what = format_args!("cannot decode a reply, a {}", std::any::type_name::<R>());
    Error::wrap(ErrorKind::Codec, what, error.into_inner())
}
