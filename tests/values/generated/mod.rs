//! A property test over what `serde_derive` really generates: it writes types with random skips,
//! and compiles them into a program with the codec's source. `SEED=n` picks other types.

mod types;

use std::path::Path;
use std::{env, fs};

use crate::common::{text_of, time_limited};

const TYPES: usize = 160;

#[test]
fn no_combination_of_skips_changes_a_value() {
    let seed = env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (checkout, scratch) = (env!("CARGO_MANIFEST_DIR"), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let manifest = "[package]\nname = 'skips'\nedition = '2024'\n[workspace]\n[dependencies]\n\
        bytemuck = { version = '1', features = ['extern_crate_alloc'] }\nfastrand = '2'\n\
        libc = '0.2'\nserde = { version = '1', features = ['derive'] }\n\
        [profile.dev]\ndebug = false\nincremental = false";
    let main = format!(
        "#![allow(warnings)]\n#[path = {:?}] mod codec;\ninclude!({:?});\n{}",
        format!("{checkout}/src/protocol/codec/mod.rs"),
        format!("{checkout}/tests/values/generated/program.rs"),
        types::source(seed, TYPES),
    );
    let package = scratch.join("skips");
    fs::create_dir_all(package.join("src")).unwrap();
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::write(package.join("src/main.rs"), main).unwrap();
    fs::copy(Path::new(checkout).join("Cargo.lock"), package.join("Cargo.lock")).unwrap();

    let mut cargo = time_limited(600, env!("CARGO"));
    cargo.current_dir(&package).env("CARGO_TARGET_DIR", package.join("target"));
    let output = cargo.args(["run", "--offline", "--quiet"]).output().unwrap();
    assert!(output.status.success(), "in {}:\n{}", package.display(), text_of(&output));
    print!("{}", text_of(&output));
}
