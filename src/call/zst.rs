//! Making a handler on the rank that runs it.
#![allow(unsafe_code)]

/// Makes the value of a handler that captures nothing. Only a trampoline calls it, and each
/// trampoline's entry comes from a `handler_for_*` function, which takes an `F`.
#[inline(always)]
pub(super) fn zst_instance<F: Copy + Send + Sync + 'static>() -> F {
    // The public methods refuse such a handler when they are compiled. A constant here would repeat their
    // error, for a line of this crate.
    assert!(size_of::<F>() == 0, "a handler has a size");
    // SAFETY: `F` has no bytes. Its trampoline is called only after a thread of this same build
    // held an `F`, and that value may be copied, sent to any thread and kept for ever.
    unsafe { std::ptr::dangling::<F>().read() }
}
