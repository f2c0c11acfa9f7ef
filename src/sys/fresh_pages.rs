//! Speeding up the first writes to a large allocation.

use std::ptr::NonNull;

/// The size from which the test for fresh pages costs nothing beside the copy.
const MIN_BYTES: usize = 1 << 20;

/// Has the kernel allocate the pages of `bytes`, which are about to be written whole, if they seem untouched.
/// That saves a trap for each page, which is a fifth of its cost.
///
/// Huge pages would save more, but a virtual machine often takes five times as long to find them.
#[inline]
pub(crate) fn prepare_to_fill(bytes: &mut [u8]) {
    if bytes.len() >= MIN_BYTES {
        populate_if_untouched(bytes);
    }
}

fn populate_if_untouched(bytes: &mut [u8]) {
    let page = rustix::param::page_size();
    let before = bytes.as_ptr().addr().wrapping_neg() % page;
    let pages = &mut bytes[before..];
    if !is_resident(pages, pages.len() / 2) {
        // SAFETY: the range starts on a page and is ours, and the advice changes no content.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_POPULATE_WRITE) };
    }
}

fn is_resident(bytes: &[u8], at: usize) -> bool {
    let byte = NonNull::from(&bytes[at]).as_ptr();
    let (page, mut flags) = (byte.map_addr(|at| at & !(rustix::param::page_size() - 1)), 1);
    // SAFETY: the page is mapped, and the kernel writes one byte for it.
    unsafe { libc::mincore(page.cast(), 1, &mut flags) };
    flags & 1 == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fresh_memory_becomes_resident_and_keeps_its_content() {
        let (mut bytes, places) = (vec![0u8; 40 << 20], [10 << 20, 30 << 20]);
        bytes[5 << 20] = 1;
        assert_eq!(places.map(|at| is_resident(&bytes, at)), [false; 2]);
        prepare_to_fill(&mut bytes[1..]);
        assert_eq!(places.map(|at| is_resident(&bytes, at)), [true; 2], "it needs Linux 5.14");
        assert_eq!(bytes.iter().map(|&byte| usize::from(byte)).sum::<usize>(), 1);
    }
}
