//! Refuses a value that is nested too deeply for the thread's stack.
#![allow(unsafe_code)]

use std::cell::LazyCell;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::error::{CodecError, TOO_DEEP};

/// The number of outer levels that are not checked, so that the check folds away for most types.
const UNCHECKED_LEVELS: u32 = 8;

/// The stack that is kept for one more level and for making the error: this, or a quarter of a
/// smaller stack.
const MAX_RESERVE: usize = 256 << 10;

/// The further stack that is kept for each level, because `Drop` recurses too, even where the codec
/// became a loop.
const DROP_BYTES_PER_LEVEL: usize = 128;

thread_local! {
    static STACK: LazyCell<Range<usize>> = const { LazyCell::new(bounds) };
}

/// Returns the depth of the next level. Options, sequences, maps and enums are levels, since every
/// recursive type needs one of them to end.
#[inline]
pub(super) fn descend(depth: u32) -> Result<u32, CodecError> {
    descend_keeping(depth, 0)
}

/// As [`descend`], for a pass that must leave so many more `bytes` for each level to a later one.
#[inline]
pub(crate) fn descend_keeping(depth: u32, bytes: usize) -> Result<u32, CodecError> {
    if depth >= UNCHECKED_LEVELS {
        check(depth, DROP_BYTES_PER_LEVEL + bytes)?;
    }
    Ok(depth + 1)
}

/// The lowest address that a codec which counts no levels may reach on this thread's stack. It leaves
/// a quarter of what is free now to the `Drop` of what it has made. It is 0 where the bounds are not known.
#[inline]
pub(crate) fn floor() -> usize {
    let stack = STACK.with(|stack| Range::clone(stack));
    let here = (&raw const stack).addr();
    if stack.contains(&here) { stack.start + (here - stack.start) / 4 } else { 0 }
}

#[inline(never)]
fn check(depth: u32, bytes_per_level: usize) -> Result<(), CodecError> {
    let here = (&raw const depth).addr();
    let stack = STACK.with(|stack| Range::clone(stack));
    let needed = MAX_RESERVE.min(stack.len() / 4) + depth as usize * bytes_per_level;
    // The bounds of a coroutine's stack are not known.
    if !stack.contains(&here) || here - stack.start > needed {
        return Ok(());
    }
    Err(too_deep(depth, stack.len()))
}

#[cold]
#[inline(never)]
fn too_deep(depth: u32, stack_bytes: usize) -> CodecError {
    CodecError::new(format_args!(
        "{TOO_DEEP} for this thread's stack, whose {} KiB run low after {depth} levels: send its nodes in a Vec",
        stack_bytes >> 10
    ))
}

/// Returns the addresses of this thread's stack, or an empty range if the system does not tell.
fn bounds() -> Range<usize> {
    let mut attributes = MaybeUninit::uninit();
    let (mut start, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the first call initialises the attributes, and only if it succeeds are they read and
    // destroyed. All pointers are to locals.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    start.addr()..start.addr() + size
}
