//! Mapped memory: private, or shared through a memfd.
//!
//! Every call that unmaps or drops pages goes through libc, never through rustix's raw system calls.
//! UCX and Open MPI hook libc's functions to learn that memory which they have registered is gone.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Once;

use rustix::fs::{self, MemfdFlags, Mode};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::limits::huge_page_bytes;
use crate::log::report;

/// A range of zeroed pages, which are allocated when first touched and unmapped on drop.
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
    shared: bool,
}

// SAFETY: a mapping only hands out a raw pointer; those who use that pointer synchronise.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// Makes a file in memory. It has no name in any directory, so it vanishes with its last user.
pub(crate) fn memory_file(len: usize) -> io::Result<OwnedFd> {
    let file = fs::memfd_create("rankwire", MemfdFlags::CLOEXEC)?;
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    set_file_len(&file, len)?;
    Ok(file)
}

/// Sizes a file. Beyond `ulimit -f` it fails with the kind `FileTooLarge`, where the bare system
/// call would kill the process with SIGXFSZ.
pub(crate) fn set_file_len(file: impl AsFd, len: usize) -> io::Result<()> {
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Fsize).current
        && limit < len as u64
    {
        let message =
            format!("it needs a file of {len} bytes, and the limit is {limit}: raise ulimit -f");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(fs::ftruncate(file, len as u64)?)
}

/// # Safety
/// Nothing uses the range.
unsafe fn unmap(start: *mut c_void, len: usize) -> io::Result<()> {
    // SAFETY: the caller vouches for the range.
    if unsafe { libc::munmap(start, len) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The part of a range that is whole pages of this size.
fn whole_pages(range: Range<usize>, page: usize) -> Range<usize> {
    range.start.next_multiple_of(page)..range.end / page * page
}

impl Mapping {
    pub fn private(len: usize) -> io::Result<Self> {
        let mapping = Self::reserve(len, false)?;
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range was just reserved. If strict overcommit refuses it, it stays ours, where
        // a failed MAP_FIXED leaves a hole that another thread may fill before we unmap it.
        unsafe { mm::mprotect(mapping.base.as_ptr().cast(), mapping.len, access) }?;
        Ok(mapping.with_advice())
    }

    pub fn shared(file: impl AsFd, offset: usize, len: usize) -> io::Result<Self> {
        if (fs::fstat(&file)?.st_size as u64) < (offset + len) as u64 {
            return Err(io::Error::other("the shared file is shorter than agreed"));
        }
        let flags = MapFlags::SHARED | MapFlags::NORESERVE | MapFlags::FIXED;
        let mapping = Self::reserve(len, true)?;
        let (start, access) = (mapping.base.as_ptr().cast(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: it replaces the range that was just reserved, which nothing uses.
        match unsafe { mm::mmap(start, len, access, flags, file, offset as u64) } {
            Ok(_) => Ok(mapping.with_advice()),
            Err(error) => {
                // The range may be a hole now, and so another thread's.
                std::mem::forget(mapping);
                Err(error.into())
            }
        }
    }

    /// Reserves address space that starts on a huge page, since only such a range can get huge
    /// pages.
    fn reserve(len: usize, shared: bool) -> io::Result<Self> {
        let (len, flags) = (
            len.next_multiple_of(rustix::param::page_size()),
            MapFlags::PRIVATE | MapFlags::NORESERVE,
        );
        let huge_page = huge_page_bytes();
        // SAFETY: the kernel chooses the address, and only the two ends of that range are unmapped.
        let base = unsafe {
            let wide =
                mm::mmap_anonymous(ptr::null_mut(), len + huge_page, ProtFlags::empty(), flags)?;
            let skipped = wide.addr().next_multiple_of(huge_page) - wide.addr();
            if skipped > 0 {
                unmap(wide, skipped)?;
            }
            unmap(wide.byte_add(skipped + len), huge_page - skipped)?;
            wide.byte_add(skipped)
        };
        Ok(Self {
            base: NonNull::new(base.cast()).expect("mmap does not return null"),
            len,
            shared,
        })
    }

    fn with_advice(self) -> Self {
        self.keep_from_children(0, self.len);
        // A core dump must not walk what is mostly empty address space.
        // SAFETY: the advice changes no content.
        unsafe { self.advise(0, self.len, libc::MADV_DONTDUMP) };
        self
    }

    /// Leaves the pages of a range out of a `fork`. A child must not keep the job's memory alive, nor
    /// make registered pages copy-on-write.
    pub fn keep_from_children(&self, offset: usize, len: usize) {
        let into_page = offset % rustix::param::page_size();
        // SAFETY: the advice changes no content.
        unsafe { self.advise(offset - into_page, len + into_page, libc::MADV_DONTFORK) };
    }

    /// Asks for huge pages where a range has whole ones. This has no effect where the system gives
    /// none.
    ///
    /// Most systems give shared memory huge pages only if asked to collapse it, which Linux does
    /// from 6.1, for a range that has a page already. That memory is then taken at once.
    pub fn prefer_huge_pages(&self, offset: usize, len: usize) {
        const MADV_COLLAPSE: i32 = 25;
        let advise = |offset, len, advice| {
            // SAFETY: none of this advice changes any content.
            unsafe { self.advise(offset, len, advice) }
        };
        let size = huge_page_bytes();
        let collapse =
            |page| advise(page, 1, libc::MADV_POPULATE_WRITE) && advise(page, size, MADV_COLLAPSE);
        let pages = whole_pages(offset..offset + len, size);
        if !pages.is_empty() && advise(pages.start, pages.len(), libc::MADV_HUGEPAGE) && self.shared
        {
            pages.step_by(size).all(collapse);
        }
    }

    /// Takes the pages of a range now, so that a lack of them is an error, and not a SIGBUS later.
    /// Before Linux 5.14 it does nothing. `offset` is page-aligned.
    pub fn populate(&self, offset: usize, len: usize) -> io::Result<()> {
        // SAFETY: the advice changes no content.
        if unsafe { self.advise(offset, len, libc::MADV_POPULATE_WRITE) } {
            return Ok(());
        }
        match io::Error::last_os_error().raw_os_error() {
            Some(libc::ENOMEM | libc::EFAULT) => Err(io::Error::other(
                "the kernel has no more memory to commit. Free some, or raise CommitLimit in /proc/meminfo \
                 (with vm.overcommit_ratio).",
            )),
            _ => Ok(()),
        }
    }

    /// Gives pages back to the system. They read as zeros afterwards.
    ///
    /// # Safety
    /// No process uses the range.
    pub unsafe fn discard(&self, offset: usize, len: usize) {
        let advice = if self.shared { libc::MADV_REMOVE } else { libc::MADV_DONTNEED };
        self.invalidate_registrations(offset, len);
        // SAFETY: the content matters to nobody.
        unsafe { self.advise(offset, len, advice) };
    }

    /// Tells libc's hooks that another rank has discarded a range. Its content stays.
    pub fn announce_discard(&self, offset: usize, len: usize) {
        // Ranks that have a private mapping in common are simulated, and have one libc.
        if !self.shared {
            return;
        }
        self.invalidate_registrations(offset, len);
        // SAFETY: in a shared mapping this drops only entries of the page table.
        unsafe { self.advise(offset, len, libc::MADV_DONTNEED) };
    }

    /// Makes Open MPI give up its cached registrations that touch some pages.
    ///
    /// Such a registration may reach into a live neighbour, and be in use for that. Open MPI aborts
    /// if it begins exactly where a discard does, but marks it invalid for any other address. Open
    /// MPI's hook runs before the system call.
    fn invalidate_registrations(&self, offset: usize, len: usize) {
        assert!(offset.is_multiple_of(2) && len > 1);
        // SAFETY: the kernel refuses an address that is not page-aligned.
        unsafe { self.advise(offset + 1, len - 1, libc::MADV_DONTNEED) };
    }

    /// Returns true if the kernel took the advice.
    ///
    /// # Safety
    /// The advice changes no content that matters to anybody.
    unsafe fn advise(&self, offset: usize, len: usize, advice: i32) -> bool {
        // SAFETY: the range is mapped, and the caller vouches for the advice.
        unsafe { libc::madvise(self.at(offset, len).as_ptr().cast(), len, advice) == 0 }
    }

    /// Returns the address of `len` bytes at `offset`, which must lie inside the mapping.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= self.len && len <= self.len - offset, "a range outside its mapping");
        // SAFETY: in bounds, as just checked.
        unsafe { self.base.add(offset) }
    }

    /// Asks that these pages, not yet touched, come from a NUMA zone. `offset` is page-aligned.
    pub fn prefer_zone(&self, offset: usize, len: usize, zone: usize) {
        let mut mask = vec![0u64; zone / 64 + 1];
        mask[zone / 64] = 1 << (zone % 64);
        // The kernel reads one bit fewer than it is told.
        let bits = mask.len() * 64 + 1;
        let start = self.at(offset, len).as_ptr();
        // SAFETY: the range is mapped and the mask is as long as stated; no content changes.
        let status = unsafe {
            libc::syscall(libc::SYS_mbind, start, len, libc::MPOL_PREFERRED, mask.as_ptr(), bits, 0)
        };
        if status != 0 {
            let error = io::Error::last_os_error();
            static LOGGED: Once = Once::new();
            LOGGED
                .call_once(|| report!(info, "mbind failed ({error}): pages lie where first used"));
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever holds a pointer into it keeps it alive.
        let _ = unsafe { unmap(self.base.as_ptr().cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_huge_pages_are_asked_for() {
        assert_eq!(whole_pages(2..66, 2), 2..66);
        assert_eq!(whole_pages(6..1100, 512), 512..1024);
        assert!(whole_pages(6..70, 512).is_empty());
    }
}
