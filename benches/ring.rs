//! Packets through a ring and a fast box on one thread: their own work, with no line moving between
//! cores.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use rankwire::internals::parts::Ring;

const CAPACITY: usize = 256 << 10;

pub fn measure(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    for len in [8, 1024, 16 << 10] {
        let ([mut ring, _], packet) = (Ring::pair(CAPACITY).unwrap(), vec![1; len]);
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(format!("push and pop {len} bytes"), |bencher| {
            bencher.iter(|| {
                assert!(ring.push(black_box(&packet)));
                assert!(ring.pop(|bytes| black_box(bytes).len() == len));
            })
        });
    }
    let (mut rings, packet) = (Ring::pair(CAPACITY).unwrap(), [1; 8]);
    group.throughput(Throughput::Bytes(2 * packet.len() as u64));
    group.bench_function("8 bytes each way by the fast box", |bencher| {
        bencher.iter(|| {
            for ring in &mut rings {
                assert!(ring.push_fastbox(black_box(&packet)));
                assert!(ring.pop(|bytes| black_box(bytes).len() == packet.len()));
            }
        })
    });
}
