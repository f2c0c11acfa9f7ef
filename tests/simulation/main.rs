//! The simulation, and the runtime's protocols under it.
//!
//! `RANKWIRE_SEED=0..5000 cargo test --test simulation protocols::` tries more seeds.

mod arrays;
mod clients;
#[path = "../common/mod.rs"]
mod common;
mod failures;
mod hosts;
mod limits;
mod mix;
mod planted;
mod protocols;
mod replay;
mod routing;
