//! Hashes that the compiler can work out when their input is constant. They guard against
//! accidents, not against an attacker.

/// Scrambles a word.
#[inline]
pub(super) fn mix(word: u64) -> u64 {
    let product = u128::from(word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// Adds a word to a hash in which the order counts.
#[inline]
pub(super) fn chain(hash: u64, word: u64) -> u64 {
    mix(hash.rotate_left(23) ^ word)
}

/// Hashes a name or other bytes. Up to 16 bytes take no loop.
#[inline]
pub(super) fn of_bytes(bytes: &[u8]) -> u64 {
    let mut hash = mix(bytes.len() as u64);
    let mut rest = bytes;
    while let Some((word, tail)) = rest.split_first_chunk().filter(|_| rest.len() > 16) {
        (hash, rest) = (chain(hash, u64::from_le_bytes(*word)), tail);
    }
    let (first, last) = if let (Some(a), Some(b)) = (rest.first_chunk(), rest.last_chunk()) {
        (u64::from_le_bytes(*a), u64::from_le_bytes(*b))
    } else if let (Some(a), Some(b)) = (rest.first_chunk(), rest.last_chunk()) {
        (u32::from_le_bytes(*a).into(), u32::from_le_bytes(*b).into())
    } else if let [a, .., b] | [a @ b] = *rest {
        (u16::from_le_bytes([a, rest[rest.len() / 2]]).into(), b.into())
    } else {
        (0, 0)
    };
    chain(chain(hash, first), last)
}

/// Adds a word to a hash as [`chain`] does, but more weakly and in half the instructions.
#[inline]
pub(super) fn step(hash: u64, word: u64) -> u64 {
    hash.wrapping_add(word).wrapping_mul(0x5851_f42d_4c95_7f2d).rotate_left(23)
}

/// A polynomial hash of a series of words, which does not depend on how they are grouped.
#[derive(Clone, Copy)]
pub(super) struct Contents {
    hash: u64,
    /// The polynomial's base, to the power of the number of words.
    scale: u64,
}

impl Default for Contents {
    #[inline]
    fn default() -> Self {
        Self { hash: 0, scale: 1 }
    }
}

impl Contents {
    #[inline]
    pub fn push(&mut self, word: u64) {
        self.append(Self { hash: mix(word), scale: 0x5851_f42d_4c95_7f2d });
    }

    #[inline]
    pub fn append(&mut self, next: Self) {
        self.hash = self.hash.wrapping_mul(next.scale).wrapping_add(next.hash);
        self.scale = self.scale.wrapping_mul(next.scale);
    }

    #[inline]
    pub fn hash(self) -> u64 {
        self.hash
    }
}
