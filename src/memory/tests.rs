//! The allocators against a model: a list of live blocks, each filled with its own byte.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::allocator::Allocator;
use super::block::Block;
use super::heap::Purpose;
use super::host::HostMemory;
use super::limits::HeapLimits;
use super::region_table::RegionTable;
use super::registration::{Registered, Registrar, RemoteKey};
use crate::error::ErrorKind;
use crate::sys::mapping::{Mapping, memory_file};

const LIMIT: usize = 16 << 20;

/// Makes two ranks of one host, each with two zones.
fn ranks() -> [Arc<HostMemory>; 2] {
    let limits = [HeapLimits::new(Some(LIMIT), 1 << 20); 2];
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
    TrimIdle,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let len = prop_oneof![4 => 1..600usize, 3 => 1..300_000usize, 1 => 1..5_000_000usize];
    let step = prop_oneof![
        5 => (0..2usize, len).prop_map(|(zone, len)| Step::Allocate { zone, len }),
        2 => any::<prop::sample::Index>().prop_map(Step::Free),
        1 => any::<prop::sample::Index>().prop_map(Step::FreeOnAnotherThread),
        1 => any::<prop::sample::Index>().prop_map(Step::FreeOnAnotherRank),
        1 => Just(Step::TrimIdle),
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
            Step::TrimIdle => own.trim_idle(),
            Step::Free(index) => drop(pick(index)),
            Step::FreeOnAnotherThread(index) => {
                let entry = pick(index);
                std::thread::spawn(move || drop(entry)).join().unwrap();
            }
            Step::FreeOnAnotherRank(index) => {
                let moved = pick(index).map(|(block, mark)| {
                    // SAFETY: the descriptor is fresh, and both ranks map one file.
                    (unsafe { Block::from_descriptor(other, block.into_descriptor()) }, mark)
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
    let limits = [HeapLimits::new(Some(2 << 20), 1 << 20)];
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

/// A device that counts its registrations, and refuses to pin more than `locked_limit` bytes.
#[derive(Default)]
struct Device {
    locked_limit: usize,
    pinned: AtomicUsize,
    registrations: AtomicUsize,
    /// A hook that runs whenever an exposed range is registered or deregistered.
    on_exposed: std::sync::OnceLock<Box<dyn Fn() + Send + Sync>>,
}

struct Pin {
    device: Arc<Device>,
    len: usize,
    exposed: bool,
}

impl Pin {
    fn notify(&self) {
        self.device.on_exposed.get().filter(|_| self.exposed).inspect(|hook| hook());
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.device.pinned.fetch_sub(self.len, SeqCst);
        self.notify();
    }
}

impl Registrar for Arc<Device> {
    fn register_range(
        &self,
        _: &Arc<Mapping>,
        range: &Range<usize>,
        exposed: bool,
    ) -> std::io::Result<Registered> {
        let pin = Pin { device: self.clone(), len: range.len(), exposed };
        if self.pinned.fetch_add(pin.len, SeqCst) + pin.len > self.locked_limit {
            return Err(std::io::ErrorKind::OutOfMemory.into());
        }
        self.registrations.fetch_add(1, SeqCst);
        pin.notify();
        Ok(Registered { local_key: 1, remote_key: RemoteKey::from_bits(1), _owner: Arc::new(pin) })
    }

    fn max_bytes(&self) -> Option<usize> {
        Some(self.locked_limit)
    }
}

const MIB: usize = 1 << 20;

/// Makes a single rank, whose buffers may take 1 GiB.
fn single_rank() -> Allocator {
    let limits = [HeapLimits::new(Some(1 << 30), 1)];
    let mapping = Mapping::private(limits[0].address_space()).unwrap();
    Allocator::new(&HostMemory::new(mapping, &limits, 0, &[None]), 0)
}

fn rank_with_device(locked_limit: usize) -> (Allocator, Arc<Device>) {
    let (allocator, device) =
        (single_rank(), Arc::new(Device { locked_limit, ..Device::default() }));
    allocator.memory.register_with(device.clone());
    (allocator, device)
}

fn blocks(allocator: &Allocator, count: usize, len: usize) -> Vec<Block> {
    (0..count).map(|_| allocator.allocate(Purpose::Buffers, len).unwrap()).collect()
}

#[test]
fn a_workload_that_repeats_soon_needs_no_new_chunk() {
    let (allocator, device) = rank_with_device(usize::MAX);
    let round = || {
        for (count, len) in
            [(64, MIB), (1, 100 * MIB), (3, 40 * MIB), (900, 100_000), (2, 70 * MIB)]
        {
            drop(blocks(&allocator, count, len));
        }
        allocator.memory.trim_idle();
        device.registrations.load(SeqCst)
    };
    let counts: Vec<_> = allocator.with_cache(|| (0..20).map(|_| round()).collect());
    assert_eq!(counts[4], counts[19], "{counts:?}");
}

#[test]
fn an_idle_trim_keeps_what_is_used_between_trims_and_no_more() {
    let allocator = single_rank();
    drop(blocks(&allocator, 1, 100 * MIB));
    let mut left = Vec::new();
    for nth in 0..4 {
        let block = &mut blocks(&allocator, 1, 5 * MIB)[0];
        assert_eq!(std::mem::replace(&mut block[4 * MIB], nth + 1), nth, "its pages are fresh");
        left.push(allocator.memory.reserved(Purpose::Buffers) / MIB);
        allocator.memory.trim_idle();
    }
    for _ in 0..3 {
        left.push(allocator.memory.reserved(Purpose::Buffers) / MIB);
        allocator.memory.trim_idle();
    }
    assert_eq!(left, [100, 100, 6, 6, 6, 6, 0]);
}

#[test]
fn an_idle_trim_leaves_a_small_heap_alone() {
    let allocator = single_rank();
    drop(blocks(&allocator, 3, MIB));
    (0..3).for_each(|_| allocator.memory.trim_idle());
    assert_eq!(allocator.memory.reserved(Purpose::Buffers), 4 * MIB);
}

#[test]
fn a_registered_chunk_goes_back_whole_or_not_at_all() {
    let (allocator, device) = rank_with_device(40 * MIB);
    let pinned_after_trims = || {
        (0..2).for_each(|_| allocator.memory.trim_idle());
        assert_eq!(device.pinned.load(SeqCst), allocator.memory.reserved(Purpose::Buffers));
        device.pinned.load(SeqCst) / MIB
    };
    (10..=40).for_each(|len| drop(blocks(&allocator, 1, len * MIB)));
    let small = blocks(&allocator, 1, 64);
    let refusal = allocator.allocate(Purpose::Bounce, MIB).err().unwrap();
    assert!(refusal.to_string().contains("ulimit -l"), "{refusal}");
    assert_eq!(pinned_after_trims(), 40);
    drop(small);
    assert_eq!(pinned_after_trims(), 0);
}

#[test]
fn caches_can_be_emptied_while_their_threads_use_them() {
    let (allocator, done) = (single_rank(), AtomicBool::new(false));
    let churn = |mark: u8| {
        let mut held = std::collections::VecDeque::new();
        while !done.load(SeqCst) {
            held.extend(blocks(&allocator, 3, 64));
            held.iter_mut().rev().take(3).for_each(|block| block.fill(mark));
            let old = held.drain(..held.len().saturating_sub(5));
            old.for_each(|block| assert_eq!(*block, [mark; 64]));
        }
    };
    std::thread::scope(|scope| {
        for mark in [1, 2] {
            let (allocator, churn) = (&allocator, &churn);
            scope.spawn(move || allocator.with_cache(|| churn(mark)));
        }
        for _ in 0..200 {
            allocator.memory.reclaimers.run_all();
            std::thread::sleep(Duration::from_micros(100));
        }
        done.store(true, SeqCst);
    });
    assert_eq!(allocator.memory.heaps[0].in_use(), 0);
}

#[test]
fn an_access_that_never_ends_does_not_hold_up_shutdown() {
    let ([memory, _], (done, has_ended)) = (ranks(), mpsc::channel());
    std::thread::spawn(move || {
        let regions = RegionTable::new(&memory, 0);
        std::mem::forget(regions.access(regions.expose(None, 1).unwrap()).unwrap());
        drop(regions);
        done.send(())
    });
    has_ended.recv_timeout(Duration::from_secs(60)).unwrap();
}

#[test]
fn barriers_and_other_regions_do_not_wait_for_a_registration() {
    let (allocator, device) = rank_with_device(usize::MAX);
    let regions = RegionTable::new(&allocator.memory, 0);
    let (weak, answers) = (Arc::downgrade(&regions), Arc::new(AtomicUsize::new(0)));
    let use_the_table = {
        let answers = answers.clone();
        move || {
            let (regions, (answer, answered)) = (weak.upgrade().unwrap(), mpsc::channel());
            std::thread::spawn(move || {
                let id = regions.expose(None, 1).unwrap();
                regions.abandon(id);
                answer.send(regions.take_abandoned().eq([id]))
            });
            if answered.recv_timeout(Duration::from_secs(20)) == Ok(true) {
                answers.fetch_add(1, SeqCst);
            }
        }
    };
    assert!(device.on_exposed.set(Box::new(use_the_table)).is_ok());
    let id = regions.expose(blocks(&allocator, 1, 64).pop(), 1).unwrap();
    assert_eq!([1, 1, 2].map(|rank| regions.grant(id, rank).is_some()), [true, false, true]);
    assert!(regions.retire(id).is_some());
    assert_eq!(answers.load(SeqCst), 2);
}

/// Makes an allocator of one rank, and its neighbour, which has a device.
fn neighbour_with_device(locked_limit: usize) -> (Allocator, Arc<HostMemory>, Arc<Device>) {
    let ([owner, neighbour], device) =
        (ranks(), Arc::new(Device { locked_limit, ..Device::default() }));
    neighbour.register_with(device.clone());
    (Allocator::new(&owner, 0), neighbour, device)
}

/// Passes a new block to `neighbour`, and registers it there.
fn forward(owner: &Allocator, neighbour: &Arc<HostMemory>, len: usize) -> (Registered, Block) {
    let descriptor = owner.allocate(Purpose::Buffers, len).unwrap().into_descriptor();
    // SAFETY: the descriptor was just made on this thread, from a block of the same file.
    let block = unsafe { Block::from_descriptor(neighbour, descriptor) };
    (block.registration(&(0..len)).unwrap(), block)
}

#[test]
fn a_neighbours_memory_is_registered_once_for_each_discard() {
    let (owner, neighbour, device) = neighbour_with_device(usize::MAX);
    let counts = || (device.registrations.load(SeqCst), device.pinned.load(SeqCst) / MIB);
    let held: Vec<_> = (0..10).map(|_| forward(&owner, &neighbour, 100_000)).collect();
    let first = held[0].1.range();
    drop(held);
    assert_eq!(counts(), (1, 2));

    // The larger block makes the owner replace its chunk.
    drop(blocks(&owner, 1, 3 * MIB));
    assert_eq!(forward(&owner, &neighbour, 100_000).1.range(), first);
    assert_eq!(counts(), (2, 2));

    neighbour.trim_idle();
    assert_eq!(counts(), (2, 2));
    neighbour.trim_idle();
    assert_eq!(counts(), (2, 0));
}

#[test]
fn a_neighbours_registrations_are_bounded_and_give_way_to_the_ranks_own() {
    let (owner, neighbour, device) = neighbour_with_device(16 * MIB);
    let pinned = || device.pinned.load(SeqCst) / MIB;
    let held: Vec<_> = (0..5).map(|_| forward(&owner, &neighbour, 2 * MIB)).collect();
    neighbour.trim_registrations();
    assert_eq!(pinned(), 10);
    drop(held);
    assert_eq!(pinned(), 10, "the end of a transfer deregisters nothing");
    neighbour.trim_registrations();
    assert_eq!(pinned(), 4);
    drop(blocks(&Allocator::new(&neighbour, 0), 1, 16 * MIB));

    // Small blocks in many granules pin whole ones only within the bound.
    let (owner, neighbour, device) = neighbour_with_device(16 * MIB);
    let spread = |_| (forward(&owner, &neighbour, 32 << 10), blocks(&owner, 64, 32 << 10));
    let _held: Vec<_> = (0..6).map(spread).collect();
    assert_eq!(device.pinned.load(SeqCst) / MIB, 4);

    let (owner, neighbour, device) = neighbour_with_device(MIB);
    (0..3).for_each(|_| drop(forward(&owner, &neighbour, 100_000)));
    assert_eq!([&device.registrations, &device.pinned].map(|n| n.load(SeqCst)), [1, 100_000]);
}
