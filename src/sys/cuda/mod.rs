//! The CUDA driver, which is loaded on first use.

mod api;
mod context;
mod driver;
mod event;
mod memory;
mod view;
mod work;

pub(crate) use context::Device;
pub(crate) use driver::{Properties, count, describe};
pub(crate) use event::Event;
pub(crate) use memory::Memory;
