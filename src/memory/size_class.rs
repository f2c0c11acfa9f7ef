//! The sizes in which blocks are allocated.

/// The alignment of every block's start and size.
pub(super) const ALIGNMENT: usize = 64;
/// The size of the largest class. Larger blocks are whole pages, and are never cached.
pub(super) const MAX_CLASS_BYTES: usize = 256 << 10;
pub(super) const CLASSES: usize = class_of(MAX_CLASS_BYTES).0 + 1;
const PAGE: usize = 4096;

/// Returns the class of a length from 1 up, and the size of that class. Each doubling has four
/// classes, so less than a fifth of a large block is wasted.
#[inline]
pub(super) const fn class_of(len: usize) -> (usize, usize) {
    let lines = (len - 1) / ALIGNMENT;
    let shift = (lines | 4).ilog2() - 2;
    (4 * shift as usize + (lines >> shift), (((lines >> shift) + 1) << shift) * ALIGNMENT)
}

/// Returns the size of the block that serves `len` bytes. It saturates, so that an absurd length
/// fails to allocate.
pub(super) fn size_for(len: usize) -> usize {
    if len <= MAX_CLASS_BYTES {
        class_of(len).1
    } else {
        len.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_dense_and_each_size_is_its_own_class() {
        let mut last = (0, ALIGNMENT);
        for len in 1..=MAX_CLASS_BYTES {
            let (class, size) = class_of(len);
            assert!(
                size >= len
                    && size.is_multiple_of(ALIGNMENT)
                    && size - len < ALIGNMENT.max(size / 5)
            );
            assert_eq!(class_of(size), (class, size));
            assert_eq!(class, last.0 + usize::from(size > last.1));
            last = (class, size);
        }
        assert_eq!(class_of(MAX_CLASS_BYTES + 1).0, CLASSES);
    }
}
