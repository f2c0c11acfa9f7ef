//! Frames that come in several parts: blocks, a prelude's items, and pieces of the bytes.

use std::cell::RefCell;

use super::payload::PreludeItems;
use super::pool::VecPool;
use crate::error::Result;
use crate::memory::Block;
use crate::platform::random::HashMap;

/// What has come of one lane's next frame.
#[derive(Default)]
pub(crate) struct PartialFrame {
    pub blocks: Vec<Result<Block>>,
    /// The pieces so far, if the frame is cut into any.
    pub bytes: Option<Vec<u8>>,
    pub prelude: PreludeItems,
    /// True while the prelude's items are on their way. The lane is not read meanwhile.
    awaits_prelude: bool,
}

/// A thread's partial frames, by sender.
#[derive(Default)]
pub(crate) struct Reassembly(RefCell<HashMap<usize, PartialFrame>>);

impl Reassembly {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    #[inline(never)]
    pub fn awaits_prelude(&self, from: usize) -> bool {
        self.0.borrow().get(&from).is_some_and(|partial| partial.awaits_prelude)
    }

    pub fn begin_prelude(&self, from: usize) {
        self.0.borrow_mut().entry(from).or_default().awaits_prelude = true;
    }

    pub fn finish_prelude(&self, from: usize, items: PreludeItems) {
        let mut partials = self.0.borrow_mut();
        let partial = partials.entry(from).or_default();
        (partial.awaits_prelude, partial.prelude) = (false, items);
    }

    pub fn add_block(&self, from: usize, block: Result<Block>) {
        self.0.borrow_mut().entry(from).or_default().blocks.push(block);
    }

    /// Adds a piece that is not the last of its frame.
    pub fn add_piece(&self, from: usize, piece: &[u8], pool: &mut VecPool) {
        let mut partials = self.0.borrow_mut();
        let bytes = &mut partials.entry(from).or_default().bytes;
        bytes.get_or_insert_with(|| pool.take()).extend_from_slice(piece);
    }

    /// Takes out the frame that ends with `last_piece`. If that is its only piece, it is not copied,
    /// and `bytes` is `None`.
    pub fn finish(&self, from: usize, last_piece: &[u8]) -> PartialFrame {
        let mut partial = self.0.borrow_mut().remove(&from).unwrap_or_default();
        if let Some(bytes) = &mut partial.bytes {
            bytes.extend_from_slice(last_piece);
        }
        partial
    }
}
