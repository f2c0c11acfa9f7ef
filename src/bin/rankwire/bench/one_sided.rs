//! One access at a time from the first rank to the last rank's memory, beside MPI's.

use std::cell::RefCell;

use rankwire::Region;
use rankwire::mpi::traits::CommunicatorCollectives;

use super::window::Window;
use super::{Bench, Figure, Outcome, check};

const WORDS: usize = (1 << 20) / 8;

fn sizes(workload: &str) -> [(String, usize, Figure); 2] {
    [
        (format!("{workload} 8 B"), 1, Figure::Nanoseconds),
        (format!("{workload} 1 MiB"), WORDS, Figure::GigabytesPerSecond(8 * WORDS)),
    ]
}

/// Runs `body` with the last rank's region and window. With MPICH, an access to the window completes
/// only while its target is inside MPI, so the others wait for each in MPI's barrier.
fn with_memory(bench: &Bench<'_>, body: impl FnOnce(Region<u64>, &Window) -> Outcome) -> Outcome {
    let w = bench.w;
    let exposed = w.expose(w.buffer::<u64>(WORDS)?)?;
    let window = Window::new(WORDS, bench.last());
    body(w.broadcast(bench.last(), Some(exposed.region()))?, &window)?;
    w.barrier()?;
    window.free();
    Ok(())
}

/// Compares two accesses, which the first rank repeats while the others wait in a barrier.
fn compare(
    bench: &Bench<'_>,
    name: &str,
    figure: Figure,
    ours: impl Fn() -> Outcome,
    theirs: impl Fn() -> Outcome,
) -> Outcome {
    let turns = |count| 0..if bench.is_first() { count } else { 0 };
    let ours = |count| {
        turns(count).try_for_each(|_| ours())?;
        Ok(bench.w.barrier()?)
    };
    let theirs = |count| turns(count).try_for_each(|_| theirs()).map(|()| bench.world.barrier());
    bench.compare(name, figure, ours, ("MPI", theirs))
}

pub fn put(bench: &Bench<'_>) -> Outcome {
    with_memory(bench, |region, window| {
        for (name, len, figure) in sizes("put") {
            let mut words = vec![len as u64; len];
            let theirs = || {
                window.put(&words);
                Ok(())
            };
            compare(bench, &name, figure, || Ok(region.put(bench.w, 0, &words).wait()?), theirs)?;
            if bench.is_first() {
                check("put", region.get(bench.w, ..len).wait()?.iter().sum(), (len * len) as u64)?;
                words.fill(0);
                window.get(&mut words);
                check("MPI_Put", words.iter().sum(), (len * len) as u64)?;
            }
            bench.world.barrier();
        }
        Ok(())
    })
}

pub fn get(bench: &Bench<'_>) -> Outcome {
    with_memory(bench, |region, window| {
        let words = RefCell::new((1..=WORDS as u64).collect::<Vec<_>>());
        if bench.is_first() {
            region.put(bench.w, 0, &words.borrow()).wait()?;
            window.put(&words.borrow());
        }
        bench.world.barrier();
        for (name, len, figure) in sizes("get") {
            let ours = || check("get", region.get(bench.w, ..len).wait()?[len - 1], len as u64);
            let theirs = || {
                let words = &mut words.borrow_mut()[..len];
                words[len - 1] = 0;
                window.get(words);
                check("MPI_Get", words[len - 1], len as u64)
            };
            compare(bench, &name, figure, ours, theirs)?;
        }
        Ok(())
    })
}

pub fn atomic(bench: &Bench<'_>) -> Outcome {
    with_memory(bench, |region, window| {
        let (our_count, their_count) = (RefCell::new(0), RefCell::new(0));
        let next = |count: &RefCell<u64>| count.replace_with(|count| *count + 1);
        let ours = || check("fetch_add", region.fetch_add(bench.w, 0, 1).wait()?, next(&our_count));
        let theirs = || check("MPI_Fetch_and_op", window.fetch_add(1), next(&their_count));
        compare(bench, "atomic", Figure::Nanoseconds, ours, theirs)
    })
}
