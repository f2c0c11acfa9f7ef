//! A checkpoint's folder, and the steps that make a save all or nothing.
//!
//! A save writes into a new folder of parts. Once those are on the disk, one rename puts its manifest in
//! the old one's place. Only then are the old parts removed. Whatever a killed save leaves is named by no
//! manifest, and the next save removes it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::errors::{cannot, damaged, error};
use super::file::{MANIFEST, NewFile, SavedFile};
use super::format::{Content, Entry, Manifest};
use crate::error::Result;
use crate::log::report;
use crate::platform::random;

const MANIFEST_NAME: &str = "rankwire-manifest";
const LOCK_NAME: &str = "rankwire-lock";
const PARTS_PREFIX: &str = "rankwire-parts-";

fn parts_name(id: u64) -> String {
    format!("{PARTS_PREFIX}{id:016x}")
}

pub(super) fn part_path(folder: &Path, id: u64, worker: usize) -> PathBuf {
    folder.join(parts_name(id)).join(worker.to_string())
}

/// Reads a folder's manifest. Returns `None` if there is no such folder, or no save in it has finished.
pub(super) fn read_manifest(folder: &Path) -> Result<Option<Manifest>> {
    let path = folder.join(MANIFEST_NAME);
    match path.symlink_metadata() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        found => found.map_err(cannot("open", &path))?,
    };
    let (file, manifest) = SavedFile::open::<Manifest>(path, MANIFEST)?;
    let is_possible = |entry: &Entry| match entry.content {
        Content::Array { len, .. } => isize::try_from(len).is_ok(),
        Content::Map => entry.numbers.is_none(),
        Content::Value => false,
    };
    if file.data_bytes > 0 || manifest.workers == 0 || !manifest.containers.iter().all(is_possible)
    {
        return Err(damaged(&file.path, "it describes no possible checkpoint"));
    }
    Ok(Some(manifest))
}

/// A save that is under way, on worker 0. Dropping it removes its parts, unless it has been committed.
pub(super) struct Draft {
    folder: PathBuf,
    pub id: u64,
    is_committed: bool,
    _lock: File,
}

impl Draft {
    /// Makes the folder if need be, and in it an empty one for the parts.
    pub fn begin(folder: &Path) -> Result<Self> {
        create_durably(folder)?;
        let lock = lock(folder)?;
        // Beside a manifest that cannot be read, nobody knows which parts are left over.
        if let Ok(last) = read_manifest(folder) {
            // A save may have been killed between its rename and its sync.
            sync_folder(folder)?;
            remove_parts_except(folder, last.map(|last| last.id));
        }
        loop {
            let id = random::nonce();
            let parts = folder.join(parts_name(id));
            match fs::create_dir(&parts) {
                // A simulation draws the same numbers in each run.
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => continue,
                made => made.map_err(cannot("create", &parts))?,
            }
            return Ok(Self { folder: folder.to_owned(), id, is_committed: false, _lock: lock });
        }
    }

    fn parts(&self) -> PathBuf {
        self.folder.join(parts_name(self.id))
    }

    /// Makes this save the folder's checkpoint. All its parts must be on the disk.
    pub fn commit(mut self, workers: usize, containers: Vec<Entry>) -> Result<()> {
        let (new, path) = (self.parts().join("manifest"), self.folder.join(MANIFEST_NAME));
        let workers = workers.try_into().expect("ids have 32 bits on the wire");
        NewFile::create(new.clone(), MANIFEST)?.finish(&Manifest {
            id: self.id,
            workers,
            containers,
        })?;
        sync_folder(&self.parts())?;
        sync_folder(&self.folder)?;
        // Over NFS, a rename that reports an error may have happened.
        self.is_committed = true;
        fs::rename(new, &path).map_err(cannot("replace", &path))?;
        sync_folder(&self.folder)?;
        remove_parts_except(&self.folder, Some(self.id));
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_committed {
            remove(&self.parts());
        }
    }
}

/// Creates a folder and its missing parents, so that they survive a crash.
fn create_durably(folder: &Path) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    let parent = folder.parent().filter(|parent| !parent.as_os_str().is_empty());
    parent.map(create_durably).transpose()?;
    match fs::create_dir(folder) {
        Err(_) if folder.is_dir() => Ok(()),
        made => made.map_err(cannot("create the folder", folder)),
    }?;
    sync_folder(parent.unwrap_or(".".as_ref()))
}

/// Keeps other jobs from saving to `folder`, which would remove this one's parts as left over.
fn lock(folder: &Path) -> Result<File> {
    let path = folder.join(LOCK_NAME);
    let file =
        File::options().append(true).create(true).open(&path).map_err(cannot("create", &path))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(error(format!(
            "another job is saving to {}. Give each job a folder of its own.",
            folder.display()
        ))),
        // Some cluster file systems are mounted without locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}

fn sync_folder(folder: &Path) -> Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // That is how a file system says that it does not sync folders.
        Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => Ok(()),
        synced => synced.map_err(cannot("sync", folder)),
    }
}

fn remove_parts_except(folder: &Path, kept: Option<u64>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let id = name
            .to_str()
            .and_then(|name| u64::from_str_radix(name.strip_prefix(PARTS_PREFIX)?, 16).ok());
        if id.is_some_and(|id| Some(id) != kept && name == *parts_name(id)) {
            remove(&entry.path());
        }
    }
}

/// Removes a folder of parts. A failure costs only room, and the next save tries again.
fn remove(parts: &Path) {
    if let Err(cause) = fs::remove_dir_all(parts) {
        report!(warn, "{}", cannot("remove the unused", parts)(cause));
    }
}
