//! The workloads that `benches/instructions` counts and times. They use the public interface
//! alone, so that the same source builds against any release.
//!
//! `small-calls WORKLOAD CALLS` prints the nanoseconds that a call took.

use std::time::Instant;

use rankwire::containers::{Array, Layout};
use rankwire::{BoxError, Config, State, View, Worker};
use serde::{Deserialize, Serialize};

type Outcome<T> = Result<T, BoxError>;

const CELLS: usize = 200_000;

#[derive(Serialize, Deserialize)]
struct Edge {
    from: u64,
    to: u64,
    weight: u32,
}

#[derive(Serialize, Deserialize)]
struct Triple(u64, u64, u32);

#[derive(Serialize, Deserialize)]
enum Change {
    Add(u64),
    Subtract(u64),
}

fn main() -> Outcome<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [workload, calls] = &arguments[..] else {
        return Err("usage: small-calls WORKLOAD CALLS".into());
    };
    let calls: u64 = calls.parse()?;
    let seconds = rankwire::run(Config::new(), |w| {
        let sum = w.state(0u64)?;
        let array = Array::new(w, CELLS, Layout::Cyclic, |_| 0u64)?;
        let (start, own) = (Instant::now(), if w.id() == 0 { calls } else { 0 });
        let mut total = 0;
        match workload.as_str() {
            "roundtrip" => total = roundtrip(w, own)?,
            "rate" => rate(w, sum, own),
            "alternation" => alternation(w, sum, own),
            "histogram" => histogram(w, array, own),
            "struct" => structs(w, sum, own),
            "tuple-struct" => tuple_structs(w, sum, own),
            "enum" => enums(w, sum, own),
            "tuple" => tuples(w, sum, own),
            "view" => views(w, sum, own),
            "barrier" => total = barriers(w, calls)?.min(own),
            _ => return Err(format!("there is no workload {workload}").into()),
        }
        w.barrier()?;
        let seconds = start.elapsed().as_secs_f64();
        total += sum.into_inner(w)? + array.with_local(w, |cells| cells.iter().sum::<u64>());
        match w.all_reduce(total, |a, b| a + b)? {
            total if total == calls => Ok(seconds),
            total => Err(format!("{total} of {calls} calls were counted").into()),
        }
    })?;
    println!("{:.2}", 1e9 * seconds[0] / calls as f64);
    Ok(())
}

fn last(w: &Worker) -> usize {
    w.size() - 1
}

/// So many ones, which the compiler cannot see.
fn ones(count: u64) -> impl Iterator<Item = u64> {
    std::iter::repeat_n(std::hint::black_box(1), count as usize)
}

#[inline(never)]
fn roundtrip(w: &Worker, calls: u64) -> rankwire::Result<u64> {
    let to = last(w);
    (0..calls).try_fold(0, |value, _| w.call(to, |_, value: u64| value + 1, value).wait())
}

#[inline(never)]
fn rate(w: &Worker, sum: State<u64>, calls: u64) {
    let to = last(w);
    for one in ones(calls) {
        sum.send(w, to, |_, sum, value: u64| *sum += value, one);
    }
}

#[inline(never)]
fn alternation(w: &Worker, sum: State<u64>, calls: u64) {
    let to = last(w);
    for one in ones(calls / 2) {
        sum.send(w, to, |_, sum, value: u64| *sum += 3 * value, one);
        sum.send(w, to, |_, sum, value: u64| *sum -= value, one);
    }
}

fn histogram(w: &Worker, array: Array<u64>, calls: u64) {
    let indices: Vec<_> = (0..1usize << 16).map(|i| i * i * 7919 % CELLS).collect();
    for done in (0..calls as usize).step_by(indices.len()) {
        increment(w, array, &indices[..indices.len().min(calls as usize - done)]);
    }
}

#[inline(never)]
fn increment(w: &Worker, array: Array<u64>, indices: &[usize]) {
    for &index in indices {
        array.update(w, index, |_, _, cell, ()| *cell += 1, ());
    }
}

#[inline(never)]
fn structs(w: &Worker, sum: State<u64>, calls: u64) {
    let to = last(w);
    let add = |_: &Worker, sum: &mut u64, edge: Edge| {
        *sum += edge.from + edge.to - u64::from(edge.weight)
    };
    for one in ones(calls) {
        sum.send(w, to, add, Edge { from: one, to: one, weight: one as u32 });
    }
}

#[inline(never)]
fn tuple_structs(w: &Worker, sum: State<u64>, calls: u64) {
    let to = last(w);
    let add = |_: &Worker, sum: &mut u64, Triple(a, b, c): Triple| *sum += a + b - u64::from(c);
    for one in ones(calls) {
        sum.send(w, to, add, Triple(one, one, one as u32));
    }
}

#[inline(never)]
fn enums(w: &Worker, sum: State<u64>, calls: u64) {
    let to = last(w);
    let apply = |_: &Worker, sum: &mut u64, change: Change| match change {
        Change::Add(amount) => *sum += amount,
        Change::Subtract(amount) => *sum -= amount,
    };
    for one in ones(calls) {
        sum.send(w, to, apply, if one == 1 { Change::Add(one) } else { Change::Subtract(one) });
    }
}

#[inline(never)]
fn tuples(w: &Worker, sum: State<u64>, calls: u64) {
    let to = last(w);
    let add = |_: &Worker, sum: &mut u64, (a, b, c): (u64, u64, u32)| *sum += a + b - u64::from(c);
    for one in ones(calls) {
        sum.send(w, to, add, (one, one, one as u32));
    }
}

#[inline(never)]
fn views(w: &Worker, sum: State<u64>, calls: u64) {
    let to = last(w);
    let add = |_: &Worker, sum: &mut u64, (head, items): (u64, &[u64])| {
        *sum += head * items[items.len() - 1]
    };
    for one in ones(calls) {
        sum.send(w, to, add, View(one, &[one; 4][..]));
    }
}

#[inline(never)]
fn barriers(w: &Worker, count: u64) -> rankwire::Result<u64> {
    (0..count).try_fold(0, |passed, _| w.barrier().map(|()| passed + 1))
}
