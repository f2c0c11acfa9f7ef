//! Benchmarks of the crate's parts: `cargo bench -p rankwire-benches [-- FILTER]`.

mod allocator;
mod codec;
mod ring;
mod schedules;

fn main() {
    let mut criterion = criterion::Criterion::default().configure_from_args();
    for measure in [codec::measure, ring::measure, allocator::measure, schedules::measure] {
        measure(&mut criterion);
    }
    criterion.final_summary();
}
