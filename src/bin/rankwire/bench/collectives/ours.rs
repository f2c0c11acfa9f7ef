//! rankwire's side.

use rankwire::Worker;

use super::case::{Arrays, Case, Operation, ROOT};
use crate::Outcome;
use crate::bench::harness::Bench;
use crate::bench::measurement::Measurement;
use crate::bench::mpi_side::MpiSide;

/// The bytes of an array, or of each of its parts.
const SIZES: [usize; 10] =
    [8, 256, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 32 << 20, 64 << 20];
/// A size is left out if a part for each rank would take more than this.
const MAX_ARRAY_BYTES: usize = 256 << 20;

/// Each operation, with the names of its forms for equal and for uneven parts.
const FORMS: [(Operation, &[&str]); 8] = [
    (Operation::AllReduce, &["all_reduce_slice"]),
    (Operation::Reduce, &["reduce_slice"]),
    (Operation::ReduceScatter, &["reduce_scatter_slice", "reduce_scatter_uneven"]),
    (Operation::Broadcast, &["broadcast_slice"]),
    (Operation::Gather, &["gather_slice", "gather_uneven"]),
    (Operation::AllGather, &["all_gather_slice", "all_gather_uneven"]),
    (Operation::Scatter, &["scatter_slice", "scatter_uneven"]),
    (Operation::AllToAll, &["all_to_all_slice", "all_to_all_uneven"]),
];

pub fn collectives(bench: &Bench<'_>, max_bytes: usize) -> Outcome {
    let w = bench.w;
    let cases = |operation, is_uneven, parts: usize| {
        let fits = move |&bytes: &usize| bytes <= max_bytes && bytes * parts <= MAX_ARRAY_BYTES;
        SIZES.into_iter().filter(fits).map(move |bytes| Case {
            operation,
            is_uneven,
            items: bytes / 4,
        })
    };
    for (operation, names) in FORMS {
        let parts = if names.len() > 1 { w.size() } else { 1 };
        for (name, is_uneven) in names.iter().zip([false, true]) {
            for case in cases(operation, is_uneven, parts) {
                let mut arrays = Arrays::new(case, w.id(), w.size());
                operate(w, case, &mut arrays)?;
                arrays.check()?;
                compare(bench, name, case, || Ok(operate(w, case, &mut arrays)?))?;
            }
        }
    }
    cases(Operation::AllToAll, false, w.size()).try_for_each(|case| on_vectors(bench, case))
}

/// Compares the `all_to_all` that takes and returns vectors. Each result is the next input.
fn on_vectors(bench: &Bench<'_>, case: Case) -> Outcome {
    let w = bench.w;
    let mut arrays = Arrays::new(case, w.id(), w.size());
    let mut vectors = w.all_to_all(arrays.input.chunks(case.items).map(Vec::from).collect())?;
    arrays.output = vectors.concat();
    arrays.check()?;
    compare(bench, "all_to_all", case, || {
        vectors = w.all_to_all(std::mem::take(&mut vectors))?;
        Ok(())
    })
}

fn compare(bench: &Bench<'_>, name: &str, case: Case, mut run: impl FnMut() -> Outcome) -> Outcome {
    let w = bench.w;
    let ours = &mut |steps| {
        let seconds = case.time(steps, || Ok(w.barrier()?), &mut run)?;
        Ok(w.all_reduce(seconds, f64::max)?)
    };
    let measurement = bench.measure_self_timed(name, ours, MpiSide::Collective(case))?;
    bench.record(Measurement { bytes: Some(4 * case.items), ..measurement });
    Ok(())
}

fn operate(w: &Worker, case: Case, arrays: &mut Arrays) -> rankwire::Result<()> {
    let (Arrays { input, output, counts, own_counts, .. }, add) = (arrays, |a: f32, b| a + b);
    match (case.operation, case.is_uneven) {
        (Operation::AllReduce, _) => w.all_reduce_slice(output, add),
        (Operation::Reduce, _) => w.reduce_slice(ROOT, output, add),
        (Operation::ReduceScatter, false) => w.reduce_scatter_slice(input, output, add),
        (Operation::ReduceScatter, true) => w.reduce_scatter_uneven(input, counts, output, add),
        (Operation::Broadcast, _) => w.broadcast_slice(ROOT, output),
        (Operation::Gather, false) => w.gather_slice(ROOT, input, output),
        (Operation::Gather, true) => w.gather_uneven(ROOT, input, output, counts),
        (Operation::AllGather, false) => w.all_gather_slice(input, output),
        (Operation::AllGather, true) => w.all_gather_uneven(input, output, counts),
        (Operation::Scatter, false) => w.scatter_slice(ROOT, input, output),
        (Operation::Scatter, true) => w.scatter_uneven(ROOT, input, counts, output),
        (Operation::AllToAll, false) => w.all_to_all_slice(input, output),
        (Operation::AllToAll, true) => w.all_to_all_uneven(input, counts, output, own_counts),
    }
}
