//! Spans of a thread's time, for `tracing` and for the timeline.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use tracing::span::EnteredSpan;
use tracing::{Dispatch, Level, dispatcher};

use super::counters::RelaxedCounter;
use crate::log;
use crate::platform::clock;
use crate::sys::sync::lock;

/// The most events that one thread keeps. They take about 50 MB of memory, and twice that in the file.
pub(super) const MAX_EVENTS: usize = 1 << 20;

/// What a thread did during a span.
#[derive(Clone, Copy)]
pub(crate) enum SpanKind {
    Body,
    Collective(&'static str),
    /// It ran the calls of one run.
    Handler {
        id: u32,
        caller: u32,
        calls: u32,
    },
    /// It waited for room on a lane.
    FullLane {
        to: u32,
    },
    Sleep,
}

/// A span that has ended.
pub(crate) struct TimelineEvent {
    pub kind: SpanKind,
    pub start: Instant,
    pub end: Instant,
}

/// The events of one thread.
#[derive(Default)]
pub(crate) struct Timeline {
    pub events: Mutex<Vec<TimelineEvent>>,
    /// The events that came after `MAX_EVENTS`.
    pub dropped: RelaxedCounter,
}

/// Where one thread's spans go. It is chosen when a body starts.
pub(crate) struct Tracer {
    rank: usize,
    worker: usize,
    subscriber: Option<Dispatch>,
    timeline: Option<Arc<Timeline>>,
    handler_name: fn(usize) -> &'static str,
}

impl Tracer {
    /// Returns `None` if there is no timeline, and no subscriber wants spans.
    pub fn new(
        rank: usize,
        worker: usize,
        timeline: Option<Arc<Timeline>>,
        handler_name: fn(usize) -> &'static str,
    ) -> Option<Box<Self>> {
        let mut subscriber = None;
        log::with_subscriber(|| {
            if tracing::span_enabled!(target: "rankwire", Level::DEBUG) {
                subscriber = Some(dispatcher::get_default(Dispatch::clone));
            }
        });
        (timeline.is_some() || subscriber.is_some())
            .then(|| Box::new(Self { rank, worker, subscriber, timeline, handler_name }))
    }

    /// Begins a span.
    #[cold]
    #[inline(never)]
    pub fn begin(&self, kind: SpanKind) -> Box<SpanGuard<'_>> {
        let &Self { rank, worker, handler_name, .. } = self;
        macro_rules! span {
            ($level:ident, $name:literal $(, $($fields:tt)+)?) => {
                tracing::span!(target: "rankwire", Level::$level, $name, rank, worker $(, $($fields)+)?)
            };
        }
        let enter = || {
            let span = match kind {
                SpanKind::Body => span!(DEBUG, "body"),
                SpanKind::Collective(name) => span!(DEBUG, "collective", name),
                SpanKind::Handler { id, caller, calls } => {
                    span!(TRACE, "handler", name = handler_name(id as usize), caller, calls)
                }
                SpanKind::FullLane { to } => span!(TRACE, "full_lane", to),
                SpanKind::Sleep => span!(TRACE, "sleep"),
            };
            span.entered()
        };
        let span = self.subscriber.as_ref().map(|to| dispatcher::with_default(to, enter));
        Box::new(SpanGuard { tracer: self, kind, start: clock::now(), span })
    }
}

/// An open span, which ends when this is dropped.
pub(crate) struct SpanGuard<'a> {
    tracer: &'a Tracer,
    kind: SpanKind,
    start: Instant,
    span: Option<EnteredSpan>,
}

impl Drop for SpanGuard<'_> {
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        if let Some(timeline) = &self.tracer.timeline {
            let mut events = lock(&timeline.events);
            if events.len() < MAX_EVENTS {
                events.push(TimelineEvent {
                    kind: self.kind,
                    start: self.start,
                    end: clock::now(),
                });
            } else {
                timeline.dropped.add(1);
            }
        }
        // A subscriber closes a span through whichever is the default then.
        if let Some(subscriber) = &self.tracer.subscriber {
            dispatcher::with_default(subscriber, || drop(self.span.take()));
        }
    }
}
