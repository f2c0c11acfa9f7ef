//! A pool of byte vectors, for frames and messages.

/// The most memory that a pool keeps.
const MAX_BYTES: usize = 4 << 20;

/// Empty vectors that have memory. The last one given is the first taken, while it is still in the
/// cache.
#[derive(Default)]
pub(crate) struct VecPool {
    vectors: Vec<Vec<u8>>,
    bytes: usize,
}

impl VecPool {
    #[inline]
    pub fn take(&mut self) -> Vec<u8> {
        let Some(vector) = self.vectors.pop() else { return Vec::with_capacity(256) };
        self.bytes -= vector.capacity();
        vector
    }

    #[inline]
    pub fn give(&mut self, mut vector: Vec<u8>) {
        if (1..=MAX_BYTES - self.bytes).contains(&vector.capacity()) {
            self.bytes += vector.capacity();
            vector.clear();
            self.vectors.push(vector);
        }
    }
}
