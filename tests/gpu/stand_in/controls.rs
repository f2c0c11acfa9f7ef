//! The functions through which the tests steer and watch the stand-in.

use std::ffi::{CStr, c_char};

use crate::codes::Code;
use crate::machine::{CHANGED, Operation, machine};

/// Makes one call of `function` fail, after so many more have succeeded. A sticky error stays.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_fail(function: *const c_char, successes: usize, error: Code) {
    // SAFETY: it is a C string.
    let function = unsafe { CStr::from_ptr(function) }.to_string_lossy().into_owned();
    machine().failures.insert(function, (successes, error));
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_pause(is_paused: bool) {
    machine().is_paused = is_paused;
    CHANGED.notify_all();
}

/// In the order of the tests' `Counts`.
#[unsafe(no_mangle)]
extern "C" fn stand_in_count(counts: &mut [usize; 7]) {
    let m = machine();
    let queued = m.streams.iter().flat_map(|stream| &stream.queue);
    let copies = queued.filter(|operation| matches!(operation, Operation::Copy { .. })).count();
    *counts = [
        m.ranges.len(),
        m.events.len(),
        copies,
        m.pinned_bytes_copied,
        m.device_bytes_copied,
        m.blocking_calls,
        m.failures.len(),
    ];
}
