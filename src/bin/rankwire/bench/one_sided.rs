//! One access at a time from the first rank to the last rank's memory, beside MPI's.

use std::cell::{Cell, RefCell};
use std::hint::black_box;

use rankwire::Region;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::{Communicator, CommunicatorCollectives};

use super::mpi_side::{Body, MpiSide};
use super::window::Window;
use super::{Bench, Figure, Outcome, check};

const WORDS: usize = (1 << 20) / 8;

fn sizes(workload: &str) -> [(String, usize, Figure); 2] {
    [
        (format!("{workload} 8 B"), 1, Figure::Nanoseconds),
        (format!("{workload} 1 MiB"), WORDS, Figure::GigabytesPerSecond(8 * WORDS)),
    ]
}

/// Runs `body` with the last rank's region.
fn with_region(bench: &Bench<'_>, body: impl FnOnce(Region<u64>) -> Outcome) -> Outcome {
    let w = bench.w;
    let exposed = w.expose(w.buffer::<u64>(WORDS)?)?;
    body(w.broadcast(bench.last(), Some(exposed.region()))?)?;
    Ok(w.barrier()?)
}

/// Compares two accesses, which the first rank repeats while the others wait in a barrier.
fn compare(
    bench: &Bench<'_>,
    name: &str,
    figure: Figure,
    ours: impl Fn() -> Outcome,
    theirs: MpiSide,
) -> Outcome {
    let ours = |count| {
        (0..if bench.is_first() { count } else { 0 }).try_for_each(|_| ours())?;
        Ok(bench.w.barrier()?)
    };
    bench.compare_with_mpi(name, figure, ours, theirs)
}

/// Runs `access` so many times on the first rank. With MPICH, an access to a window completes only
/// while its target is inside MPI, so the others wait in MPI's barrier.
fn on_first(
    world: &SimpleCommunicator,
    count: u64,
    mut access: impl FnMut() -> Outcome,
) -> Outcome {
    (0..if world.rank() == 0 { count } else { 0 }).try_for_each(|_| access())?;
    world.barrier();
    Ok(())
}

pub fn put(bench: &Bench<'_>) -> Outcome {
    with_region(bench, |region| {
        for (name, len, figure) in sizes("put") {
            let words = vec![len as u64; len];
            let ours = || Ok(region.put(bench.w, 0, &words).wait()?);
            compare(bench, &name, figure, ours, MpiSide::Put(len))?;
            if bench.is_first() {
                check("put", region.get(bench.w, ..len).wait()?.iter().sum(), (len * len) as u64)?;
            }
            bench.w.barrier()?;
        }
        Ok(())
    })
}

pub fn mpi_put(world: &SimpleCommunicator, len: usize, body: Body<'_>) -> Outcome {
    let (window, mut words) = (Window::new(world, WORDS), vec![len as u64; len]);
    body(&mut |count| {
        on_first(world, count, || {
            window.put(&words);
            Ok(())
        })
    })?;
    on_first(world, 1, || {
        words.fill(0);
        window.get(&mut words);
        check("MPI_Put", words.iter().sum(), (len * len) as u64)
    })?;
    window.free();
    Ok(())
}

pub fn get(bench: &Bench<'_>) -> Outcome {
    with_region(bench, |region| {
        if bench.is_first() {
            region.put(bench.w, 0, &Vec::from_iter(1..=WORDS as u64)).wait()?;
        }
        bench.w.barrier()?;
        for (name, len, figure) in sizes("get") {
            let ours = || check("get", region.get(bench.w, ..len).wait()?[len - 1], len as u64);
            compare(bench, &name, figure, ours, MpiSide::Get(len))?;
        }
        // These two fill memory that the caller has, as MPI_Get does.
        let into_slice = || {
            let mut word = [0];
            region.get_into(bench.w, 0, black_box(&mut word[..]))?;
            check("get_into", word[0], 1)
        };
        compare(bench, "get_into 8 B", Figure::Nanoseconds, into_slice, MpiSide::Get(1))?;
        let kept = RefCell::new(bench.w.buffer::<u64>(WORDS)?);
        let into_buffer = || {
            let mut words = kept.take();
            words[WORDS - 1] = 0;
            kept.replace(region.get_buffer(bench.w, 0, words).wait()?);
            check("get_buffer", kept.borrow()[WORDS - 1], WORDS as u64)
        };
        let figure = Figure::GigabytesPerSecond(8 * WORDS);
        compare(bench, "get_buffer 1 MiB", figure, into_buffer, MpiSide::Get(WORDS))?;
        Ok(())
    })
}

pub fn mpi_get(world: &SimpleCommunicator, len: usize, body: Body<'_>) -> Outcome {
    let (window, mut words) = (Window::new(world, WORDS), Vec::from_iter(1..=len as u64));
    on_first(world, 1, || {
        window.put(&words);
        Ok(())
    })?;
    body(&mut |count| {
        on_first(world, count, || {
            words[len - 1] = 0;
            window.get(&mut words);
            check("MPI_Get", words[len - 1], len as u64)
        })
    })?;
    window.free();
    Ok(())
}

pub fn atomic(bench: &Bench<'_>) -> Outcome {
    with_region(bench, |region| {
        let added = Cell::new(0);
        let ours = || {
            let before = region.fetch_add(bench.w, 0, 1).wait()?;
            check("fetch_add", before, added.replace(added.get() + 1))
        };
        compare(bench, "atomic", Figure::Nanoseconds, ours, MpiSide::Atomic)
    })
}

pub fn mpi_atomic(world: &SimpleCommunicator, body: Body<'_>) -> Outcome {
    let (window, mut added) = (Window::new(world, WORDS), 0);
    body(&mut |count| {
        on_first(world, count, || {
            added += 1;
            check("MPI_Fetch_and_op", window.fetch_add(1), added - 1)
        })
    })?;
    window.free();
    Ok(())
}
