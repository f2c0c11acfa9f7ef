//! Lock-free structures and the protocols for sleeping.

pub(crate) mod access_count;
pub(crate) mod biased_lock;
pub(crate) mod doorbell;
pub(crate) mod fastbox;
pub(crate) mod primitives;
pub(crate) mod room_flag;
pub(crate) mod spsc;
