//! Making a handler on the rank that runs it.
#![allow(unsafe_code)]

/// Makes the value of a handler that captures nothing. Only a trampoline calls it, and each
/// trampoline's entry comes from a `handler_for_*` function, which takes an `F`.
#[inline(always)]
pub(super) fn zst_instance<F: Copy + Send + Sync + 'static>() -> F {
    const {
        assert!(
            size_of::<F>() == 0,
            "a handler must capture nothing and cannot be a function pointer, since it runs in \
             another process: pass the values as its argument, or keep them in a State"
        );
    }
    // SAFETY: `F` has no bytes. Its trampoline is called only after a thread of this same build
    // held an `F`, and that value may be copied, sent to any thread and kept for ever.
    unsafe { std::ptr::dangling::<F>().read() }
}
