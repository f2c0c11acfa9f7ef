//! The checkpoints that releases have written. **Their files must never be changed or removed.**

use std::path::Path;

use crate::contents::SMALL;
use crate::on_workers;

#[test]
fn a_checkpoint_of_version_1_opens_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoints/version-1");
    for workers in [1, 2, 3, 5] {
        on_workers(workers, |w| SMALL.assert_in(w, &folder, 3));
    }
}
