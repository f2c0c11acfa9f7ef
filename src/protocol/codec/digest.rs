//! The receiver's fast check: one word that sums up the structs and enums of a value.
//!
//! It covers their names, the names of their fields and the indices of their variants. Fields with
//! no name count by their contents. For a struct of numbers both sides come to the same expression,
//! and the compiler removes the comparison.

use super::CodecError;
use super::hash::{self, Contents, chain, mix};
use super::observer::{Field, Kind, Observer, Record, Sink};

/// How much of a string is hashed, besides its length. It only has to differ from a default.
const MAX_HASHED_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Digest {
    /// A sum, since sets and maps change their order. It is 0 while no struct or enum was met.
    pub sum: u64,
    contents: Contents,
}

pub(super) struct Summary {
    shape: u64,
    names: u64,
}

impl Record for Summary {
    #[inline(always)]
    fn variant(&mut self, index: u32) {
        self.shape = chain(self.shape, index.into());
    }

    #[inline(always)]
    fn kind(&mut self, kind: Kind) {
        self.names = self.names.wrapping_add(kind as u64);
    }

    #[inline(always)]
    fn field_names(&mut self, names: &[&'static str]) {
        // The compiler would not unroll a loop, and so would hash the names at run time.
        macro_rules! unrolled {
            ($($index:literal)*) => {$(
                let Some(name) = names.get($index) else { return };
                self.names = self.names.wrapping_add(hash::of_bytes(name.as_bytes()));
            )*};
        }
        unrolled!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for name in &names[16..] {
            self.names = self.names.wrapping_add(hash::of_bytes(name.as_bytes()));
        }
    }

    #[inline(always)]
    fn field(&mut self, kind: Kind, field: Field) {
        if kind == Kind::Tuple {
            self.shape = chain(self.shape, field.contents);
        }
    }
}

impl Observer for Digest {
    type Record = Summary;

    #[inline(always)]
    fn open(&mut self, name: &'static str) -> Summary {
        Summary { shape: hash::of_bytes(name.as_bytes()), names: 0 }
    }

    #[inline(always)]
    fn close(&mut self, summary: Summary) -> Result<(), CodecError> {
        self.sum = self.sum.wrapping_add(mix(summary.shape ^ summary.names));
        Ok(())
    }

    #[inline(always)]
    fn contents(&mut self) -> Option<&mut Contents> {
        Some(&mut self.contents)
    }

    #[inline(always)]
    fn number<const N: usize>(&mut self, bytes: [u8; N]) {
        for part in bytes.chunks(8) {
            let mut word = [N as u8; 8];
            word[..part.len()].copy_from_slice(part);
            self.contents.push(u64::from_le_bytes(word));
        }
    }

    #[inline]
    fn bytes(&mut self, bytes: &[u8]) {
        let start = &bytes[..bytes.len().min(MAX_HASHED_BYTES)];
        self.contents.push(chain(hash::of_bytes(start), bytes.len() as u64));
    }
}

impl Sink for Digest {
    #[inline(always)]
    fn output(&mut self) -> Option<&mut Vec<u8>> {
        None
    }
}
