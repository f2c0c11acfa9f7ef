//! `cargo bench -p rankwire-benches [-- FILTER]`. Private parts are built from their own source.

mod allocator;
mod codec;
mod ring;
mod schedules;

/// Stands where the product's `sys` does.
mod sys {
    pub use std::sync::atomic as sync;
}

fn main() {
    let mut criterion = criterion::Criterion::default().configure_from_args();
    for measure in [codec::measure, ring::measure, allocator::measure, schedules::measure] {
        measure(&mut criterion);
    }
    criterion.final_summary();
}
