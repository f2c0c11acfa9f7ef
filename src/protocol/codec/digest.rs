//! The receiver's fast check: one word that sums up the structs and enums of a value.
//!
//! It covers their names, the names of their fields and the indices of their variants. Fields with
//! no name count by their contents. For a struct of numbers both sides come to the same expression,
//! and the compiler removes the comparison.

use std::mem;

use super::error::CodecError;
use super::hash::{self, chain, mix, step};
use super::observer::{Field, FieldStyle, Observer, OutputObserver, Recorder};

/// How many bytes of a string are hashed, besides its length. The hash only has to differ from a
/// default's.
const MAX_HASHED_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Digest {
    /// The sum of the digests of the structs and enums so far, or 0 if there was none. It is a sum
    /// because sets and maps change their order.
    pub sum: u64,
    contents: u64,
}

/// The digest of one struct or enum.
pub(super) struct TypeDigest {
    sum: u64,
    /// The hash of the contents that came before, if this is a tuple struct or variant.
    before: Option<u64>,
}

impl TypeDigest {
    #[inline]
    fn add(&mut self, word: u64) {
        self.sum = self.sum.wrapping_add(word);
    }
}

impl Recorder for TypeDigest {
    #[inline]
    fn variant(&mut self, index: u32) {
        self.add(u64::from(index) << 2);
    }

    #[inline]
    fn kind(&mut self, kind: FieldStyle) {
        self.add(kind as u64);
    }

    #[inline]
    fn field(&mut self, kind: FieldStyle, _: Field) {
        if kind == FieldStyle::Tuple {
            self.add(1 << 40);
        }
    }

    // Forced inlining would make an unoptimised frame large.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn field_names(&mut self, names: &[&'static str]) {
        // The compiler would not unroll a loop, and so would hash the names at run time.
        macro_rules! unrolled {
            ($($index:literal)*) => {$(
                let Some(name) = names.get($index) else { return };
                self.add(hash::of_bytes(name.as_bytes()));
            )*};
        }
        unrolled!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        names[16..].iter().for_each(|name| self.add(hash::of_bytes(name.as_bytes())));
    }
}

impl Observer for Digest {
    type Recorder = TypeDigest;
    type Hash = u64;

    #[inline]
    fn open(&mut self, name: &'static str) -> TypeDigest {
        TypeDigest { sum: hash::of_bytes(name.as_bytes()), before: None }
    }

    #[inline]
    fn close(&mut self, mut digest: TypeDigest) -> Result<(), CodecError> {
        if let Some(before) = digest.before {
            digest.add(self.contents);
            self.contents = step(before, self.contents);
        }
        self.sum = self.sum.wrapping_add(mix(digest.sum));
        Ok(())
    }

    #[inline]
    fn begin_tuple(&mut self, digest: &mut TypeDigest) {
        digest.before = Some(mem::take(&mut self.contents));
    }

    #[inline]
    fn number<const N: usize>(&mut self, bytes: [u8; N]) {
        for part in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..part.len()].copy_from_slice(part);
            // The width is added, so that a zero changes the hash too.
            self.contents =
                step(self.contents, u64::from_le_bytes(word).wrapping_add(mix(N as u64)));
        }
    }

    #[inline]
    fn bytes(&mut self, bytes: &[u8]) {
        let start = &bytes[..bytes.len().min(MAX_HASHED_BYTES)];
        self.contents = step(self.contents, hash::of_bytes(start) ^ bytes.len() as u64);
    }

    #[inline]
    fn begin_sequence(&mut self) -> u64 {
        mem::take(&mut self.contents)
    }

    #[inline]
    fn end_element(&mut self, sum: &mut u64) {
        *sum = sum.wrapping_add(mix(mem::take(&mut self.contents)));
    }

    #[inline]
    fn end_sequence(&mut self, before: u64, sum: u64) {
        self.contents = chain(before, sum);
    }
}

impl OutputObserver for Digest {
    #[inline]
    fn output(&mut self) -> Option<&mut Vec<u8>> {
        None
    }
}
