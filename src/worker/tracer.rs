//! Stretches of a thread's time, as `tracing` spans and as events of the timeline.

use std::panic::Location;
use std::sync::Arc;
use std::time::Instant;

use tracing::span::EnteredSpan;
use tracing::{Dispatch, Level, dispatcher};

use super::Worker;
use super::handler::Handler;
use crate::log;
use crate::sys::sync::lock;

/// For each thread: about 50 MB of memory, and twice that in the file.
const MAX_EVENTS: usize = 1 << 20;

/// A collective that a worker is in.
#[derive(Clone)]
pub(crate) struct Meeting {
    pub name: &'static str,
    pub team: u64,
    /// `None` for all workers.
    pub members: Option<Arc<[usize]>>,
    /// The line of the program that entered it, if any did.
    pub site: Option<&'static Location<'static>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Stretch {
    Body,
    Collective(&'static str),
    /// The calls of one run.
    Handler {
        id: u32,
        caller: u32,
        calls: u32,
    },
    FullLane {
        to: u32,
    },
    Sleep,
}

pub(crate) struct Event {
    pub stretch: Stretch,
    pub start: Instant,
    pub end: Instant,
}

/// Who listens to a thread. It is settled when a body starts.
pub(super) struct Tracer {
    subscriber: Option<Dispatch>,
    timeline: bool,
}

impl Tracer {
    /// `None` if nobody does.
    pub fn new(timeline: bool) -> Option<Box<Self>> {
        let mut subscriber = None;
        log::with_subscriber(|| {
            if tracing::span_enabled!(target: "rankwire", Level::DEBUG) {
                subscriber = Some(dispatcher::get_default(Dispatch::clone));
            }
        });
        (timeline || subscriber.is_some()).then(|| Box::new(Self { subscriber, timeline }))
    }
}

/// Ends its stretch when dropped.
pub(crate) struct Traced<'a> {
    w: &'a Worker,
    tracer: &'a Tracer,
    stretch: Stretch,
    start: Instant,
    span: Option<EnteredSpan>,
}

/// Marks a worker as inside a collective, until dropped. If all workers take part, the drop also
/// begins the next epoch, so nothing that it waits for may be sent once another has left.
pub(crate) struct Attendance<'a> {
    w: &'a Worker,
    ends_epoch: bool,
    _traced: Option<Box<Traced<'a>>>,
}

impl Worker {
    #[inline]
    pub(crate) fn trace(&self, stretch: Stretch) -> Option<Box<Traced<'_>>> {
        self.0.tracer.as_deref().map(|tracer| Traced::begin(self, tracer, stretch))
    }

    /// `None` inside another collective, of which this one is then a part.
    #[inline]
    pub(crate) fn attend(&self, meeting: impl FnOnce() -> Meeting) -> Option<Attendance<'_>> {
        let activity = &self.0.seat.activity;
        if activity.is_in_collective() {
            return None;
        }
        let meeting = meeting();
        let ends_epoch =
            meeting.members.as_ref().is_none_or(|members| members.len() == self.size());
        let name = lock(&activity.meeting).insert(meeting).name;
        activity.collectives.add(1);
        activity.set_in_collective(true);
        Some(Attendance { w: self, ends_epoch, _traced: self.trace(Stretch::Collective(name)) })
    }
}

impl Drop for Attendance<'_> {
    #[inline]
    fn drop(&mut self) {
        let activity = &self.w.0.seat.activity;
        activity.set_in_collective(false);
        if self.ends_epoch && !self.w.collectives_have_failed() {
            activity.set_epoch(activity.epoch() + 1);
        }
    }
}

impl<'a> Traced<'a> {
    #[cold]
    #[inline(never)]
    fn begin(w: &'a Worker, tracer: &'a Tracer, stretch: Stretch) -> Box<Self> {
        let (rank, worker) = (w.rank(), w.id());
        macro_rules! span {
            ($level:ident, $name:literal $(, $($fields:tt)+)?) => {
                tracing::span!(target: "rankwire", Level::$level, $name, rank, worker $(, $($fields)+)?)
            };
        }
        let enter = || {
            let span = match stretch {
                Stretch::Body => span!(DEBUG, "body"),
                Stretch::Collective(name) => span!(DEBUG, "collective", name),
                Stretch::Handler { id, caller, calls } => {
                    span!(TRACE, "handler", name = Handler::name(id as usize), caller, calls)
                }
                Stretch::FullLane { to } => span!(TRACE, "full_lane", to),
                Stretch::Sleep => span!(TRACE, "sleep"),
            };
            span.entered()
        };
        let span = tracer.subscriber.as_ref().map(|to| dispatcher::with_default(to, enter));
        Box::new(Self { w, tracer, stretch, start: Instant::now(), span })
    }
}

impl Drop for Traced<'_> {
    #[cold]
    #[inline(never)]
    fn drop(&mut self) {
        if self.tracer.timeline {
            let activity = &self.w.0.seat.activity;
            let mut events = lock(&activity.timeline);
            if events.len() < MAX_EVENTS {
                events.push(Event {
                    stretch: self.stretch,
                    start: self.start,
                    end: Instant::now(),
                });
            } else {
                activity.events_dropped.add(1);
            }
        }
        // A subscriber closes a span through whichever is the default then.
        if let Some(subscriber) = &self.tracer.subscriber {
            dispatcher::with_default(subscriber, || drop(self.span.take()));
        }
    }
}
