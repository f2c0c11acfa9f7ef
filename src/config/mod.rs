//! The settings of a job: what a program can set, and the values in force.

mod builder;
mod options;
mod settings;

pub use builder::Config;
pub use options::{CompletionQueues, Connect, Idle, Routing, Transport};
pub use settings::Setting;
#[cfg(feature = "mpi")]
pub(crate) use settings::TEST_JOB_VARIABLE;
pub(crate) use settings::{SEED_VARIABLE, Settings};
