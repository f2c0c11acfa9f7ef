//! The one error type.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Any error: what a body or an async handler may return.
///
/// ```
/// fn body(w: &rankwire::Worker) -> Result<u32, rankwire::BoxError> {
///     Ok(w.all_reduce("7".parse::<u32>()?, |a, b| a + b)?)
/// }
/// assert_eq!(rankwire::run(rankwire::Config::new().standalone(), body)?, [7]);
/// # Ok::<(), rankwire::Error>(())
/// ```
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A result whose error is [`Error`] unless another is named.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
/// fn total(w: &rankwire::Worker, own: u64) -> rankwire::Result<u64> {
///     w.all_reduce(own, |a, b| a + b)
/// }
/// assert_eq!(total(w, 2)?, 6);
/// # Ok(()) }).unwrap();
/// ```
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to match on. The message has the details.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// let reply = w.call_fallible(0, |_, ()| "x".parse::<u8>(), ());
/// assert_eq!(reply.wait().unwrap_err().kind(), rankwire::ErrorKind::Handler);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting has a bad value, or the ranks disagree on one.
    Config,
    /// The job could not start on these hosts.
    Startup,
    /// A value could not be encoded or decoded.
    Codec,
    /// The handler of a call panicked or returned an error.
    Handler,
    /// A deadline passed before the reply came.
    Timeout,
    /// A [`State`](crate::State) names nothing of its type on the target.
    State,
    /// Workers entered different collectives.
    Mismatch,
    /// The interface was used in a way that cannot work, such as waiting in a handler.
    Usage,
    /// A limit on buffers or on locked memory was reached.
    Memory,
    /// An access lies outside its [`Region`](crate::Region), or the region was released.
    Region,
    /// A [`Group`](crate::Group) was closed.
    Cancelled,
    /// The path to another rank failed.
    Transport,
    /// A worker failed, so the job cannot go on.
    Failed,
    /// A pool or a queue was closed, or the job of a [`Client`](crate::Client) has ended.
    Closed,
    /// There is no GPU driver or no such GPU, or the driver reported a failure.
    Gpu,
    /// A queue cannot be attached to, or is damaged.
    Queue,
    /// A checkpoint cannot be written or read, is damaged, or lacks what was asked for.
    Checkpoint,
}

/// An error, with its cause and, where there is one, its cure.
///
/// ```
/// let outcome = rankwire::run(rankwire::Config::new().standalone(), |_| Err::<(), _>("no input".into()));
/// assert_eq!(outcome.unwrap_err().to_string(), "worker 0 (rank 0) failed: no input");
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<BoxError>,
}

impl Error {
    /// Makes an error, for a library that is built on this one.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), source: None }))
    }

    /// Wraps an error from user code. If that is an [`Error`], it keeps its kind.
    pub(crate) fn wrap(kind: ErrorKind, context: impl fmt::Display, source: BoxError) -> Self {
        Self(Arc::new(Details {
            kind: source.downcast_ref::<Self>().map_or(kind, Self::kind),
            message: format!("{context}: {source}"),
            source: Some(source),
        }))
    }

    pub(crate) fn startup(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Startup, message)
    }

    /// Returns the kind of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// Shows the message with all its causes. `main` and `unwrap` print this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&with_causes(self))
    }
}

/// Returns an error's message, followed by those of its causes that it does not quote itself.
pub(crate) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let text = error.to_string();
    let Some(cause) = error.source() else { return text };
    let rest = with_causes(cause);
    if text.ends_with(&rest) {
        return text;
    }
    match text.strip_suffix(&cause.to_string()) {
        Some(before) => format!("{before}{rest}"),
        None => format!("{text}: {rest}"),
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// The form in which an error is sent to another thread or rank.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WireError {
    #[serde(with = "WireKind")]
    kind: ErrorKind,
    /// The message, with those of all causes.
    message: String,
    /// The message of each cause, the outermost first.
    causes: Vec<String>,
}

/// A cause of an error that has come from another thread.
#[derive(Debug)]
struct SentCause {
    message: String,
    source: Option<BoxError>,
}

impl fmt::Display for SentCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for SentCause {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// A private copy of [`ErrorKind`] for serde, so that the order of the variants is no public
/// format.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum WireKind {
    Config,
    Startup,
    Codec,
    Handler,
    Timeout,
    State,
    Mismatch,
    Usage,
    Memory,
    Region,
    Cancelled,
    Transport,
    Failed,
    Closed,
    Gpu,
    Queue,
    Checkpoint,
}

impl From<&Error> for WireError {
    fn from(error: &Error) -> Self {
        let causes =
            std::iter::successors(std::error::Error::source(error), |cause| cause.source());
        let causes = causes.map(ToString::to_string).collect();
        Self { kind: error.kind(), message: with_causes(error), causes }
    }
}

impl From<WireError> for Error {
    fn from(WireError { kind, message, causes }: WireError) -> Self {
        let link = |source, message| Some(Box::new(SentCause { message, source }) as BoxError);
        Self(Arc::new(Details { kind, message, source: causes.into_iter().rfold(None, link) }))
    }
}

/// The payload of a caught panic.
pub(crate) type Panic = Box<dyn Any + Send>;

pub(crate) fn panic_message(panic: &Panic) -> &str {
    let owned = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(owned).unwrap_or("(no message)")
}
