//! A sample sort of random keys, which checks itself: `mpirun -n 4 target/release/examples/sort`
//!
//! Each worker sorts its keys. All pick the same splitters from samples of those, and one all-to-all
//! gives each worker the keys between two splitters.

mod common;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use common::{Outcome, check, mix, say, share};
use rankwire::Worker;

/// More samples give the workers more even shares.
const SAMPLES_PER_WORKER: usize = 256;

/// Sorts random keys across all workers, and checks the result
#[derive(Parser)]
struct Options {
    /// The number of keys in all, each of 8 bytes
    #[arg(default_value_t = 20_000_000, value_parser = clap::value_parser!(u64).range(..1 << 48))]
    keys: u64,

    /// Draw the keys from so many values, so that some repeat [default: 2⁶⁴]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    values: Option<u64>,

    /// Exchange the keys with MPI_Alltoallv, for comparison
    #[cfg(feature = "mpi")]
    #[arg(long)]
    mpi: bool,
}

/// A key with the worker that has it and its place there, so that equal keys can be split too.
type Sample = [u64; 3];

/// Returns how many of this worker's sorted `keys` go to each worker.
fn count_parts(w: &Worker, keys: &[u64]) -> Outcome<Vec<usize>> {
    let sample = |at: usize| [keys.get(at).copied().unwrap_or(u64::MAX), w.id() as u64, at as u64];
    let own: [Sample; SAMPLES_PER_WORKER] =
        std::array::from_fn(|nth| sample(nth * keys.len() / SAMPLES_PER_WORKER));
    let mut samples = vec![Sample::default(); SAMPLES_PER_WORKER * w.size()];
    w.all_gather_slice(&own, &mut samples)?;
    samples.sort_unstable();

    let place_of = |&[key, worker, at]: &Sample| match (w.id() as u64).cmp(&worker) {
        std::cmp::Ordering::Less => keys.partition_point(|&own| own <= key),
        std::cmp::Ordering::Equal => at as usize,
        std::cmp::Ordering::Greater => keys.partition_point(|&own| own < key),
    };
    let splitters = samples.iter().step_by(SAMPLES_PER_WORKER).skip(1).map(place_of);
    let borders: Vec<_> = [0].into_iter().chain(splitters).chain([keys.len()]).collect();
    Ok(borders.windows(2).map(|pair| pair[1] - pair[0]).collect())
}

/// Sends each worker its part of the keys, and fills the second array with theirs.
type Exchange = fn(&Worker, (&[u64], &[usize]), (&mut [u64], &[usize])) -> Outcome;

/// Returns this worker's share of all keys, in order.
fn sort(w: &Worker, mut keys: Vec<u64>, exchange: Exchange) -> Outcome<Vec<u64>> {
    keys.sort_unstable();
    let (counts, mut incoming) = (count_parts(w, &keys)?, vec![0; w.size()]);
    w.all_to_all_slice(&counts, &mut incoming)?;
    let mut sorted = vec![0; incoming.iter().sum()];
    exchange(w, (&keys, &counts), (&mut sorted, &incoming))?;
    drop(keys);
    // The stable sort finds each sender's run, and merges them.
    sorted.sort();
    Ok(sorted)
}

/// A count and a checksum, which do not depend on the keys' order.
fn digest(w: &Worker, keys: &[u64]) -> Outcome<[u64; 2]> {
    let mut digest =
        [keys.len() as u64, keys.iter().map(|&key| mix(key)).fold(0, u64::wrapping_add)];
    w.all_reduce_slice(&mut digest, u64::wrapping_add)?;
    Ok(digest)
}

fn run(w: &Worker, options: &Options) -> Outcome {
    let exchange: Exchange = match options {
        #[cfg(feature = "mpi")]
        Options { mpi: true, .. } => exchange_with_mpi,
        _ => |w, (keys, counts), (sorted, incoming)| {
            Ok(w.all_to_all_uneven(keys, counts, sorted, incoming)?)
        },
    };
    let (numbers, mut keys) = (share(w, 0..options.keys), Vec::new());
    let room = keys.try_reserve_exact((numbers.end - numbers.start) as usize);
    common::agree(w, room.map_err(|_| "there is no memory for so many keys".to_owned()))?;
    keys.extend(numbers.map(mix).map(|key| options.values.map_or(key, |values| key % values)));
    let before = digest(w, &keys)?;

    let start = Instant::now();
    let sorted = sort(w, keys, exchange)?;
    let largest_share = w.all_reduce(sorted.len(), usize::max)?;
    let milliseconds = start.elapsed().as_secs_f64() * 1e3;

    check(w, digest(w, &sorted)? == before, "the keys are the same")?;
    let highest_before = w.exclusive_scan(sorted.last().copied(), Option::max)?.flatten();
    check(w, highest_before.iter().chain(&sorted).is_sorted(), "the keys are in order")?;
    let (keys, workers) = (options.keys, w.size());
    say(
        w,
        format_args!(
            "sorted {keys} keys on {workers} workers in {milliseconds:.1} ms; the largest share has {largest_share}"
        ),
    )
}

#[cfg(feature = "mpi")]
fn exchange_with_mpi(
    w: &Worker,
    (keys, counts): (&[u64], &[usize]),
    (sorted, incoming): (&mut [u64], &[usize]),
) -> Outcome {
    use rankwire::mpi::datatype::{Partition, PartitionMut};
    use rankwire::mpi::topology::SimpleCommunicator;
    use rankwire::mpi::traits::CommunicatorCollectives;

    let fits = w.ranks() > 1 && w.workers() == 1 && keys.len().max(sorted.len()) < 1 << 31;
    let needs = "--mpi needs several ranks, each with one worker and fewer than 2³¹ keys";
    common::agree(w, fits.then_some(()).ok_or_else(|| needs.to_owned()))?;
    let [(counts, starts), (incoming, incoming_starts)] = [counts, incoming].map(|counts| {
        let counts: Vec<_> = counts.iter().map(|&count| count as i32).collect();
        let starts: Vec<i32> = (0..counts.len()).map(|nth| counts[..nth].iter().sum()).collect();
        (counts, starts)
    });
    let mut sorted = PartitionMut::new(sorted, incoming, incoming_starts);
    let keys = Partition::new(keys, counts, starts);
    SimpleCommunicator::world().all_to_all_varcount_into(&keys, &mut sorted);
    Ok(())
}

fn main() -> ExitCode {
    let options = Options::parse();
    common::run("sort", |w| run(w, &options))
}
