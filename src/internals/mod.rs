//! Items for the `rankwire` command, the benchmarks and the fuzz targets. They may change in any
//! release.

mod fuzz;
#[expect(missing_docs, reason = "the module is hidden")]
mod info;
pub mod parts;
mod wide_host;

pub use fuzz::{decode_all, sample_frame};
pub use info::*;
pub use wide_host::WideHost;

pub use crate::config::Setting;
#[cfg(feature = "mpi")]
pub use crate::sys::singleton::prepare_mpi;
pub use crate::transport::net::PortInUse;
pub use crate::units::Size;
