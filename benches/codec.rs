//! rankwire's codec beside `serde-wincode`, a published codec of the same format:
//! `cargo bench --bench codec`

#[allow(dead_code, unused_imports)]
#[path = "../src/protocol/codec/mod.rs"]
mod codec;

use std::hint::black_box;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

const BATCH: usize = 500;

/// Nanoseconds to encode and to decode one value, in the best of many batches.
fn measure<T>(
    value: &T,
    encode: impl Fn(&T, &mut Vec<u8>),
    decode: impl Fn(&mut &[u8]) -> T,
) -> [f64; 2] {
    let mut frame = Vec::new();
    let mut best = [f64::MAX; 2];
    for _ in 0..500 {
        frame.clear();
        let start = Instant::now();
        (0..BATCH).for_each(|_| encode(black_box(value), &mut frame));
        let middle = Instant::now();
        let mut rest = black_box(&frame[..]);
        (0..BATCH).for_each(|_| drop(black_box(decode(&mut rest))));
        for (best, time) in best.iter_mut().zip([middle - start, middle.elapsed()]) {
            *best = best.min(time.as_nanos() as f64 / BATCH as f64);
        }
    }
    best
}

fn compare<T: Serialize + DeserializeOwned + 'static>(name: &str, value: T) {
    let ours = measure(
        &value,
        |value, out| codec::encode(value, out).unwrap(),
        |input| codec::decode(input).unwrap(),
    );
    let theirs = measure(
        &value,
        |value, out| value.serialize(serde_wincode::Serializer::<_>::new(out)).unwrap(),
        |input| T::deserialize(serde_wincode::Deserializer::<_>::new(input)).unwrap(),
    );
    println!("{name:<22} {:>8.1} {:>8.1} {:>14.1} {:>8.1}", ours[0], theirs[0], ours[1], theirs[1]);
}

fn main() {
    println!(
        "{:<22} {:>8} {:>8} {:>14} {:>8}",
        "nanoseconds", "encode", "wincode", "decode", "wincode"
    );
    compare("u64", 7u64);
    compare("(u64, u32, f64)", (7u64, 3u32, 1.5f64));
    compare("String of 11", "hello world".to_owned());
    compare("Vec<u8> of 1024", vec![1u8; 1024]);
    compare("(u8, Vec<u64> of 128)", (1u8, vec![1u64; 128]));
}
