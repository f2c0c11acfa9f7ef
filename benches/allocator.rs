//! Taking and freeing buffers, beside the system's allocator.

use criterion::Criterion;
use rankwire::{Config, Runtime};

/// The buffers in a burst: more than a thread's cache holds, so that the zone's heap takes part.
const BURST: usize = 1000;

pub fn measure(criterion: &mut Criterion) {
    let runtime = Runtime::init(Config::new().standalone()).unwrap();
    let measured = runtime.attach(0, |w| {
        for len in [64, 4 << 10, 64 << 10] {
            let mut group = criterion.benchmark_group(format!("allocator/{len} bytes"));
            let ours = || w.buffer_unfilled::<u8>(len).unwrap();
            let system = || Vec::<u8>::with_capacity(len);
            group.bench_function("rankwire/one", |bencher| bencher.iter(ours));
            group.bench_function("system/one", |bencher| bencher.iter(system));
            group.bench_function("rankwire/burst", |bencher| bencher.iter(|| burst(ours)));
            group.bench_function("system/burst", |bencher| bencher.iter(|| burst(system)));
        }
        Ok(())
    });
    measured.and_then(|()| runtime.finish()).unwrap();
}

fn burst<T>(allocate: impl FnMut() -> T) -> Vec<T> {
    std::iter::repeat_with(allocate).take(BURST).collect()
}
