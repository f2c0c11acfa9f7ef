//! The strict layer of `tests/hardware/strict`, which plays real RDMA devices over Soft-RoCE.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::LazyLock;
use std::{env, fs};

use super::text_of;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hardware");

/// The library. It is built once for each version of its sources, which must be outside the lab.
pub static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let entries = fs::read_dir(Path::new(FOLDER).join("strict")).unwrap();
    let mut sources = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    sources.sort();
    let texts = Vec::from_iter(sources.iter().map(|source| fs::read(source).unwrap()));
    let version = BuildHasherDefault::<DefaultHasher>::default().hash_one(texts);
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("strict-{version:x}.so"));
    if !library.exists() {
        let unfinished = library.with_extension(process::id().to_string());
        let output = Command::new("cc")
            .args(["-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-Wall", "-Wextra", "-Werror"])
            .args(sources.iter().filter(|source| source.extension().is_some_and(|it| it == "c")))
            .args(["-Wl,--no-as-needed", "-libverbs", "-o"])
            .arg(&unfinished)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", text_of(&output));
        fs::rename(unfinished, &library).unwrap();
    }
    library
});

pub fn profile_path(name: &str) -> PathBuf {
    let path = Path::new(FOLDER).join("profiles").join(name);
    assert!(path.exists(), "there is no profile {}", path.display());
    path
}

/// The profile in `TEST_PROFILE`, under which the call and memory suites then run in the lab.
pub fn chosen_profile() -> Option<String> {
    env::var("TEST_PROFILE").ok()
}

/// Makes the ranks of a job in the lab see the devices of a profile.
#[cfg(feature = "mpi")]
pub fn under(profile: &str, job: rankwire::testing::Job) -> rankwire::testing::Job {
    job.env("LD_PRELOAD", LIBRARY.to_str().unwrap())
        .env("STRICT_PROFILE", profile_path(profile).to_str().unwrap())
}
