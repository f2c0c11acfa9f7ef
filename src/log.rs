//! Logging. Events go to the program's `tracing` subscriber or, if it has none, to standard error.

use std::cell::Cell;
use std::fmt;
use std::sync::OnceLock;
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Metadata, Subscriber, dispatcher};
use tracing_subscriber::fmt::format::{FmtSpan, Writer};
use tracing_subscriber::fmt::time::{FormatTime, uptime};
use tracing_subscriber::layer::{Context, Layer};

// The subscriber for a program that has none. It is never installed globally, since that would make
// the program's own, later, installation fail.
static FALLBACK: OnceLock<Dispatch> = OnceLock::new();

/// Makes the fallback subscriber with this level, and returns it. The first call in a process wins.
pub(crate) fn init(level: LevelFilter) -> &'static Dispatch {
    FALLBACK.get_or_init(|| {
        let format = tracing_subscriber::fmt()
            .with_ansi(false)
            .with_writer(std::io::stderr)
            .with_max_level(level);
        if level >= LevelFilter::DEBUG {
            format.with_timer(uptime()).with_span_events(FmtSpan::CLOSE).finish().into()
        } else {
            format.without_time().finish().into()
        }
    })
}

/// Returns the subscriber of a simulation: the program's, or else one that stamps each line with
/// `time`, and whose output a test captures.
pub(crate) fn for_simulation(level: LevelFilter, time: fn() -> Duration) -> Dispatch {
    struct Timer(fn() -> Duration);
    impl FormatTime for Timer {
        fn format_time(&self, out: &mut Writer<'_>) -> fmt::Result {
            write!(out, "{:.9}s", self.0().as_secs_f64())
        }
    }

    program_subscriber().unwrap_or_else(|| {
        let format = tracing_subscriber::fmt().with_ansi(false).with_test_writer();
        // A span's closing event would give its real duration, so only its start is logged.
        format.with_max_level(level).with_timer(Timer(time)).with_span_events(FmtSpan::NEW).into()
    })
}

/// A layer that marks a subscriber as the runtime's own, which only records the program's spans.
pub(crate) struct SpansOnly;

impl<S: Subscriber> Layer<S> for SpansOnly {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.is_span()
    }
}

fn program_subscriber() -> Option<Dispatch> {
    dispatcher::get_default(|current| (!current.is::<NoSubscriber>()).then(|| current.clone()))
}

/// Runs `emit` under the program's subscriber, or under the fallback if there is none.
pub(crate) fn with_subscriber(emit: impl FnOnce()) {
    if dispatcher::get_default(|current| current.is::<NoSubscriber>() || current.is::<SpansOnly>())
    {
        dispatcher::with_default(init(LevelFilter::WARN), emit);
    } else {
        emit();
    }
}

/// The rank and the worker that the calling thread's events come from.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub rank: Option<usize>,
    pub worker: Option<usize>,
}

thread_local! {
    static ORIGIN: Cell<Origin> = const { Cell::new(Origin { rank: None, worker: None }) };
}

/// A guard that restores the thread's earlier origin when dropped.
pub(crate) struct OriginGuard(Origin);

impl Origin {
    #[inline]
    pub fn current() -> Self {
        ORIGIN.get()
    }

    /// Sets the calling thread's origin, until the guard is dropped.
    pub fn thread(rank: usize, worker: Option<usize>) -> OriginGuard {
        OriginGuard(ORIGIN.replace(Self { rank: Some(rank), worker }))
    }
}

impl Drop for OriginGuard {
    fn drop(&mut self) {
        ORIGIN.set(self.0);
    }
}

/// Makes the main function of a new thread log as its parent does, to the parent's subscriber.
pub(crate) fn inherit(main: impl FnOnce() + Send) -> impl FnOnce() + Send {
    let (subscriber, rank) = (program_subscriber(), Origin::current().rank);
    move || {
        ORIGIN.set(Origin { rank, worker: None });
        let _default = subscriber.as_ref().map(dispatcher::set_default);
        main();
    }
}

/// Logs an event. `report!(warn, "...")` is `tracing::warn!("...")` with the fields `rank` and
/// `worker`, and works with or without a subscriber.
macro_rules! report {
    ($level:ident, $($event:tt)+) => {
        $crate::log::with_subscriber(|| {
            tracing::$level!(
                target: "rankwire",
                rank = $crate::log::Origin::current().rank,
                worker = $crate::log::Origin::current().worker,
                $($event)+
            )
        })
    };
}
pub(crate) use report;
