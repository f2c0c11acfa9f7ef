//! The GPU work that is pending on some memory, and how it is tracked.

use std::collections::VecDeque;

use cudarc::driver::CudaStream;

use super::api::{Status, api, output_of};
use super::context::with_context;
use super::event::Event;
use crate::error::{Error, ErrorKind, Result};

/// The work that is queued on some memory. An event leaves only once it has completed, or for a
/// write that waits for it.
#[derive(Default)]
pub(super) struct PendingWork {
    write: Option<Event>,
    reads: VecDeque<Event>,
    /// Why some work has no event. Its end cannot be known, so the memory is never used again.
    pub untracked: Option<Error>,
}

/// What work does to memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    Read,
    Write,
}

impl PendingWork {
    /// Returns the events that must complete before this use: those that have not yet, or have failed.
    pub fn before(&mut self, next: Use) -> Result<Vec<Event>> {
        self.untracked.clone().map_or(Ok(()), Err)?;
        self.write.take_if(|write| write.is_complete());
        let mut events = Vec::from_iter(self.write.clone());
        if next == Use::Write {
            self.reads.retain(|read| !read.is_complete());
            events.extend(self.reads.iter().cloned());
        }
        Ok(events)
    }

    /// Notes work that was queued behind the events of `before`.
    pub fn add(&mut self, kind: Use, end: &End) {
        match (end, kind) {
            (End::At(done), Use::Read) => {
                while self.reads.pop_front_if(|read| read.is_complete()).is_some() {}
                self.reads.push_back(done.clone());
            }
            (End::At(done), Use::Write) => {
                self.write = Some(done.clone());
                self.reads.clear();
            }
            (End::Passed(_), _) => {}
            (End::Unknown(error), _) => self.untracked = Some(error.clone()),
        }
    }
}

/// The end of the work that a stream holds.
pub(super) enum End {
    At(Event),
    /// No event could be recorded, so the work was waited for.
    Passed(Error),
    Unknown(Error),
}

impl End {
    pub fn of(stream: &CudaStream) -> Self {
        // A closure of the program's may have begun a capture, which would swallow the event.
        let error = match refuse_capture(stream).and_then(|()| Event::after(stream)) {
            Ok(done) => return Self::At(done),
            Err(error) if error.kind() == ErrorKind::Usage => return Self::Unknown(error),
            Err(error) => error,
        };
        // SAFETY: the stream is alive.
        let drain = || unsafe { (api().cuStreamSynchronize)(stream.cu_stream()) }.check();
        match with_context(stream.context(), drain) {
            Ok(()) => Self::Passed(error),
            Err(_) => Self::Unknown(error),
        }
    }

    pub fn into_event(self) -> Result<Event> {
        match self {
            Self::At(done) => Ok(done),
            Self::Passed(error) | Self::Unknown(error) => Err(error),
        }
    }
}

/// Fails if `stream` is capturing a graph. The graph could run at any later time, when the memory
/// has another owner.
pub(super) fn refuse_capture(stream: &CudaStream) -> Result<()> {
    // SAFETY: the stream is alive, and the pointer is to a local.
    let ask = || output_of(|to| unsafe { (api().cuStreamIsCapturing)(stream.cu_stream(), to) });
    match with_context(stream.context(), ask) {
        Ok(0) => Ok(()),
        Ok(_) | Err(Status::STREAM_CAPTURE_IMPLICIT) => Err(Error::new(
            ErrorKind::Usage,
            "a pool's buffer cannot be used on a stream that is capturing a CUDA graph, since the \
             graph could run after the buffer is reused. Give the graph memory of its own, and \
             copy between the two outside the capture.",
        )),
        Err(status) => Err(status.into_error("query a CUDA stream")),
    }
}
