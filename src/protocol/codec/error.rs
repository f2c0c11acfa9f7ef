//! The codec's error, and the causes that other code must recognise.

use std::fmt;

/// The start of the message for a value that would overflow the stack.
pub(crate) const TOO_DEEP: &str = "it is nested too deeply";

/// An error of encoding or decoding. It is one word wide, so that results travel in registers.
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

    pub(super) fn is_truncated(&self) -> bool {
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

/// Returns true if `error` is about a value that is nested too deeply. It goes by the message,
/// which survives a `Serialize` that wraps the error, and a trip between ranks.
#[cold]
pub(super) fn is_too_deep(error: &dyn fmt::Display) -> bool {
    error.to_string().contains(TOO_DEEP)
}

#[cold]
#[inline(never)]
pub(super) fn truncated() -> CodecError {
    asymmetric("more")
}

#[cold]
#[inline(never)]
pub(super) fn asymmetric(how_many: &str) -> CodecError {
    CodecError::new(format_args!(
        "its Deserialize reads {how_many} bytes than its Serialize wrote: is a field skipped on one side only?"
    ))
}
