//! `Array`. Every worker knows all workers' seeded operations, and so can keep a model of the whole.

use fastrand::Rng;
use rankwire::containers::{Array, Layout};
use rankwire::{ErrorKind, Worker};

use crate::common::suite::scaled;
use crate::common::{Outcome, assert_error};

crate::cases![
    an_array_follows_its_model,
    array_summaries_follow_the_model,
    a_batched_get_keeps_its_order_at_every_length,
    an_array_handle_works_in_handlers,
    a_bad_array_is_an_error_everywhere,
];

const LAYOUTS: [Layout; 2] = [Layout::Block, Layout::Cyclic];

fn an_array_follows_its_model(w: &Worker) -> Outcome {
    for (layout, len) in LAYOUTS.into_iter().flat_map(|l| [1, w.size() + 1, 1009].map(|n| (l, n))) {
        let array = Array::new(w, len, layout, |index| index as u64)?;
        let mut model: Vec<_> = (0..len as u64).collect();
        // Within a round each cell has one writer, and the order of its operations matters.
        for round in 0..scaled(4, 1) {
            let mut random = Rng::with_seed(round as u64);
            for _ in 0..scaled(3000, 200) {
                let (index, value, kind) = (random.usize(..len), random.u64(..), random.u8(..40));
                let old = model[index];
                model[index] = match kind {
                    0 => old,
                    1..10 => value,
                    _ => old.rotate_left(index as u32) ^ value,
                };
                let stir =
                    |_: &_, at, cell: &mut u64, by: u64| *cell = cell.rotate_left(at as u32) ^ by;
                let swap = |_: &_, at, cell: &mut u64, new| (at, std::mem::replace(cell, new));
                match kind {
                    _ if (index / 3 + round) % w.size() != w.id() => {}
                    0 => assert_eq!(array.get(w, index).wait()?, old),
                    1 => assert_eq!(array.call(w, index, swap, value).wait()?, (index, old)),
                    2..10 => array.set(w, index, value),
                    _ => array.update(w, index, stir, value),
                }
            }
            w.barrier()?;
            assert_eq!(array.get_many(w, 0..len)?, model);
            w.barrier()?;
        }

        let owner = |index: &usize| match layout {
            Layout::Block => index / len.div_ceil(w.size()),
            _ => index % w.size(),
        };
        let own: Vec<_> = (0..len).filter(|index| owner(index) == w.id()).collect();
        assert_eq!(array.local_indices(w).collect::<Vec<_>>(), own);
        assert!(own.iter().enumerate().all(|(nth, &index)| array.locate(index) == (w.id(), nth)));
        assert_eq!(array.into_local(w)?, own.iter().map(|&index| model[index]).collect::<Vec<_>>());
    }
    Ok(())
}

fn array_summaries_follow_the_model(w: &Worker) -> Outcome {
    for (layout, len) in LAYOUTS.into_iter().flat_map(|layout| [0, 2, 500].map(|n| (layout, n))) {
        let array = Array::new(w, len, layout, |_| 0)?;
        assert_eq!((array.len(), array.is_empty()), (len, len == 0));
        let value = |index: usize| (index * index % 23) as u64;
        // No barrier follows: the summaries have their own.
        (0..len).for_each(|at| array.update(w, at, |_, _, cell, n: u64| *cell += n, value(at)));
        let mut model: Vec<_> = (0..len).map(|at| (at, value(at) * w.size() as u64)).collect();

        let mut all =
            array.reduce(w, |index, &cell| vec![(index, cell)], |a, b| [a, b].concat())?;
        if layout == Layout::Cyclic {
            all.iter_mut().for_each(|all| all.sort());
        }
        assert_eq!(all, (len > 0).then(|| model.clone()));
        model.sort_by_key(|&(_, cell)| std::cmp::Reverse(cell));
        for k in [0, 1, 30, usize::MAX] {
            assert_eq!(array.top_k(w, k, u64::cmp)?, model[..k.min(len)]);
        }
    }
    Ok(())
}

fn a_batched_get_keeps_its_order_at_every_length(w: &Worker) -> Outcome {
    let array = Array::new(w, 777, Layout::Cyclic, |index| index.to_string())?;
    let mut random = Rng::with_seed(w.id() as u64);
    let batch = 2048.max(256 * w.size());
    for count in [0, 1, batch - 1, batch, batch + 1, scaled(9, 0) * batch] {
        let indices: Vec<_> = (0..count).map(|_| random.usize(..777)).collect();
        let expected: Vec<_> = indices.iter().map(usize::to_string).collect();
        assert_eq!(array.get_many(w, indices)?, expected);
    }
    assert_eq!(array.get_many(w, vec![5; batch + 1])?, vec!["5"; batch + 1]);
    Ok(())
}

fn an_array_handle_works_in_handlers(w: &Worker) -> Outcome {
    fn pass_on(w: &Worker, index: usize, cell: &mut u64, array: Array<u64>) {
        *cell += 1;
        if index + 1 < array.len() {
            array.update(w, index + 1, pass_on, array);
        }
    }
    let array = Array::new(w, 50, Layout::Cyclic, |_| 0)?;
    let start = |w: &Worker, array: Array<u64>| {
        array.update(w, 0, pass_on, array);
        array.local_indices(w).len()
    };
    assert_eq!(w.call(w.service_of(0), start, array).wait()?, 0);
    assert!(array.into_local(w)?.iter().all(|&cell| cell == w.size() as u64));
    Ok(())
}

fn a_bad_array_is_an_error_everywhere(w: &Worker) -> Outcome {
    let make = |len, layout| Array::new(w, len, layout, |_| 0u64);
    if w.size() > 1 {
        let words = ["worker 0 asks for 10 cells", "asks for 11 cells"];
        assert_error(make(10 + w.id().min(1), Layout::Block), ErrorKind::Mismatch, &words);
        assert_error(make(10, LAYOUTS[w.id() % 2]), ErrorKind::Mismatch, &["Block", "Cyclic"]);
    }
    assert_error(make(usize::MAX, Layout::Block), ErrorKind::Usage, &["at most"]);
    assert_error(make(1 << 60, Layout::Cyclic), ErrorKind::Memory, &["worker 0", "of 8 bytes"]);

    let array = make(10, Layout::Block)?;
    let beyond = w.call(w.id(), |w, array: Array<u64>| array.set(w, 10, 1), array);
    assert_error(beyond.wait(), ErrorKind::Handler, &["no cell 10: the array has 10"]);
    assert_error(array.with_local(w, |_| array.get_many(w, [1])), ErrorKind::Usage, &["wait"]);
    array.into_local(w)?;
    assert_error(array.get_many(w, 0..10), ErrorKind::State, &["into_inner"]);
    Ok(())
}
