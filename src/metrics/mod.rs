//! What each thread publishes about itself: counters, what it is doing now, and a timeline.

mod counters;
mod program_spans;
mod status;
mod thread;
mod trace;

pub use program_spans::timeline_layer;
pub(crate) use program_spans::{ProgramSpan, ProgramSpans, SpanThread};
pub(crate) use status::{Awaited, CollectiveInfo, Running, Waiting};
pub(crate) use thread::ThreadMetrics;
pub(crate) use trace::{SpanGuard, SpanKind, TimelineEvent, Tracer};
