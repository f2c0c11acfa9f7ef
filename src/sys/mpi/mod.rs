//! Wrappers of MPI.

mod comm;
mod request;

pub(crate) use comm::{Comm, FIRST_FREE_TAG, abort};
pub(crate) use request::{Request, SendMode, Status};
