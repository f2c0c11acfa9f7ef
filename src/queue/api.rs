//! The public methods of a queue.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::config::QueueConfig;
use super::control::Blocker;
use super::guards::{Message, Reservation};
use super::handle::Handle;
use super::wait::WaitFor;
use crate::error::{Error, ErrorKind, Result};
use crate::platform::simulation;
use crate::sys::copy::copy_for_another_reader;

/// A handle to a first-in, first-out queue in shared memory. Any number of threads and processes
/// write and read, and each message goes to one reader.
///
/// The queue lasts until its last handle is dropped, or that handle's process ends in any way. If
/// a process dies while it holds a message, the others skip that message and go on.
///
/// A call that waits blocks its thread, so a [`Worker`](crate::Worker) runs no handlers meanwhile.
/// A child made by `fork` must attach for itself, and neither use nor drop an inherited handle.
///
/// ```
/// # use rankwire::queue::{Queue, QueueConfig};
/// let queue = Queue::create(QueueConfig::new(1 << 20))?;
/// Queue::attach(queue.token())?.send(b"hello")?;     // in any process of this user
/// assert_eq!(*queue.receive()?, *b"hello");
/// # Ok::<(), rankwire::Error>(())
/// ```
///
/// # Errors
/// Besides the errors that it names, a method fails with [`ErrorKind::Queue`] if a stray write has
/// damaged the queue.
#[derive(Clone)]
pub struct Queue {
    pub(super) handle: Arc<Handle>,
}

impl Queue {
    /// Makes an empty queue. A limit that is zero or too large is an [`ErrorKind::Config`].
    pub fn create(config: QueueConfig) -> Result<Self> {
        simulation::refuse("a queue between processes")?;
        Ok(Self { handle: Arc::new(Handle::create(config.geometry()?)?) })
    }

    /// Joins the queue of that [`token`](Self::token). It works for as long as any process of this
    /// user that shows in `/proc` has a handle, be it the creator or not.
    ///
    /// Anything else is an [`ErrorKind::Queue`]: a queue that has ended, another user's, or one
    /// whose format has an unknown version.
    pub fn attach(token: &str) -> Result<Self> {
        simulation::refuse("a queue between processes")?;
        Ok(Self { handle: Arc::new(Handle::open(token)?) })
    }

    /// Joins a queue by the descriptor that its [`as_fd`](AsFd::as_fd) gave in another process, which
    /// has passed it on to a child or over a Unix socket. It works where `/proc` does not show that
    /// process, as between containers of one user. The caller keeps the descriptor, and may close it.
    ///
    /// ```
    /// # use rankwire::queue::{Queue, QueueConfig};
    /// let queue = Queue::create(QueueConfig::new(1000))?;
    /// Queue::attach_fd(&queue)?.send(b"hello")?;
    /// assert_eq!(&*queue.receive()?, b"hello");
    /// # Ok::<(), rankwire::Error>(())
    /// ```
    pub fn attach_fd(fd: impl AsFd) -> Result<Self> {
        simulation::refuse("a queue between processes")?;
        Ok(Self { handle: Arc::new(Handle::open_fd(fd.as_fd())?) })
    }

    /// The token that another process needs to attach: one word of letters, digits and hyphens. It
    /// is no secret, and gives other users nothing.
    pub fn token(&self) -> &str {
        &self.handle.token
    }

    /// The length of the longest message that the queue takes.
    pub fn largest(&self) -> usize {
        self.handle.geometry.limits.largest
    }

    /// How many messages were skipped so far because their writer or reader died holding them.
    pub fn lost(&self) -> u64 {
        self.handle.ring().control.lost()
    }

    /// Copies a message in, and waits for room if need be. It fails as [`reserve`](Self::reserve) does.
    #[inline]
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.send_timeout(message, Duration::MAX)
    }

    /// Sends as [`send`](Self::send) does, but gives up after `limit` with an [`ErrorKind::Timeout`].
    pub fn send_timeout(&self, message: &[u8], limit: Duration) -> Result<()> {
        self.reserve_timeout(message.len(), limit).map(|room| fill(room, message))
    }

    /// Sends as [`send`](Self::send) does, but returns `false`, having sent nothing, if there is no
    /// room now.
    pub fn try_send(&self, message: &[u8]) -> Result<bool> {
        Ok(self.try_reserve(message.len())?.map(|room| fill(room, message)).is_some())
    }

    /// Takes the next place in the queue for a message of `len` bytes, and waits for room if need be.
    ///
    /// More than [`largest`](Self::largest) is an [`ErrorKind::Usage`], and a closed queue an
    /// [`ErrorKind::Closed`].
    #[inline]
    pub fn reserve(&self, len: usize) -> Result<Reservation<'_>> {
        self.reserve_timeout(len, Duration::MAX)
    }

    /// Reserves as [`reserve`](Self::reserve) does, but gives up after `limit` with an
    /// [`ErrorKind::Timeout`].
    #[inline(always)]
    pub fn reserve_timeout(&self, len: usize, limit: Duration) -> Result<Reservation<'_>> {
        self.reserve_within(len, limit)?
            .map_err(|blocker| self.handle.timed_out(WaitFor::Room(len), limit, blocker))
    }

    /// Reserves as [`reserve`](Self::reserve) does, but returns `None` if there is no room now.
    pub fn try_reserve(&self, len: usize) -> Result<Option<Reservation<'_>>> {
        Ok(self.reserve_within(len, Duration::ZERO)?.ok())
    }

    /// Takes the oldest message, and waits for one if need be. Once the queue is closed and every
    /// message has been taken, it is an [`ErrorKind::Closed`].
    #[inline]
    pub fn receive(&self) -> Result<Message<'_>> {
        self.receive_timeout(Duration::MAX)
    }

    /// Receives as [`receive`](Self::receive) does, but gives up after `limit` with an
    /// [`ErrorKind::Timeout`].
    ///
    /// ```
    /// # use rankwire::{ErrorKind, queue::{Queue, QueueConfig}};
    /// let queue = Queue::create(QueueConfig::new(1000))?;
    /// let limit = std::time::Duration::from_millis(1);
    /// assert_eq!(queue.receive_timeout(limit).unwrap_err().kind(), ErrorKind::Timeout);
    ///
    /// queue.send(rankwire::bytemuck::cast_slice(&[1.5f32, 2.5]))?;
    /// let message = queue.receive_timeout(limit)?;
    /// assert_eq!(rankwire::bytemuck::cast_slice::<u8, f32>(&message), [1.5, 2.5]);
    /// # Ok::<(), rankwire::Error>(())
    /// ```
    #[inline]
    pub fn receive_timeout(&self, limit: Duration) -> Result<Message<'_>> {
        self.receive_within(limit)?
            .map_err(|blocker| self.handle.timed_out(WaitFor::Message, limit, blocker))
    }

    /// Receives as [`receive`](Self::receive) does, but returns `None` if no message is ready now.
    pub fn try_receive(&self) -> Result<Option<Message<'_>>> {
        Ok(self.receive_within(Duration::ZERO)?.ok())
    }

    /// Ends writing, for every process, and wakes all that wait. What was sent or reserved before
    /// still arrives. Closing again does nothing, and dropping a handle does not close.
    pub fn close(&self) -> Result<()> {
        let handle = &*self.handle;
        handle
            .wait(WaitFor::Lock, Duration::MAX, || handle.ring().try_close())?
            .map_err(|blocker| handle.timed_out(WaitFor::Lock, Duration::MAX, blocker))
    }

    // Always inlined: copying a guard that was returned through memory stalls a small send.
    #[inline(always)]
    fn reserve_within(
        &self,
        len: usize,
        limit: Duration,
    ) -> Result<Result<Reservation<'_>, Blocker>> {
        if len > self.largest() {
            return Err(self.oversized(len));
        }
        let handle = &*self.handle;
        let claim = handle.wait(WaitFor::Room(len), limit, || handle.ring().try_reserve(len))?;
        let claim = claim.inspect(|&claim| handle.prefetch_after(claim));
        Ok(claim.map(|claim| Reservation { handle, claim }))
    }

    #[inline(always)]
    fn receive_within(&self, limit: Duration) -> Result<Result<Message<'_>, Blocker>> {
        let handle = &*self.handle;
        let claim = handle.wait(WaitFor::Message, limit, || handle.ring().try_take())?;
        Ok(claim.map(|claim| Message { handle, claim }))
    }

    #[cold]
    fn oversized(&self, len: usize) -> Error {
        let message = format!(
            "a message of {len} bytes can never fit the queue {}, whose largest is {}. Split it, or \
             raise the limits in the QueueConfig.",
            self.token(),
            self.largest()
        );
        Error::new(ErrorKind::Usage, message)
    }
}

#[inline(always)]
fn fill(mut room: Reservation<'_>, message: &[u8]) {
    copy_for_another_reader(&mut room, message);
    room.commit();
}

/// The descriptor for [`Queue::attach_fd`]. It is read-only, and closed on `exec`. A copy of it keeps the
/// queue's memory alive.
impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.file.as_fd()
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue")
            .field("token", &self.token())
            .field("limits", &self.handle.geometry.limits)
            .finish()
    }
}
