//! The reports that a job writes when it ends.

pub(super) mod summary;
pub(super) mod timeline;
