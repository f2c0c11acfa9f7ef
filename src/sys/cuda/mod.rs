//! The CUDA driver, which is loaded on first use.

mod context;
mod driver;
mod event;
mod memory;
mod view;

pub(crate) use context::Device;
pub(crate) use driver::{bus_address, count};
pub(crate) use event::Event;
pub(crate) use memory::Memory;
