//! What each thread publishes about itself: counters, what it is doing now, and a timeline.

mod counters;
mod status;
mod thread;
mod trace;

pub(crate) use status::{Awaited, CollectiveInfo, Running, Waiting};
pub(crate) use thread::ThreadMetrics;
pub(crate) use trace::{SpanGuard, SpanKind, TimelineEvent, Tracer};
