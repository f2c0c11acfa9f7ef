//! Copying memory that another core or a device uses.

use std::ffi::c_void;

/// Copies bytes that other threads, processes and devices may race with. Rust has no bytewise
/// atomic `memcpy` yet, so this calls the C library's through a pointer that the compiler cannot
/// see through. A race then gives mixed bytes, which are a valid `Pod`, and nothing worse.
///
/// # Safety
/// Both ranges are valid, and do not overlap.
#[inline]
pub(crate) unsafe fn copy_racing(into: *mut u8, from: *const u8, len: usize) {
    #[repr(C, packed)]
    struct Word(u64);

    // One word is the commonest access, and the call would double its time.
    if len == size_of::<Word>() {
        // SAFETY: the caller vouches for the ranges. The compiler assumes nothing about volatile bytes.
        return unsafe { into.cast::<Word>().write_volatile(from.cast::<Word>().read_volatile()) };
    }
    type Copy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    static MEMCPY: Copy = libc::memcpy;
    // SAFETY: the static is valid to read, and the caller vouches for the ranges.
    unsafe { (&raw const MEMCPY).read_volatile()(into.cast(), from.cast(), len) };
}

/// The size from which a copy bypasses the cache.
const STREAMING_BYTES: usize = 128 << 10;

/// Copies bytes that another core will read at once. The lengths must be equal.
///
/// Ordinary stores first fetch each line from the cache of its last reader. Between AMD's dies that
/// takes longer than writing to memory, so there a large copy bypasses the cache. On Intel's Sapphire
/// Rapids, bypassing it made such a call up to 1.6 times as slow.
pub(crate) fn copy_for_another_reader(into: &mut [u8], from: &[u8]) {
    if from.len() >= STREAMING_BYTES && is_amd() {
        copy_streaming(into, from)
    } else {
        into.copy_from_slice(from)
    }
}

/// Copies past the cache if `into` starts a cache line. The lengths must be equal.
pub(super) fn copy_streaming(into: &mut [u8], from: &[u8]) {
    assert_eq!(into.len(), from.len());
    // SAFETY: both slices are valid, and as long as stated.
    let done = unsafe { stream(into.as_mut_ptr(), from.as_ptr(), from.len()) };
    into[done..].copy_from_slice(&from[done..]);
}

/// Whether the processor is AMD's. Intel's have no SSE4a.
pub(super) fn is_amd() -> bool {
    cfg_select! {
        target_arch = "x86_64" => is_x86_feature_detected!("sse4a"),
        _ => false,
    }
}

/// Starts to fetch a cache line.
#[inline(always)]
pub(crate) fn prefetch_for_read(address: *const u8) {
    // SAFETY: a prefetch is a hint, which accesses nothing and cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

/// Starts to take a cache line from its readers, so that a write just after need not wait for that.
#[inline(always)]
pub(crate) fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch is a hint, which accesses nothing and cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
}

/// Copies as many of the first bytes as are worth streaming, and returns their number.
///
/// # Safety
/// As for [`stream`].
pub(crate) unsafe fn stream_if_large(into: *mut u8, from: *const u8, len: usize) -> usize {
    // SAFETY: the caller's promise is the same.
    if len < STREAMING_BYTES { 0 } else { unsafe { stream(into, from, len) } }
}

/// Copies all whole cache lines if `into` starts one, and returns their bytes. It copies four
/// parts side by side, which keeps more reads in flight than one could.
///
/// # Safety
/// Both pointers are valid for `len` bytes, and the ranges do not overlap.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(into: *mut u8, from: *const u8, len: usize) -> usize {
    use std::arch::x86_64::{
        __m128i, _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
    };
    const PARTS: usize = 4;
    /// The bytes copied from one part before the next. Changing parts every 128 bytes runs at a
    /// third of the speed on AMD Zen 3.
    const STEP: usize = 512;
    const PREFETCH_DISTANCE: usize = 512;

    if !into.addr().is_multiple_of(64) {
        return 0;
    }
    let (part, end) = (len / PARTS / STEP * STEP, len / 64 * 64);
    // SAFETY: every line ends by `end`, so inside both ranges, and `into` is
    // aligned. A prefetch cannot fault. The fence orders the stores before any
    // later use of the bytes, as these intrinsics require.
    unsafe {
        let copy_line = |line: usize| {
            _mm_prefetch(from.wrapping_add(line + PREFETCH_DISTANCE).cast(), _MM_HINT_T0);
            let words: [__m128i; 4] =
                std::array::from_fn(|i| _mm_loadu_si128(from.add(line + 16 * i).cast()));
            (0..4).for_each(|i| _mm_stream_si128(into.add(line + 16 * i).cast(), words[i]));
        };
        for at in (0..part).step_by(STEP) {
            for nth in 0..PARTS {
                (0..STEP / 64).for_each(|line| copy_line(nth * part + at + 64 * line));
            }
        }
        (PARTS * part..end).step_by(64).for_each(copy_line);
        _mm_sfence();
    }
    end
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream(_: *mut u8, _: *const u8, _: usize) -> usize {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_arrives_and_no_other_changes() {
        let from: Vec<_> = (0..STREAMING_BYTES + 600).map(|i| (i % 251) as u8 + 1).collect();
        for (len, skew) in [(0, 0), (1, 0), (511, 0), (512, 0), (599, 0), (599, 8)] {
            let (len, mut into) = (STREAMING_BYTES + len, vec![0; from.len() + 128]);
            let start = into.as_ptr().align_offset(64) + skew;
            copy_streaming(&mut into[start..][..len], &from[1..][..len]);
            assert!(
                into[start..][..len] == from[1..][..len]
                    && into.iter().filter(|&&byte| byte != 0).count() == len
            );
        }
    }
}
