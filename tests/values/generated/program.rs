// The fixed part of the generated program. The rest defines the types and `check_all`.

use std::collections::HashMap;
use std::fmt::Debug;

use fastrand::Rng;
use rankwire::internals::parts as codec;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Makes random values. They are few, so that fields often agree with each other or a default.
trait Sample {
    fn sample(rng: &mut Rng) -> Self;
}

macro_rules! samples {
    ($rng:ident, $($(<$item:ident>)? for $type:ty = $value:expr;)*) => {$(
        impl$(<$item: Sample>)? Sample for $type {
            fn sample($rng: &mut Rng) -> Self {
                $value
            }
        }
    )*};
}

samples! { rng,
    for u8 = rng.u8(..3);
    for u64 = rng.u64(..3);
    for String = "x".repeat(rng.usize(..3));
    <T> for Box<T> = Box::new(T::sample(rng));
    <T> for Option<T> = rng.bool().then(|| T::sample(rng));
    <T> for Vec<T> = (0..rng.u8(..3)).map(|_| T::sample(rng)).collect();
    <T> for HashMap<u8, T> = (0..rng.u8(..4)).map(|key| (key, T::sample(rng))).collect();
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Debug, Default)]
struct Tally {
    arrived: usize,
    arrived_despite_skips: usize,
    refused: usize,
    wrong: usize,
}

/// Sends batches of values as one-way calls do: back to back, with no lengths between them.
fn check<T>(tally: &mut Tally, must_arrive: bool)
where
    T: Sample + Debug + PartialEq + Serialize + DeserializeOwned + 'static,
{
    let mut rng = Rng::with_seed(1);
    for round in 0..150 {
        let (mut bytes, mut sent, mut errors) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..1 + round % 3 {
            let value = T::sample(&mut rng);
            let mut encoded = Vec::new();
            match codec::encode(&value, &mut encoded) {
                Ok(()) => {
                    bytes.extend(encoded);
                    sent.push(value);
                }
                Err(error) => errors.push(error),
            }
        }
        let mut input = &bytes[..];
        for value in sent {
            match codec::decode::<T>(&mut input) {
                Ok(seen) if seen == value => {
                    tally.arrived += 1;
                    tally.arrived_despite_skips += usize::from(!must_arrive);
                }
                Ok(seen) => {
                    println!("sent {value:?}, but {seen:?} arrived");
                    return tally.wrong += 1;
                }
                Err(error) => {
                    errors.push(error);
                    break;
                }
            }
        }
        assert!(!must_arrive || errors.is_empty(), "{}: {}", std::any::type_name::<T>(), errors[0]);
        tally.refused += errors.len();
    }
}

fn main() {
    let mut tally = Tally::default();
    check_all(&mut tally);
    println!("{tally:?}");
    assert_eq!(tally.wrong, 0);
    assert!(tally.refused > 1000 && tally.arrived_despite_skips > 1000);
    assert!(tally.arrived - tally.arrived_despite_skips > 1000);
}
