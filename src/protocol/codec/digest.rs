//! The receiver's fast check: one word that sums up the structs and enums of a value.
//!
//! It covers their names, the names of their fields and the indices of their variants. Fields with
//! no name count by their contents. For a struct of numbers both sides come to the same expression,
//! and the compiler removes the comparison.

use std::mem;

use super::CodecError;
use super::hash::{self, chain, mix, step};
use super::observer::{Field, Kind, Observer, Record, Sink};

/// How much of a string is hashed, besides its length. It only has to differ from a default.
const MAX_HASHED_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Digest {
    /// A sum, since sets and maps change their order. It is 0 while no struct or enum was met.
    pub sum: u64,
    contents: u64,
}

/// The digest of one struct or enum.
pub(super) struct Summary {
    sum: u64,
    /// For a tuple struct or variant, the hash of the contents before it.
    before: Option<u64>,
}

impl Summary {
    #[inline]
    fn add(&mut self, word: u64) {
        self.sum = self.sum.wrapping_add(word);
    }
}

impl Record for Summary {
    #[inline]
    fn variant(&mut self, index: u32) {
        self.add(u64::from(index) << 2);
    }

    #[inline]
    fn kind(&mut self, kind: Kind) {
        self.add(kind as u64);
    }

    #[inline]
    fn field(&mut self, kind: Kind, _: Field) {
        if kind == Kind::Tuple {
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
    type Record = Summary;
    type Hash = u64;

    #[inline]
    fn open(&mut self, name: &'static str) -> Summary {
        Summary { sum: hash::of_bytes(name.as_bytes()), before: None }
    }

    #[inline]
    fn close(&mut self, mut summary: Summary) -> Result<(), CodecError> {
        if let Some(before) = summary.before {
            summary.add(self.contents);
            self.contents = step(before, self.contents);
        }
        self.sum = self.sum.wrapping_add(mix(summary.sum));
        Ok(())
    }

    #[inline]
    fn begin_tuple(&mut self, summary: &mut Summary) {
        summary.before = Some(mem::take(&mut self.contents));
    }

    #[inline]
    fn number<const N: usize>(&mut self, bytes: [u8; N]) {
        for part in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..part.len()].copy_from_slice(part);
            // With its width, a zero counts too.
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

impl Sink for Digest {
    #[inline]
    fn output(&mut self) -> Option<&mut Vec<u8>> {
        None
    }
}
