//! The clock, parking, threads, random numbers and the bootstrap: all that a job takes from its
//! surroundings besides memory and a network. The layers above reach them only here, so that a
//! [`simulation`] can replace them.

pub(crate) mod backoff;
pub(crate) mod blocking_pool;
pub(crate) mod bootstrap;
pub(crate) mod clock;
pub(crate) mod host;
pub(crate) mod parking;
pub(crate) mod random;
pub(crate) mod scoped_pool;
pub(crate) mod simulation;
pub(crate) mod thread;
