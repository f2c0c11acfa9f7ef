//! Stream capture, and the calls that it forbids.

use std::cell::Cell;
use std::thread::{self, ThreadId};

use crate::codes::{Code, STREAM_CAPTURE_UNSUPPORTED};
use crate::machine::{Machine, Operation};

const GLOBAL: u32 = 0;
pub const RELAXED: u32 = 2;

thread_local! {
    /// The thread's `CUstreamCaptureMode`.
    pub static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// A stream's capture in progress.
pub struct Capture {
    mode: u32,
    thread: ThreadId,
    pub operations: Vec<Operation>,
    pub is_invalidated: bool,
}

impl Capture {
    pub fn new(mode: u32) -> Self {
        Self { mode, thread: thread::current().id(), operations: Vec::new(), is_invalidated: false }
    }

    /// The rule of `cuThreadExchangeStreamCaptureMode`, for the calling thread.
    pub fn forbids_unsafe_calls(&self) -> bool {
        let is_ours = self.thread == thread::current().id();
        match MODE.get() {
            RELAXED => false,
            _ if is_ours => self.mode != RELAXED,
            mode => mode == GLOBAL && self.mode == GLOBAL,
        }
    }
}

impl Machine {
    /// Fails if a capture `conflicts` with the call, and invalidates each that does.
    pub fn check_captures(
        &mut self,
        conflicts: impl Fn(usize, &Capture) -> bool,
    ) -> Result<(), Code> {
        let mut outcome = Ok(());
        for (index, stream) in self.streams.iter_mut().enumerate() {
            if let Some(capture) = stream.capture.as_mut().filter(|it| conflicts(index, it)) {
                capture.is_invalidated = true;
                outcome = Err(STREAM_CAPTURE_UNSUPPORTED);
            }
        }
        outcome
    }

    /// For what CUDA's reference calls a potentially unsafe call: an allocation, a wait or a query.
    pub fn check_unsafe_call(&mut self) -> Result<(), Code> {
        self.check_captures(|_, capture| capture.forbids_unsafe_calls())
    }
}
