//! What it costs one member of a multicast to work out all its moves.

#[allow(dead_code)]
#[path = "../src/protocol/multicast/schedule.rs"]
mod product;

use std::hint::black_box;

use criterion::Criterion;
use product::Schedule::{BinomialPipeline, BinomialTree, Chain, Sequential};

const BLOCKS: usize = 256;

pub fn measure(criterion: &mut Criterion) {
    for schedule in [Sequential, Chain, BinomialTree, BinomialPipeline] {
        for members in [5, 512, 1000] {
            let name = format!("schedules/{schedule:?}/{members} members");
            criterion.bench_function(&name, |bencher| {
                bencher.iter(|| {
                    let moves = black_box(schedule).moves(black_box(members), BLOCKS, 1);
                    assert_eq!(moves.filter(|one| one.to == 1).count(), BLOCKS);
                })
            });
        }
    }
}
