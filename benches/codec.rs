//! The codec, beside `serde-wincode`, a published codec of the same format.

use std::hint::black_box;

use criterion::Criterion;
use rankwire::internals::parts;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(PartialEq, Serialize, Deserialize)]
struct Sample {
    id: u64,
    bin: u32,
    weight: f64,
}

pub fn measure(criterion: &mut Criterion) {
    compare(criterion, "u64", 7u64);
    compare(criterion, "(u64, u32, f64)", (7u64, 3u32, 1.5f64));
    compare(criterion, "struct of three numbers", Sample { id: 7, bin: 3, weight: 1.5 });
    compare(criterion, "String of 11", "hello world".to_owned());
    compare(criterion, "Vec<u8> of 1024", vec![1u8; 1024]);
    compare(criterion, "(u8, Vec<u64> of 128)", (1u8, vec![1u64; 128]));
}

fn compare<T>(criterion: &mut Criterion, name: &str, value: T)
where
    T: Serialize + DeserializeOwned + PartialEq + 'static,
{
    both_ways(
        criterion,
        &format!("codec/{name}/rankwire"),
        &value,
        |value, out| parts::encode(value, out).unwrap(),
        |mut input| parts::decode(&mut input).unwrap(),
    );
    both_ways(
        criterion,
        &format!("codec/{name}/serde-wincode"),
        &value,
        |value, out| value.serialize(serde_wincode::Serializer::<_>::new(out)).unwrap(),
        |mut input| T::deserialize(serde_wincode::Deserializer::<_>::new(&mut input)).unwrap(),
    );
}

fn both_ways<T: PartialEq>(
    criterion: &mut Criterion,
    name: &str,
    value: &T,
    encode: impl Fn(&T, &mut Vec<u8>),
    decode: impl Fn(&[u8]) -> T,
) {
    let mut frame = Vec::new();
    encode(value, &mut frame);
    assert!(decode(&frame) == *value, "{name} changed the value");
    criterion.bench_function(&format!("{name}/encode"), |bencher| {
        bencher.iter(|| {
            frame.clear();
            encode(black_box(value), black_box(&mut frame));
        })
    });
    criterion.bench_function(&format!("{name}/decode"), |bencher| {
        bencher.iter(|| decode(black_box(&frame)))
    });
}
