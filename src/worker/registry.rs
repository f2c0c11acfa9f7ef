//! Adding trampolines to the table of handlers, and calling them.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ops::ControlFlow;

use super::core::Worker;
use crate::lane::{Handler, HandlerEntry};
use crate::protocol::frame::Run;

/// A type that stands for one handler, and runs its calls. It is all that the engine knows of types.
pub(crate) trait Trampoline {
    /// Runs the calls of one run, and must be sound for any bytes. Breaks if it has left some calls
    /// with [`Worker::pause_at`].
    fn run(w: &Worker, run: &Run<'_>) -> ControlFlow<()>;

    /// The name of the handler's type, for reports.
    fn name() -> &'static str;
}

/// Returns the entry of `T`, which the assembler adds to the table wherever this is inlined.
#[inline(always)]
pub(crate) fn handler_of<T: Trampoline>() -> Handler {
    macro_rules! add_entry {
        ($($load_address:literal),+) => {{
            let entry;
            // SAFETY: at run time this only computes an address. The four words there make a
            // `HandlerEntry` of the section.
            unsafe {
                asm!(
                    ".pushsection rankwire_handlers,\"aw\",%progbits",
                    ".balign 8",
                    "2: .quad {run}, {name}, 0, 0",
                    ".popsection",
                    $($load_address,)+
                    run = sym <T as Trampoline>::run,
                    name = sym <T as Trampoline>::name,
                    entry = out(reg) entry,
                    options(pure, nomem, nostack, preserves_flags),
                );
                Handler::at(entry)
            }
        }};
    }
    #[cfg(target_arch = "x86_64")]
    return add_entry!("lea {entry}, [rip + 2b]");
    #[cfg(target_arch = "aarch64")]
    return add_entry!("adrp {entry}, 2b", "add {entry}, {entry}, :lo12:2b");
}

/// Calls the trampoline of `entry`.
#[inline(always)]
pub(super) fn call_trampoline(entry: &HandlerEntry, w: &Worker, run: &Run<'_>) -> ControlFlow<()> {
    type RunFn = fn(&Worker, &Run<'_>) -> ControlFlow<()>;
    // SAFETY: only `handler_of` makes entries, and it puts a `Trampoline::run` there.
    let trampoline = unsafe { std::mem::transmute::<unsafe fn(), RunFn>(entry.trampoline) };
    trampoline(w, run)
}
