//! A queue of bytes in shared memory, with many writers and one reader.
//!
//! It has two sides. Writers reserve room on the open side with one addition, copy their bytes there,
//! and add their length to that side's count of committed bytes. The reader opens the other side, and
//! reads the closed one once all that was reserved on it is committed.
//!
//! Nobody waits for anybody, and a side is always filled from its start, so a queue touches only as
//! much memory as it has ever held. It cannot refuse a writer: credit must keep it within its capacity.
#![allow(unsafe_code)]

use super::primitives::{AtomicU64, Ordering};

/// The bit of the `reserved` word that says which side is open. The rest counts that side's bytes.
const SIDE: u64 = 1 << 63;

/// The memory of one queue. Its words are zero at first.
///
/// # Safety
/// The words and the bytes are used for this queue alone, and it has one [`Reader`].
pub(crate) unsafe trait QueueMemory {
    /// The bytes of each side.
    fn capacity(&self) -> usize;

    fn reserved(&self) -> &AtomicU64;

    fn committed(&self, side: usize) -> &AtomicU64;

    /// # Safety
    /// Nothing else reads or writes these bytes meanwhile.
    unsafe fn write(&self, side: usize, offset: usize, bytes: &[u8]);

    /// # Safety
    /// These bytes have been written, and nothing writes them meanwhile.
    unsafe fn read<R>(
        &self,
        side: usize,
        offset: usize,
        len: usize,
        f: impl FnOnce(&[u8]) -> R,
    ) -> R;
}

fn split(reserved: u64) -> (usize, usize) {
    (usize::from(reserved & SIDE != 0), (reserved & !SIDE) as usize)
}

/// Appends `bytes`. Returns false if they do not fit, which leaves the queue stuck for good.
#[inline]
#[must_use]
pub(crate) fn push(queue: &impl QueueMemory, bytes: &[u8]) -> bool {
    let len = bytes.len() as u64;
    // Acquire: the reader has finished with this side before it opened it.
    let (side, offset) = split(queue.reserved().fetch_add(len, Ordering::Acquire));
    if offset + bytes.len() > queue.capacity() {
        return false;
    }
    // SAFETY: the range is reserved for this writer, and is not read until it is committed.
    unsafe { queue.write(side, offset, bytes) };
    // Release: a reader that counts these bytes sees them.
    queue.committed(side).fetch_add(len, Ordering::Release);
    true
}

/// The bytes that have come since the reader last changed sides.
#[inline]
pub(crate) fn unread(queue: &impl QueueMemory) -> usize {
    // Relaxed: a hint, which the doorbell's fences order against sleep.
    split(queue.reserved().load(Ordering::Relaxed)).1
}

/// The reading end of a queue.
pub(crate) struct Reader<M> {
    queue: M,
    /// The closed side.
    side: usize,
    /// How far the closed side has been read, and where it ends.
    offset: usize,
    end: usize,
    /// True once all of the closed side is known to be committed.
    is_complete: bool,
}

impl<M: QueueMemory> Reader<M> {
    pub fn new(queue: M) -> Self {
        Self { queue, side: 1, offset: 0, end: 0, is_complete: true }
    }

    /// Whether the closed side has more to read, now or once its writers have finished.
    pub fn has_rest(&self) -> bool {
        self.offset < self.end
    }

    /// Passes `f` what some whole pushes have appended. It returns how many bytes it has used, and gets
    /// the others again. Returns false if there is nothing to read now.
    #[inline]
    pub fn read(&mut self, f: impl FnOnce(&[u8]) -> usize) -> bool {
        if !self.has_rest() {
            if unread(&self.queue) == 0 {
                return false;
            }
            // Release: the writers of the side that opens come after our reads, and our reset.
            let closed = self.queue.reserved().swap(self.side as u64 * SIDE, Ordering::Release);
            ((self.side, self.end), self.offset, self.is_complete) = (split(closed), 0, false);
        }
        if !self.is_complete {
            let committed = self.queue.committed(self.side);
            // Acquire: pairs with every writer's addition.
            if committed.load(Ordering::Acquire) != self.end as u64 {
                return false;
            }
            // Relaxed: the next change of sides publishes it.
            committed.store(0, Ordering::Relaxed);
            self.is_complete = true;
        }
        let (offset, len) = (self.offset, self.end - self.offset);
        // The bytes are consumed first, so that an `f` that unwinds never gets them again.
        self.offset = self.end;
        // SAFETY: all of the side is committed, and it stays closed until it has been read.
        self.offset = offset + unsafe { self.queue.read(self.side, offset, len, f) }.min(len);
        true
    }
}
