//! Types whose two halves differ in a harmless way.

use std::collections::{BinaryHeap, HashMap, HashSet};
use std::fmt::Debug;

use rankwire::{Ref, Wire, Worker};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::common::Outcome;
use crate::common::suite::far;

crate::cases![
    aliases,
    one_sided_renames,
    skips_on_both_sides,
    transparent_and_with,
    conversions,
    conversions_to_another_shape,
    conversions_that_are_not_inverses,
];

/// Collections that come out of a decoder in another order than they went in.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Unordered {
    map: HashMap<String, Vec<u8>>,
    set: HashSet<(u8, u32)>,
    heap: BinaryHeap<u16>,
}

impl PartialEq for Unordered {
    fn eq(&self, other: &Self) -> bool {
        (&self.map, &self.set) == (&other.map, &other.set)
            && self.heap.clone().into_sorted_vec() == other.heap.clone().into_sorted_vec()
    }
}

fn unordered() -> Unordered {
    Unordered {
        map: (0..20).map(|n| (n.to_string(), vec![n, 1])).collect(),
        set: (0..20).map(|n| (n, 7)).collect(),
        heap: (0..20).collect(),
    }
}

/// Sends `value` twice, since the first time may take another path.
#[track_caller]
fn assert_arrives_as<T: Wire + Debug + PartialEq>(w: &Worker, value: T, echoed: &T) {
    for _ in 0..2 {
        assert_eq!(&w.call(far(w), |_, value: T| value, Ref(&value)).wait().unwrap(), echoed);
    }
}

#[track_caller]
fn assert_arrives<T: Wire + Clone + Debug + PartialEq>(w: &Worker, value: T) {
    assert_arrives_as(w, value.clone(), &value);
}

macro_rules! wire_types {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        $item
    )*};
}

fn aliases(w: &Worker) -> Outcome {
    wire_types! {
        enum Message {
            #[serde(alias = "Hello", alias = "Zdravo")]
            Greeting,
            Data { #[serde(alias = "a", alias = "z")] id: u8, body: Unordered },
        }
    }
    assert_arrives(w, vec![Message::Greeting, Message::Data { id: 3, body: unordered() }]);
    Ok(())
}

fn one_sided_renames(w: &Worker) -> Outcome {
    wire_types! {
        #[serde(rename(serialize = "Out"), rename_all(deserialize = "UPPERCASE"))]
        struct Record {
            id: u8,
            #[serde(rename(serialize = "payload"), alias = "old")]
            body: Unordered,
            side: Side,
            #[serde(skip)]
            cache: [u64; 32],
        }
        enum Side {
            #[serde(rename(serialize = "Right"))]
            Left,
            #[serde(rename(serialize = "Left"))]
            Right,
        }
    }
    let record = |id, side| Record { id, body: unordered(), side, cache: [0; 32] };
    assert_arrives(w, [record(1, Side::Left), record(2, Side::Right)]);
    Ok(())
}

fn skips_on_both_sides(w: &Worker) -> Outcome {
    wire_types! {
        struct Named { #[serde(skip)] cache: u64, body: Tuple }
        struct Tuple(u64, #[serde(skip_serializing, skip_deserializing)] u64, Unordered);
        enum Last {
            Newtype(#[serde(skip)] u64),
            Tuple(#[serde(skip)] u64, Box<Named>),
            #[serde(skip)]
            #[expect(dead_code)]
            Local,
        }
    }
    let with = |cache| {
        let named = Named { cache, body: Tuple(1, cache, unordered()) };
        [Last::Newtype(cache), Last::Tuple(cache, Box::new(named))]
    };
    assert_arrives_as(w, with(9), &with(0));
    Ok(())
}

fn transparent_and_with(w: &Worker) -> Outcome {
    mod text {
        use super::*;

        pub fn serialize<S: Serializer>(number: &u32, out: S) -> Result<S::Ok, S::Error> {
            out.collect_str(number)
        }

        pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
            String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
        }
    }
    fn whole<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(bytes)
    }
    wire_types! {
        #[serde(transparent)]
        struct Wrapper { inner: Mixed }
        struct Mixed(#[serde(with = "text")] u32, #[serde(serialize_with = "whole")] Vec<u8>, Unordered);
    }
    assert_arrives(w, Wrapper { inner: Mixed(42, vec![1, 2, 3], unordered()) });
    Ok(())
}

fn conversions(w: &Worker) -> Outcome {
    wire_types! {
        #[serde(from = "Raw", into = "Raw")]
        struct Cooked { id: u8, body: Unordered }
        struct Raw(Unordered, u8);
    }
    impl From<Raw> for Cooked {
        fn from(Raw(body, id): Raw) -> Self {
            Self { id, body }
        }
    }
    impl From<Cooked> for Raw {
        fn from(Cooked { id, body }: Cooked) -> Self {
            Self(body, id)
        }
    }
    assert_arrives(w, vec![Cooked { id: 1, body: unordered() }]);
    Ok(())
}

fn conversions_to_another_shape(w: &Worker) -> Outcome {
    wire_types! {
        #[serde(try_from = "u64")]
        struct Halves { low: u32, high: u32 }
        #[serde(try_from = "(u8, Unordered)")]
        struct Checked(u8, Unordered);
        #[serde(from = "u32")]
        enum Switch { Off, On }
        enum Holder { All(Halves, Checked, Switch), Large([u64; 32]) }
    }
    impl TryFrom<u64> for Halves {
        type Error = &'static str;

        fn try_from(both: u64) -> Result<Self, Self::Error> {
            (both != 0)
                .then_some(Self { low: both as u32, high: (both >> 32) as u32 })
                .ok_or("zero")
        }
    }
    impl TryFrom<(u8, Unordered)> for Checked {
        type Error = &'static str;

        fn try_from((id, body): (u8, Unordered)) -> Result<Self, Self::Error> {
            (id != 0).then_some(Self(id, body)).ok_or("zero")
        }
    }
    impl From<u32> for Switch {
        fn from(index: u32) -> Self {
            if index == 0 { Self::Off } else { Self::On }
        }
    }
    let halves = Halves { low: 1, high: 2 };
    assert_arrives(w, halves.clone());
    assert_arrives(w, Holder::All(halves, Checked(3, unordered()), Switch::On));
    Ok(())
}

fn conversions_that_are_not_inverses(w: &Worker) -> Outcome {
    wire_types! {
        /// Counts how often it was decoded.
        #[serde(from = "Count")]
        struct Hops { hops: u64 }
        struct Count { so_far: u64 }
        #[serde(from = "Vec<Origin>")]
        struct Trail(Vec<Origin>);
        enum Origin { Here, Elsewhere }
        struct Pair(Hops, u8);
        struct Report { #[serde(alias = "count")] hops: Hops, pair: Pair, trail: Trail, rest: Unordered }
    }
    impl From<Count> for Hops {
        fn from(count: Count) -> Self {
            Self { hops: count.so_far + 1 }
        }
    }
    impl From<Vec<Origin>> for Trail {
        fn from(_: Vec<Origin>) -> Self {
            Self(vec![Origin::Elsewhere])
        }
    }
    let report = |hops, trail| Report {
        hops: Hops { hops },
        pair: Pair(Hops { hops }, 7),
        trail: Trail(trail),
        rest: unordered(),
    };
    assert_arrives_as(w, report(0, vec![Origin::Here; 2]), &report(2, vec![Origin::Elsewhere]));
    Ok(())
}
