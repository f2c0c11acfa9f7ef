//! `cargo bench -p rankwire-benches [-- FILTER]`. Private parts are built from their own source.

mod allocator;
mod codec;
mod ring;
mod schedules;
#[allow(dead_code)]
#[path = "../src/transport/shm/shuttle.rs"]
mod shuttle;

/// Stands where the product's `sys` does.
mod sys {
    pub use std::sync::atomic as sync;

    pub mod copy {
        pub fn prefetch_for_write(_: *const u8) {}
    }
}

fn main() {
    let mut criterion = criterion::Criterion::default().configure_from_args();
    for measure in [codec::measure, ring::measure, allocator::measure, schedules::measure] {
        measure(&mut criterion);
    }
    criterion.final_summary();
}
