//! A packet through a ring on one thread: the ring's own work, with no line moving between cores.
#![expect(unsafe_code)]

#[allow(dead_code)]
#[path = "../src/transport/shm/ring.rs"]
mod product;

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, AtomicU64};

use criterion::{Criterion, Throughput};
use product::{Pushed, Reader, RingMemory, Writer};

use crate::shuttle::{self, Berth};

const CAPACITY: usize = 256 << 10;

#[repr(C, align(64))]
struct Memory {
    words: [AtomicU64; CAPACITY / 8],
    consumed: AtomicU32,
    watched: AtomicU32,
    line: [AtomicU64; 8],
    unloaded: AtomicU32,
}

impl Memory {
    fn new() -> Box<Self> {
        let words = [const { AtomicU64::new(0) }; _];
        let (consumed, watched, line, unloaded) = Default::default();
        Box::new(Self { words, consumed, watched, line, unloaded })
    }

    fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= CAPACITY);
        self.words.as_ptr().cast::<u8>().cast_mut().wrapping_add(offset)
    }
}

// SAFETY: `measure` gives each `Memory` to one writer and one reader.
unsafe impl RingMemory for &Memory {
    fn capacity(&self) -> usize {
        CAPACITY
    }

    fn header(&self, offset: usize) -> &AtomicU64 {
        &self.words[offset / 8]
    }

    fn consumed(&self) -> &AtomicU32 {
        &self.consumed
    }

    fn watched(&self) -> &AtomicU32 {
        &self.watched
    }

    fn berth(&self) -> Berth<'_> {
        Berth { line: &self.line, unloaded: &self.unloaded }
    }

    unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: in bounds, inside atomics, and the caller has the range to itself.
        unsafe { self.bytes(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    unsafe fn read<R>(&self, offset: usize, len: usize, f: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: in bounds, and not written meanwhile, as the caller promises.
        f(unsafe { std::slice::from_raw_parts(self.bytes(offset, len), len) })
    }
}

pub fn measure(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    for len in [8, 1024, 16 << 10] {
        let (memory, packet) = (Memory::new(), vec![1; len]);
        let (mut writer, mut reader) = (Writer::new(&*memory, false), Reader::new(&*memory, false));
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(format!("push and pop {len} bytes"), |bencher| {
            bencher.iter(|| {
                assert_ne!(writer.push(0, black_box(&packet), len), Pushed::No);
                assert!(reader.pop(|_, bytes| black_box(bytes).len() == len));
                reader.give_back()
            })
        });
    }
}
