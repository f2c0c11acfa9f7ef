//! An input as the command line names it: a path, or `-` for standard input.

use std::ffi::OsString;
use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

/// Make it before the job starts. Afterwards `/dev/fd/N` may name one of MPI's own descriptors.
#[derive(Clone)]
pub struct Source {
    path: PathBuf,
    /// The path names a descriptor that this process did not inherit.
    is_closed: bool,
}

impl From<OsString> for Source {
    fn from(argument: OsString) -> Self {
        let path = PathBuf::from(argument);
        let is_descriptor = path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd");
        Self { is_closed: is_descriptor && !path.exists(), path }
    }
}

impl Source {
    /// The path, unless this is standard input.
    pub fn path(&self) -> Option<&Path> {
        (self.path.as_os_str() != "-").then_some(&self.path)
    }

    /// The length of a regular file, which every worker can open. `None` for what only worker 0 can
    /// read, once: standard input, a pipe, or a file of `/proc`.
    pub fn size(&self) -> Option<u64> {
        let metadata = self.path()?.metadata().ok()?;
        Some(metadata.len()).filter(|&size| metadata.is_file() && size > 0)
    }

    /// Opens the bytes as they are stored.
    pub fn open(&self) -> Result<File, String> {
        const CLOSED: &str = "mpirun does not pass the shell's <(...) on to the ranks. \
                              Pipe the data into mpirun, and give - as the file";
        let file = match self.path() {
            _ if self.is_closed => Err(io::Error::new(ErrorKind::NotFound, CLOSED)),
            Some(path) => File::open(path),
            None => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        };
        file.map_err(|error| self.unreadable(&error))
    }

    /// The message for an error in opening or reading it.
    pub fn unreadable(&self, error: &io::Error) -> String {
        format!("cannot read {self}: {error}")
    }
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path() {
            Some(path) => path.display().fmt(f),
            None => f.write_str("standard input"),
        }
    }
}
