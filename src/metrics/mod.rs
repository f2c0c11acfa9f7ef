//! What each thread publishes about itself: counters, what it is doing now, and a timeline. Nothing
//! here affects how a call is delivered.

mod counters;
mod status;
mod thread;
mod trace;

pub(crate) use counters::Counter;
pub(crate) use status::{Awaited, CollectiveInfo, Running, Waiting};
pub(crate) use thread::ThreadMetrics;
pub(crate) use trace::{Event, SpanGuard, SpanKind, Tracer};
