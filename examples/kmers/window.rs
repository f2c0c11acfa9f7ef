//! A window that slides over bases, and counts each k-mer in it. A k-mer has two bits for each base.

use rankwire::Worker;
use rankwire::containers::Counter;

/// So many k-mers are handed to the counter at once.
const BATCH: usize = 1 << 14;

const BLANK: u8 = 5;
const INVALID: u8 = 6;

/// What each byte means: one of the four bases, an ambiguous or masked base or a gap, or a blank.
const CODES: [u8; 256] = {
    let classes: [&[u8]; 6] = [b"A", b"C", b"G", b"TU", b"NRYSWKMBDHVX-.*", b" \t"];
    let (mut codes, mut code) = ([INVALID; 256], 0);
    while code < classes.len() {
        let mut letters = classes[code];
        while let [letter, rest @ ..] = letters {
            codes[*letter as usize] = code as u8;
            codes[letter.to_ascii_lowercase() as usize] = code as u8;
            letters = rest;
        }
        code += 1;
    }
    codes
};

pub fn is_sequence(byte: u8) -> bool {
    CODES[usize::from(byte)] != INVALID
}

pub fn spell(kmer: u64, k: usize) -> String {
    (0..k).rev().map(|nth| char::from(b"ACGT"[(kmer >> (2 * nth)) as usize % 4])).collect()
}

pub struct Window<'a> {
    w: &'a Worker,
    counts: Counter<u64>,
    k: usize,
    canonical: bool,
    forward: u64,
    /// The reverse complement.
    backward: u64,
    /// Known bases in a row.
    run: usize,
    unsent: Vec<u64>,
    sent: (u64, u64),
}

impl<'a> Window<'a> {
    pub fn new(w: &'a Worker, counts: Counter<u64>, k: usize, canonical: bool) -> Self {
        Self {
            w,
            counts,
            k,
            canonical,
            forward: 0,
            backward: 0,
            run: 0,
            unsent: vec![],
            sent: (0, 0),
        }
    }

    pub fn k(&self) -> usize {
        self.k
    }

    /// Starts another sequence.
    pub fn clear(&mut self) {
        self.run = 0;
    }

    pub fn feed(&mut self, letters: &[u8]) {
        for letters in letters.chunks(BATCH) {
            self.slide(letters);
            if self.unsent.len() >= BATCH {
                self.send();
            }
        }
    }

    /// Returns the number of k-mers that were sent, and their wrapping sum.
    pub fn finish(mut self) -> (u64, u64) {
        self.send();
        self.sent
    }

    fn slide(&mut self, letters: &[u8]) {
        let Self { k, canonical, mut forward, mut backward, mut run, .. } = *self;
        for &letter in letters {
            match CODES[usize::from(letter)] {
                base @ 0..=3 => {
                    forward = (forward << 2 | u64::from(base)) & u64::MAX >> (64 - 2 * k);
                    backward = backward >> 2 | u64::from(3 - base) << (2 * k - 2);
                    run += 1;
                    if run >= k {
                        self.unsent.push(if canonical { forward.min(backward) } else { forward });
                    }
                }
                BLANK => {}
                _ => run = 0,
            }
        }
        (self.forward, self.backward, self.run) = (forward, backward, run);
    }

    fn send(&mut self) {
        self.sent.0 += self.unsent.len() as u64;
        self.sent.1 = self.unsent.iter().fold(self.sent.1, |sum, &kmer| sum.wrapping_add(kmer));
        self.counts.increment_many(self.w, self.unsent.drain(..));
    }
}
