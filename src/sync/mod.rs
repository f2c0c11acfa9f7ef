//! Lock-free structures and the protocols for sleeping.

pub(crate) mod access_count;
pub(crate) mod biased_lock;
pub(crate) mod doorbell;
pub(crate) mod event_count;
pub(crate) mod fastbox;
#[cfg(all(test, loom))]
pub(crate) mod models;
pub(crate) mod mpsc;
pub(crate) mod primitives;
pub(crate) mod room_flag;
pub(crate) mod spsc;
