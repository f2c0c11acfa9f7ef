//! The system calls by which a save changes files. This executable defines them in the C library's place,
//! so that a test can list them, and stop a save at each.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::path::{Path, PathBuf};

/// What happens at the chosen step.
#[derive(Clone, Copy)]
pub enum Fault {
    None,
    /// The process is killed before the step, or in the middle of it if it is a write.
    #[cfg_attr(not(feature = "mpi"), expect(dead_code))]
    Kill(usize),
    /// The step fails as on a full disk.
    DiskFull(usize),
}

struct Watch {
    folder: PathBuf,
    fault: Fault,
    steps: Vec<String>,
}

thread_local! {
    static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) };
}

/// Runs `f`, and returns this thread's steps under `folder`, each as "call path".
pub fn watch<R>(folder: &Path, fault: Fault, f: impl FnOnce() -> R) -> (R, Vec<String>) {
    WATCH.set(Some(Watch { folder: folder.to_owned(), fault, steps: Vec::new() }));
    (f(), WATCH.take().unwrap().steps)
}

/// Counts a step if it is one, and makes the system call unless the fault strikes. `begin` does a part of it.
fn step(
    name: &str,
    path: impl FnOnce() -> PathBuf,
    begin: impl FnOnce(),
    call: impl FnOnce() -> c_long,
) -> c_long {
    let count = |watch: &RefCell<Option<Watch>>| {
        let mut watch = watch.try_borrow_mut().ok()?;
        let Watch { folder, fault, steps } = watch.as_mut()?;
        steps.push(format!("{name} {}", path().strip_prefix(folder).ok()?.display()));
        Some((*fault, steps.len() - 1))
    };
    match WATCH.try_with(count).ok().flatten() {
        Some((Fault::Kill(at), nth)) if at == nth => {
            begin();
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                .unwrap();
            unreachable!()
        }
        Some((Fault::DiskFull(at), nth)) if at == nth => {
            begin();
            // SAFETY: the location is this thread's own.
            unsafe { *libc::__errno_location() = libc::ENOSPC };
            -1
        }
        _ => call(),
    }
}

fn of_file(fd: c_int) -> PathBuf {
    std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default()
}

/// # Safety
/// `name` is a C string.
unsafe fn in_folder(fd: c_int, name: *const c_char) -> PathBuf {
    // SAFETY: as the caller promises.
    of_file(fd).join(&*unsafe { CStr::from_ptr(name) }.to_string_lossy())
}

const HERE: c_int = libc::AT_FDCWD;

/// Defines a function of the C library as a step with this path, and a system call.
macro_rules! steps {
    ($(fn $name:ident($($argument:ident: $type:ty),*) at $path:expr, is $call:ident($($passed:expr),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the caller keeps the function's contract, which is that of the system call.
            unsafe { step(stringify!($name), || $path, || (), || libc::syscall(libc::$call, $($passed),*)) as c_int }
        }
    )*};
}

steps! {
    fn mkdir(path: *const c_char, mode: u32) at in_folder(HERE, path), is SYS_mkdirat(HERE, path, mode);
    fn fsync(fd: c_int) at of_file(fd), is SYS_fsync(fd);
    fn rename(from: *const c_char, to: *const c_char) at in_folder(HERE, to), is SYS_renameat2(HERE, from, HERE, to, 0);
    fn unlinkat(fd: c_int, path: *const c_char, flags: c_int) at in_folder(fd, path), is SYS_unlinkat(fd, path, flags);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: u32) -> c_int {
    // SAFETY: as in `steps`. The mode is read only with the flags that call for one.
    unsafe {
        let created =
            || if flags & libc::O_CREAT == 0 { PathBuf::new() } else { in_folder(HERE, path) };
        step("create", created, || (), || libc::syscall(libc::SYS_openat, HERE, path, flags, mode))
            as c_int
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
    // SAFETY: as in `steps`.
    let write = |len: usize| unsafe { libc::syscall(libc::SYS_write, fd, bytes, len) };
    step("write", || of_file(fd), || _ = write(len / 2), || write(len)) as isize
}
