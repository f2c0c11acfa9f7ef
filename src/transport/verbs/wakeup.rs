//! Sleeping until a completion event, or until another thread calls.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};

use crate::sys::verbs::CompletionChannel;

/// An eventfd that ends one thread's wait. It also orders what was written before the `wake`.
pub(super) struct Wakeup(OwnedFd);

impl Wakeup {
    pub fn new() -> io::Result<Self> {
        Ok(Self(event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Sleeps until an event on `channel`, a `wake`, or the time limit.
    pub fn wait(&self, channel: &CompletionChannel, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let mut fds = [PollFd::new(&self.0, PollFlags::IN), PollFd::new(channel, PollFlags::IN)];
        // A signal only ends the wait early.
        let _ = event::poll(&mut fds, limit.as_ref());
        if !fds[0].revents().is_empty() {
            let _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
        if !fds[1].revents().is_empty() {
            channel.acknowledge_events();
        }
    }

    /// Ends the current or the next wait.
    pub fn wake(&self) {
        // The write fails only if the counter is full, and then the thread is awake.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}
