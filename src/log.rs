//! Events go to the program's `tracing` subscriber or, if it has none, to standard error.

use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

// Never installed globally: that would make the program's own, later, installation fail.
static FALLBACK: OnceLock<Dispatch> = OnceLock::new();

/// Sets the level of the fallback. The first call in a process wins.
pub(crate) fn init(level: LevelFilter) -> &'static Dispatch {
    FALLBACK.get_or_init(|| {
        let format =
            tracing_subscriber::fmt().without_time().with_ansi(false).with_writer(std::io::stderr);
        format.with_max_level(level).finish().into()
    })
}

pub(crate) fn with_subscriber(emit: impl FnOnce()) {
    if dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
        dispatcher::with_default(init(LevelFilter::WARN), emit);
    } else {
        emit();
    }
}

/// `report!(warn, "...")` is `tracing::warn!("...")`, heard with or without a subscriber.
macro_rules! report {
    ($level:ident, $($event:tt)+) => {
        $crate::log::with_subscriber(|| tracing::$level!(target: "rankwire", $($event)+))
    };
}
pub(crate) use report;
