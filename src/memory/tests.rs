//! The allocators against a model: a list of live blocks, each filled with its own byte.
#![allow(unsafe_code)]

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::error::ErrorKind;
use crate::sys::mapping::{Mapping, memory_file};

const LIMIT: usize = 16 << 20;

/// Two ranks of one host, each with two zones.
fn ranks() -> [Arc<HostMemory>; 2] {
    let limits = [Limits::new(Some(LIMIT), 1 << 20); 2];
    let bytes = 2 * limits[0].address_space();
    let file = memory_file(bytes).unwrap();
    [0, 1].map(|own| {
        HostMemory::new(Mapping::shared(&file, 0, bytes).unwrap(), &limits, own, &[None, None])
    })
}

#[derive(Clone, Debug)]
enum Step {
    Allocate { zone: usize, len: usize },
    Free(prop::sample::Index),
    FreeOnAnotherThread(prop::sample::Index),
    FreeOnAnotherRank(prop::sample::Index),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let len = prop_oneof![4 => 1..600usize, 3 => 1..300_000usize, 1 => 1..5_000_000usize];
    let step = prop_oneof![
        5 => (0..2usize, len).prop_map(|(zone, len)| Step::Allocate { zone, len }),
        2 => any::<prop::sample::Index>().prop_map(Step::Free),
        1 => any::<prop::sample::Index>().prop_map(Step::FreeOnAnotherThread),
        1 => any::<prop::sample::Index>().prop_map(Step::FreeOnAnotherRank),
    ];
    prop::collection::vec(step, 0..200)
}

fn run(steps: Vec<Step>, [own, other]: &[Arc<HostMemory>; 2]) {
    let mut live: Vec<(Block, u8)> = Vec::new();
    let is_intact = |(block, mark): &(Block, u8)| {
        block.iter().step_by(61).chain(block.last()).all(|byte| byte == mark)
    };
    for (nth, step) in steps.into_iter().enumerate() {
        let mut pick = |index: prop::sample::Index| {
            let entry = (!live.is_empty()).then(|| live.swap_remove(index.index(live.len())));
            entry.inspect(|entry| assert!(is_intact(entry)))
        };
        match step {
            Step::Allocate { zone, len } => {
                match Allocator::new(own, zone).allocate(Purpose::Buffers, len) {
                    Ok(mut block) => {
                        let range = block.range();
                        assert!(block.len() == len && block.as_ptr().addr().is_multiple_of(64));
                        assert!(live.iter().all(|(other, _)| other.range().end <= range.start
                            || range.end <= other.range().start));
                        block.fill(nth as u8);
                        live.push((block, nth as u8));
                    }
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::Memory);
                        assert!(
                            !live.is_empty()
                                && own.reserved(Purpose::Buffers) + len.next_multiple_of(2 << 20)
                                    > LIMIT
                        );
                    }
                }
            }
            Step::Free(index) => drop(pick(index)),
            Step::FreeOnAnotherThread(index) => {
                let entry = pick(index);
                std::thread::spawn(move || drop(entry)).join().unwrap();
            }
            Step::FreeOnAnotherRank(index) => {
                let moved = pick(index).map(|(block, mark)| {
                    // SAFETY: the ticket is fresh, and both ranks map one file.
                    (unsafe { Block::redeem(other, block.into_ticket()) }, mark)
                });
                assert!(moved.iter().all(is_intact));
            }
        }
        assert!(own.reserved(Purpose::Buffers) <= LIMIT);
    }
    assert!(live.iter().all(is_intact));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 60,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn blocks_never_overlap_and_everything_freed_can_be_had_again(steps in steps()) {
        let ranks = ranks();
        let allocator = Allocator::new(&ranks[0], 0);
        allocator.with_cache(|| {
            run(steps, &ranks);
            allocator.allocate(Purpose::Buffers, LIMIT).unwrap();
        });
    }
}

#[test]
fn a_zone_starts_small_and_then_grows_by_large_chunks() {
    let [memory, _] = ranks();
    let allocator = Allocator::new(&memory, 0);
    assert_eq!(memory.reserved(Purpose::Buffers), 0);
    let mut reserved = Vec::new();
    let allocate = || {
        allocator
            .allocate(Purpose::Buffers, 4096)
            .ok()
            .inspect(|_| reserved.push(memory.reserved(Purpose::Buffers) >> 20))
    };
    let blocks: Vec<_> = std::iter::from_fn(allocate).collect();
    reserved.dedup();
    assert_eq!((blocks.len(), reserved), (LIMIT / 4096, vec![2, 4, 8, 16]));
}

#[test]
fn threads_that_start_at_once_share_the_only_chunk_that_the_limit_allows() {
    let limits = [Limits::new(Some(2 << 20), 1 << 20)];
    for _ in 0..200 {
        let mapping = Mapping::private(limits[0].address_space()).unwrap();
        let allocator = Allocator::new(&HostMemory::new(mapping, &limits, 0, &[None]), 0);
        let start = std::sync::Barrier::new(4);
        let allocate = || {
            start.wait();
            allocator.allocate(Purpose::Buffers, 64)
        };
        std::thread::scope(|scope| {
            let blocks = [(); 4].map(|()| scope.spawn(allocate)).map(|thread| thread.join());
            blocks.into_iter().for_each(|block| assert_eq!(block.unwrap().unwrap().len(), 64));
        });
    }
}
