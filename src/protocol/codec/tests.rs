use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::{Deserialize, Serialize};

use super::api::{decode, encode_checked, from_bytes, to_bytes};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Text(String),
    Numbers(i8, u16, i128, char, bool),
    Record { maybe: Option<u32>, unit: (), map: BTreeMap<u8, Vec<i64>> },
    Branch(Vec<Tree>),
}

fn trees() -> impl Strategy<Value = Tree> {
    let leaves = prop_oneof![
        Just(Tree::Leaf),
        any::<String>().prop_map(Tree::Text),
        any::<(i8, u16, i128, char, bool)>()
            .prop_map(|(a, b, c, d, e)| Tree::Numbers(a, b, c, d, e)),
        (any::<Option<u32>>(), prop::collection::btree_map(any::<u8>(), any::<Vec<i64>>(), 0..3))
            .prop_map(|(maybe, map)| Tree::Record { maybe, unit: (), map }),
    ];
    leaves
        .prop_recursive(3, 20, 4, |inner| prop::collection::vec(inner, 0..4).prop_map(Tree::Branch))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn values_come_back_and_every_prefix_is_an_error(tree in trees(), cut in any::<prop::sample::Index>()) {
        let bytes = to_bytes(&tree).unwrap();
        let mut rest = &bytes[..];
        prop_assert_eq!(decode::<Tree>(&mut rest).unwrap(), tree);
        prop_assert!(rest.is_empty());
        prop_assert!(from_bytes::<Tree>(&bytes[..cut.index(bytes.len())]).is_err());
    }

    #[test]
    fn a_vector_copied_whole_has_the_bytes_of_one_encoded_by_element(numbers in any::<Vec<u32>>()) {
        let by_element = to_bytes(&(0u8, numbers.clone())).unwrap();
        prop_assert_eq!(&to_bytes(&numbers).unwrap(), &by_element[1..]);
        prop_assert_eq!(from_bytes::<Vec<u32>>(&by_element[1..]).unwrap(), numbers);
    }
}

#[test]
fn a_damaged_length_is_an_error() {
    let huge = (u64::MAX / 2).to_le_bytes();
    assert!(from_bytes::<Vec<u64>>(&huge).is_err());
    assert!(from_bytes::<Vec<String>>(&huge).is_err());
    assert!(from_bytes::<String>(&huge).is_err());
    assert!(from_bytes::<Vec<()>>(&huge).is_err());
}

#[test]
fn attributes_that_need_field_names_are_refused_with_the_cure() {
    #[derive(Serialize, Deserialize)]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<u8>,
    }
    let error = to_bytes(&Sparse { note: None }).unwrap_err().to_string();
    assert!(error.contains("`note`") && error.contains("skip_serializing_if"), "{error}");

    #[derive(Debug, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Loose {
        Number(u8),
    }
    let error = from_bytes::<Loose>(&to_bytes(&Loose::Number(1)).unwrap()).unwrap_err();
    assert!(error.to_string().contains("untagged"), "{error}");
}

#[test]
fn a_checked_encoding_reports_what_the_receiver_would() {
    #[derive(Serialize, Deserialize)]
    enum Order {
        Keep,
        #[serde(skip_deserializing)]
        Local,
        Delete,
    }
    let mut out = vec![9];
    encode_checked(&vec![Order::Keep], &mut out).unwrap();
    assert_eq!(out[1..], to_bytes(&vec![Order::Keep]).unwrap());
    let error = encode_checked(&vec![Order::Local], &mut out).unwrap_err().to_string();
    assert!(error.contains("Order") && error.contains("another variant"), "{error}");
}
