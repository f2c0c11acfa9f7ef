//! The memory that the ranks of a host share, for lanes and for buffers.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::sys::mapping::{Mapping, memory_file};
use crate::units::Size;

/// Maps the two parts of `file`, or of memory that no other process has.
pub(super) fn map(file: Option<OwnedFd>, sizes: [usize; 2]) -> Result<[Arc<Mapping>; 2]> {
    let map = |offset, len| match &file {
        Some(file) => Mapping::shared(file, offset, len),
        // Under strict overcommit private memory is charged in full, and a file's only as used.
        None => Mapping::private(len).or_else(|_| Mapping::shared(memory_file(len)?, 0, len)),
    };
    let mapped = map(0, sizes[0]).and_then(|lanes| Ok([lanes, map(sizes[0], sizes[1])?]));
    mapped.map(|parts| parts.map(Arc::new)).map_err(|error| {
        Error::startup(format!(
            "cannot map {} of address space for lanes and buffers: {error}. Raise ulimit -v, or lower \
             RANKWIRE_LANE_BYTES and RANKWIRE_MEMORY_LIMIT.",
            Size(sizes[0] + sizes[1]),
        ))
    })
}
