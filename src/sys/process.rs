//! Sharing a file in memory with unrelated processes, and knowing which of them are alive.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags};

const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);

/// Makes a file in memory that [`find_file`] can find for as long as some process has it open. It
/// is in no directory, so it vanishes with its last user.
pub(crate) fn create_file(name: &str, len: usize) -> io::Result<File> {
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    super::mapping::set_file_len(&file, len)?;
    rustix::fs::fcntl_add_seals(&file, FIXED_SIZE | SealFlags::SEAL)?;
    Ok(file.into())
}

/// Returns true if the file's size is sealed, which makes a mapping of it safe from SIGBUS.
pub(crate) fn has_fixed_size(file: impl AsFd) -> bool {
    rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(FIXED_SIZE))
}

/// Opens this user's memory file of that name, through any process that has it open. The process
/// `likely` is searched first, which only saves time.
pub(crate) fn find_file(name: &str, likely: u32) -> io::Result<Option<File>> {
    let link = PathBuf::from(format!("/memfd:{name} (deleted)"));
    let pids = fs::read_dir("/proc")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok());
    let mut refusal = None;
    for pid in std::iter::once(likely).chain(pids) {
        match find_in_process(pid, &link) {
            Ok(Some(file)) if file.metadata()?.uid() == rustix::process::geteuid().as_raw() => {
                return reopen(&file).map(Some);
            }
            // The kernel hides such a file from all other users but root.
            Ok(Some(_)) => refusal = Some(io::Error::other("it belongs to another user")),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                return Err(error);
            }
            Err(error) if pid == likely && is_closed_to_its_user(pid, &error) => {
                refusal.get_or_insert_with(|| {
                    io::Error::other(format!(
                        "the kernel hides the files of process {pid}, which may have it. That process is in \
                         another user namespace, as with a rootless container each, or is not dumpable. \
                         Pass the queue's descriptor, and use Queue::attach_fd."
                    ))
                });
            }
            // That process has ended, or is not ours to look into.
            Ok(None) | Err(_) => {}
        }
    }
    refusal.map_or(Ok(None), Err)
}

/// Whether `error` means that a process of this user may not be looked into.
fn is_closed_to_its_user(pid: u32, error: &io::Error) -> bool {
    let is_ours = |process: fs::Metadata| process.uid() == rustix::process::geteuid().as_raw();
    error.kind() == io::ErrorKind::PermissionDenied
        && fs::metadata(format!("/proc/{pid}")).is_ok_and(is_ours)
}

/// Finds the descriptor of process `pid` that leads to `link`. The result is only a path
/// descriptor: a number may name another file by the time it is opened, and really opening a pipe
/// or a device has effects.
fn find_in_process(pid: u32, link: &Path) -> io::Result<Option<File>> {
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let path = entry?.path();
        match fs::read_link(&path) {
            Ok(target) if target == link => {}
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            _ => continue,
        }
        match rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Ok(file) if fs::read_link(own_path(&file)).is_ok_and(|target| target == link) => {
                return Ok(Some(file.into()));
            }
            Ok(_) | Err(rustix::io::Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(None)
}

/// A path that leads to `file` for as long as that is open.
fn own_path(file: &impl AsFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Opens the file again, as a new open file description that shares no marks with the old one.
pub(crate) fn reopen(file: impl AsFd) -> io::Result<File> {
    File::options().read(true).write(true).open(own_path(&file))
}

/// As [`reopen`], but nothing can be written through the result.
pub(crate) fn reopen_read_only(file: impl AsFd) -> io::Result<File> {
    File::open(own_path(&file))
}

/// Marks `number` as taken, with a byte-range lock. Returns false if it is taken already. The
/// kernel removes the mark when the last descriptor or mapping made from this open file description
/// goes, however its process ends.
pub(crate) fn try_mark(file: &File, number: u32) -> io::Result<bool> {
    match byte_lock(file, libc::F_OFD_SETLK, number) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        result => result.map(|_| true),
    }
}

/// Returns true if another open file description of this file has marked `number`.
pub(crate) fn is_marked(file: &File, number: u32) -> io::Result<bool> {
    Ok(byte_lock(file, libc::F_OFD_GETLK, number)?.l_type != libc::F_UNLCK as i16)
}

fn byte_lock(file: &File, command: i32, offset: u32) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: offset.into(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, and keep nothing.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
    if status == 0 { Ok(lock) } else { Err(io::Error::last_os_error()) }
}

pub(crate) fn random_id() -> io::Result<u128> {
    let mut bytes = [0u8; 16];
    loop {
        // SAFETY: the buffer is as long as stated. A request this short is never cut.
        if unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) } >= 0 {
            return Ok(u128::from_le_bytes(bytes));
        }
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}

/// Returns the name of this host.
pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
