//! Checkpoints: other sizes, failed saves, damaged files, and the stored format.

#[path = "../common/allocator.rs"]
mod allocator;
#[path = "../common/mod.rs"]
mod common;
mod contents;
mod damage;
mod failures;
mod misuse;
mod released;
mod sizes;
mod syscalls;

use std::path::{Path, PathBuf};

use common::Outcome;
use rankwire::{Config, Worker};

/// Runs a job of one rank in this process. It ends if it stalls.
fn on_workers<T: Send>(workers: usize, body: impl Fn(&Worker) -> Outcome<T> + Sync) -> Vec<T> {
    let config = Config::new().standalone().workers(workers);
    rankwire::run(config.stall_limit(std::time::Duration::from_secs(60)), body).unwrap()
}

/// A path of the calling test's own, which its ranks know too. For the test itself, nothing is there yet.
fn fresh_folder() -> PathBuf {
    let test = std::thread::current().name().unwrap().replace("::", "-");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("checkpoints").join(test);
    if !common::is_a_rank() && folder.exists() {
        std::fs::remove_dir_all(&folder).unwrap();
    }
    folder
}

/// The files under a folder, in order.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(
        entries.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }),
    );
    files.sort();
    files
}
