//! A property test over what `serde_derive` really generates: it writes types with random skips,
//! and compiles them into a program that uses the codec. `SEED=n` picks other types.

mod types;

use std::env;

use crate::common::package::{cargo, package};
use crate::common::text_of;

const TYPES: usize = 160;

#[test]
fn no_combination_of_skips_changes_a_value() {
    let seed = env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let manifest = "fastrand = '2'\nserde = { version = '1', features = ['derive'] }";
    let (fixed, types) = (include_str!("program.rs"), types::source(seed, TYPES));
    let main = format!("#![allow(warnings)]\n{fixed}\n{types}");
    let package = package("skips", manifest, &[("src/main.rs", &main)]);
    let output = cargo(&package, &["run", "--quiet"]);
    assert!(output.status.success(), "in {}:\n{}", package.display(), text_of(&output));
    print!("{}", text_of(&output));
}
