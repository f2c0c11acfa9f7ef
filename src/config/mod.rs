//! The settings of a job: what a program can set, and the values in force.

mod builder;
mod devices;
mod options;
mod settings;

pub use builder::Config;
#[cfg(all(test, any(feature = "verbs", feature = "verbs-dlopen")))]
pub(crate) use devices::DeviceList;
pub use options::{CompletionQueues, Connect, Idle, Routing, Transport};
pub use settings::Setting;
#[cfg(feature = "mpi")]
pub(crate) use settings::TEST_JOB_VARIABLE;
pub(crate) use settings::{SEED_VARIABLE, Settings};
