//! Workloads that check every word, on the paths where devices differ from their emulation.

use rankwire::{Buffer, Worker};

use super::{Outcome, steps};

/// Runs one round on every worker, and returns the number of results that this one found wrong.
type Workload = fn(&Worker, u64) -> Outcome<u64>;

pub const ALL: [(&str, Workload); 4] = [
    ("calls of every size", calls),
    ("buffers", buffers),
    ("one-sided access", one_sided),
    ("collectives", collectives),
];

/// Lengths in words, around the limits of an inline request, a packet, a message and a fragment.
const LENGTHS: [usize; 12] = [0, 1, 7, 11, 26, 127, 513, 2000, 2049, 9000, 40_000, 140_000];

fn pattern(seed: u64, len: usize) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u64(..)).collect()
}

/// The workers that this one sends to: the one with its index in some other ranks.
fn targets(w: &Worker) -> impl Iterator<Item = usize> {
    steps(w.ranks()).skip(1).map(|step| (w.id() + step * w.workers()) % w.size())
}

/// A seed that differs between workers, rounds and lengths.
fn seed(id: usize, round: u64, nth: usize) -> u64 {
    (id as u64) << 40 | round << 8 | nth as u64
}

fn calls(w: &Worker, round: u64) -> Outcome<u64> {
    // The next position in `LENGTHS` of each caller, and the wrong calls.
    let seen = w.state((vec![0; w.size()], 0))?;
    let take =
        |w: &Worker, (next, wrong): &mut (Vec<usize>, u64), (round, words): (u64, Vec<u64>)| {
            let nth = next[w.caller()];
            next[w.caller()] += 1;
            let expected = LENGTHS.get(nth).map(|&len| pattern(seed(w.caller(), round, nth), len));
            *wrong += u64::from(Some(words) != expected);
        };
    for (nth, len) in LENGTHS.into_iter().enumerate() {
        for to in targets(w) {
            seen.send(w, to, take, (round, pattern(seed(w.id(), round, nth), len)));
        }
        w.flush();
    }
    let (next, wrong) = seen.into_inner(w)?;
    let complete = next.iter().filter(|&&next| next == LENGTHS.len()).count();
    Ok(wrong + targets(w).count().abs_diff(complete) as u64)
}

fn buffers(w: &Worker, round: u64) -> Outcome<u64> {
    let invert = |_: &Worker, mut words: Buffer<u64>| {
        words.iter_mut().for_each(|word| *word = !*word);
        words
    };
    let mut wrong = 0;
    for to in targets(w) {
        for (nth, len) in LENGTHS.into_iter().enumerate() {
            let sent = pattern(seed(w.id(), round, nth), len);
            let back = w.call(to, invert, w.buffer_from(&sent)?).wait()?;
            wrong += u64::from(!back.iter().map(|word| !word).eq(sent));
        }
    }
    Ok(wrong)
}

/// A put must be in the owner's memory when it ends.
fn one_sided(w: &Worker, round: u64) -> Outcome<u64> {
    let exposed = w.expose(w.buffer::<u64>(LENGTHS[LENGTHS.len() - 1])?)?;
    let regions = w.all_gather(exposed.region())?;
    let mut wrong = 0;
    for (turn, to) in (0..).zip(targets(w)) {
        let round = round * 100 + turn;
        for (nth, len) in LENGTHS.into_iter().enumerate() {
            let words = pattern(seed(to, round, nth), len);
            regions[to].put(w, 0, &words).wait()?;
            w.barrier()?;
            let mut own = vec![0; len];
            exposed.read(0, &mut own)?;
            wrong += u64::from(own != pattern(seed(w.id(), round, nth), len));
            wrong += u64::from(*regions[to].get(w, 0..len).wait()? != words);
            w.barrier()?;
        }
    }
    Ok(wrong)
}

fn collectives(w: &Worker, round: u64) -> Outcome<u64> {
    let mut wrong = 0;
    for (nth, len) in LENGTHS.into_iter().enumerate() {
        let (words, size) = (pattern(seed(0, round, nth), len), w.size() as u64);
        let times =
            |factor: u64| Vec::from_iter(words.iter().map(|word| word.wrapping_mul(factor)));
        let mut sum = times(w.id() as u64 + 1);
        w.all_reduce_slice(&mut sum, u64::wrapping_add)?;
        wrong += u64::from(sum != times(size * (size + 1) / 2));
    }
    Ok(wrong)
}
