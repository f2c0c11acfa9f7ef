//! The time that one member of a multicast takes to work out all its moves.

use std::hint::black_box;

use criterion::Criterion;
use rankwire::Schedule::{BinomialPipeline, BinomialTree, Chain, Sequential};
use rankwire::internals::parts::blocks_received;

const BLOCKS: usize = 256;

pub fn measure(criterion: &mut Criterion) {
    for schedule in [Sequential, Chain, BinomialTree, BinomialPipeline] {
        for members in [5, 512, 1000] {
            let name = format!("schedules/{schedule:?}/{members} members");
            criterion.bench_function(&name, |bencher| {
                bencher.iter(|| {
                    let blocks =
                        blocks_received(black_box(schedule), black_box(members), BLOCKS, 1);
                    assert_eq!(blocks, BLOCKS);
                })
            });
        }
    }
}
