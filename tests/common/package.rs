//! Small packages that depend on this checkout. They share one build of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;

use super::time_limited;

/// Writes a package that depends on this checkout. `manifest` continues its `[dependencies]`.
pub fn package(name: &str, manifest: &str, files: &[(&str, &str)]) -> PathBuf {
    let (root, checkout) =
        (Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), env!("CARGO_MANIFEST_DIR"));
    let manifest = format!(
        "[package]\nname = '{name}'\nedition = '2024'\n[workspace]\n\
         [dependencies]\nrankwire = {{ path = '{checkout}', default-features = false }}\n{manifest}"
    );
    for (file, text) in [("Cargo.toml", manifest.as_str())].iter().chain(files) {
        fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        fs::write(root.join(file), text).unwrap();
    }
    fs::copy(Path::new(checkout).join("Cargo.lock"), root.join("Cargo.lock")).unwrap();
    root
}

pub fn target_dir() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("target")
}

pub fn cargo(package: &Path, arguments: &[&str]) -> Output {
    let mut command = time_limited(900, env!("CARGO"));
    command
        .current_dir(package)
        .env("CARGO_TARGET_DIR", target_dir())
        .arg("--offline")
        .args(arguments);
    // With bitcode in the libraries, one build of them serves the LTO link too.
    command
        .env("RUSTFLAGS", "-Cembed-bitcode=yes")
        .env("CARGO_PROFILE_DEV_DEBUG", "0")
        .output()
        .unwrap()
}
