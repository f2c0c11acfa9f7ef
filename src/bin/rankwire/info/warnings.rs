//! Keeps what the library warns of, for the list of problems.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::Outcome;

#[derive(Clone)]
pub struct Warnings {
    kept: Arc<Mutex<Vec<String>>>,
    also: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Warnings {
    /// Starts to keep the warnings, and passes each to `also` as it comes.
    pub fn collect(also: impl Fn(&str) + Send + Sync + 'static) -> Outcome<Self> {
        let warnings = Self { kept: Arc::default(), also: Arc::new(also) };
        let subscriber =
            tracing_subscriber::registry().with(LevelFilter::WARN).with(warnings.clone());
        tracing::subscriber::set_global_default(subscriber)?;
        Ok(warnings)
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.kept.lock().expect("nothing panics under it"))
    }
}

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                // At once too, in case the job never gets as far as the report.
                let text = format!("{value:?}");
                eprintln!("rankwire: {text}");
                (self.also)(&text);
                self.kept.lock().expect("nothing panics under it").push(text);
            }
        });
    }
}
