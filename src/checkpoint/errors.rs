//! The errors of checkpoints. Each names its file.

use std::fmt::Display;
use std::io;
use std::path::Path;

use crate::error::{Error, ErrorKind};
use crate::platform::host::host_name;

#[cold]
pub(super) fn error(message: String) -> Error {
    Error::new(ErrorKind::Checkpoint, message)
}

/// `why` continues the sentence "the file is damaged: ...".
#[cold]
pub(super) fn damaged(path: &Path, why: impl Display) -> Error {
    let path = path.display();
    error(format!(
        "{path} is damaged: {why}. Restore the checkpoint from a copy, or start without it."
    ))
}

/// Returns a function that makes the error of a system call, which was to `verb` the file.
pub(super) fn cannot(verb: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let cure = match cause.kind() {
            io::ErrorKind::NotFound => " All hosts must share the whole folder, under one path.",
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                " A save needs room beside the last checkpoint."
            }
            _ => "",
        };
        error(format!("cannot {verb} {} on {}: {cause}.{cure}", path.display(), host_name()))
    }
}
