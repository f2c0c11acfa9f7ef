//! Checkpoints: containers and the program's own values, saved in a folder that all hosts share. A job
//! of any size can load them.
//!
//! ```
//! use rankwire::checkpoint::{self, Checkpoint};
//! use rankwire::containers::{Array, Layout};
//! use rankwire::Config;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! rankwire::run(Config::new().standalone().workers(3), |w| {
//!     let squares = Array::new(w, 100, Layout::Block, |index| (index * index) as f64)?;
//!     checkpoint::save(w, &folder, |saver| {
//!         saver.array("squares", squares)?;
//!         Ok(saver.value("step", &7u32)?)
//!     })?;
//!     Ok(())
//! })?;
//!
//! rankwire::run(Config::new().standalone().workers(2), |w| {
//!     let saved = Checkpoint::open(w, &folder)?.ok_or("nothing was saved")?;
//!     assert_eq!(saved.array::<f64>(w, "squares")?.get(w, 9).wait()?, 81.0);
//!     assert_eq!(saved.value::<u32>("step", 0)?, 7);
//!     Ok(())
//! })?;
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! The manual's page on checkpoints has the guarantees and the format.

mod errors;
mod file;
mod folder;
mod format;
mod load;
mod load_array;
mod load_map;
mod reader;
mod redistribute;
mod save;
mod writer;

pub use load::Checkpoint;
pub use save::{Saver, save};
