//! The program's own `tracing` spans, for the timeline.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};
use std::time::Instant;

use tracing::dispatcher::{self, DefaultGuard};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use super::trace::MAX_EVENTS;
use crate::log::{Origin, SpansOnly};
use crate::platform::clock;
use crate::sys::sync::lock;

/// The names and values of a span's fields.
type Fields = Vec<(&'static str, String)>;

/// The thread that a span was entered on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SpanThread {
    /// The worker or service thread with this id.
    Job(usize),
    /// Any other, with the kernel's id for it and its name.
    Other(usize, Arc<str>),
}

/// One stay of a thread in one of the program's spans.
pub(crate) struct ProgramSpan {
    pub name: &'static str,
    pub fields: Arc<Fields>,
    pub thread: SpanThread,
    pub start: Instant,
    pub end: Instant,
}

/// The program's spans in one rank.
#[derive(Default)]
pub(crate) struct ProgramSpans {
    /// The spans that have ended, and the count of those that came after `MAX_EVENTS`.
    pub ended: Mutex<(Vec<ProgramSpan>, u64)>,
    /// The subscriber for threads that have none.
    subscriber: OnceLock<Dispatch>,
}

/// The spans of the process's latest job with a timeline.
static LATEST: RwLock<Weak<ProgramSpans>> = RwLock::new(Weak::new());

impl ProgramSpans {
    /// Starts to collect what the program's [`timeline_layer`] sees, until the result is dropped.
    pub fn start() -> Arc<Self> {
        let spans = Arc::default();
        *LATEST.write().expect("nothing under this lock panics") = Arc::downgrade(&spans);
        spans
    }

    /// Collects the calling thread's spans until the guard is dropped, unless the program has a subscriber.
    pub fn subscribe(self: &Arc<Self>) -> Option<DefaultGuard> {
        let make = || {
            let layer = TimelineLayer(Some(Arc::downgrade(self)));
            tracing_subscriber::registry().with(SpansOnly).with(layer).into()
        };
        let has_none = dispatcher::get_default(Dispatch::is::<NoSubscriber>);
        has_none.then(|| dispatcher::set_default(self.subscriber.get_or_init(make)))
    }

    /// Whether the calling thread has a subscriber that keeps its spans from the timeline.
    pub fn are_hidden() -> bool {
        dispatcher::get_default(|own| !own.is::<NoSubscriber>() && !own.is::<TimelineLayer>())
    }
}

/// Returns a layer for the program's own `tracing` subscriber, which puts the spans of all its threads on
/// the timeline of `RANKWIRE_TIMELINE`. It records nothing in a job without one.
///
/// A program with no subscriber does not need it: the spans of its bodies and handlers are recorded anyway.
///
/// ```
/// use tracing_subscriber::prelude::*;
///
/// let subscriber = tracing_subscriber::registry().with(tracing_subscriber::fmt::layer());
/// let _default = subscriber.with(rankwire::timeline_layer()).set_default();
/// ```
pub fn timeline_layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    TimelineLayer(None)
}

/// A layer that records into the spans that it names, or else into the latest job's.
struct TimelineLayer(Option<Weak<ProgramSpans>>);

/// The extension of a span that is being recorded.
struct Recorded {
    fields: Arc<Fields>,
    /// When each stay that has not ended began, the latest last.
    entered: Vec<(SpanThread, Instant)>,
}

impl TimelineLayer {
    fn spans(&self) -> Option<Arc<ProgramSpans>> {
        self.0.as_ref().map_or_else(|| LATEST.read().ok()?.upgrade(), Weak::upgrade)
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for TimelineLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        // The runtime puts its own spans on the timeline itself.
        let is_wanted = attributes.metadata().target() != "rankwire" && self.spans().is_some();
        if let Some(span) = context.span(id).filter(|_| is_wanted) {
            let mut fields = Fields::new();
            attributes.record(&mut FieldVisitor(&mut fields));
            span.extensions_mut().replace(Recorded { fields: fields.into(), entered: Vec::new() });
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        with_recorded(id, &context, |_, recorded| {
            values.record(&mut FieldVisitor(Arc::make_mut(&mut recorded.fields)));
        });
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        with_recorded(id, &context, |_, recorded| {
            recorded.entered.push((this_thread(), clock::now()))
        });
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        with_recorded(id, &context, |name, Recorded { fields, entered }| {
            let own = this_thread();
            let stay = entered.iter().rposition(|(thread, _)| *thread == own);
            let Some(((thread, start), spans)) =
                stay.map(|nth| entered.remove(nth)).zip(self.spans())
            else {
                return;
            };
            let (ended, dropped) = &mut *lock(&spans.ended);
            if ended.len() < MAX_EVENTS {
                ended.push(ProgramSpan {
                    name,
                    fields: fields.clone(),
                    thread,
                    start,
                    end: clock::now(),
                });
            } else {
                *dropped += 1;
            }
        });
    }
}

/// Runs `f` with a span's name and extension, if it is being recorded.
fn with_recorded<S: Subscriber + for<'a> LookupSpan<'a>>(
    id: &Id,
    context: &Context<'_, S>,
    f: impl FnOnce(&'static str, &mut Recorded),
) {
    if let Some(span) = context.span(id)
        && let Some(recorded) = span.extensions_mut().get_mut()
    {
        f(span.name(), recorded);
    }
}

fn this_thread() -> SpanThread {
    fn other() -> SpanThread {
        let id = rustix::thread::gettid().as_raw_nonzero().get() as usize;
        SpanThread::Other(id, std::thread::current().name().unwrap_or("thread").into())
    }
    thread_local! {
        static OTHER: SpanThread = other();
    }
    let cached = || OTHER.try_with(SpanThread::clone).unwrap_or_else(|_| other());
    Origin::current().worker.map_or_else(cached, SpanThread::Job)
}

/// Sets fields to the text of their values.
struct FieldVisitor<'a>(&'a mut Fields);

impl Visit for FieldVisitor<'_> {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0.retain(|(name, _)| *name != field.name());
        self.0.push((field.name(), format!("{value:?}")));
    }
}
