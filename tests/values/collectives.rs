//! A collective of a value that would change fails on every member.

use std::any::type_name;

use rankwire::{ErrorKind, Wire, Worker};

use crate::common::{Outcome, assert_error};
use crate::refused::{CROSSED, Order, Payment};

crate::cases![a_skip_fails_every_collective_on_every_member];

fn a_skip_fails_every_collective_on_every_member(w: &Worker) -> Outcome {
    assert_all_fail(w, || Payment::to(w.id() as u64 + 1))?;
    assert_all_fail(w, || Order::Keep(5))?;
    assert_all_fail(w, || CROSSED)
}

pub fn assert_all_fail<T: Wire>(w: &Worker, mine: impl Fn() -> T + Copy) -> Outcome {
    let each = || (0..w.size()).map(|_| mine()).collect::<Vec<_>>();
    let outcomes = [
        ("all_gather", w.all_gather(mine()).map(drop)),
        ("gather", w.gather(0, mine()).map(drop)),
        ("scatter", w.scatter(1, (w.id() == 1).then(each)).map(drop)),
        ("all_to_all", w.all_to_all(each()).map(drop)),
        ("broadcast", w.broadcast(1, (w.id() == 1).then(mine)).map(drop)),
        ("all_reduce", w.all_reduce(mine(), |_, b| b).map(drop)),
        ("reduce", w.reduce(0, mine(), |_, b| b).map(drop)),
        ("scan", w.scan(mine(), |_, b| b).map(drop)),
        ("exclusive_scan", w.exclusive_scan(mine(), |_, b| b).map(drop)),
    ];
    for (collective, outcome) in outcomes {
        assert!(outcome.is_err(), "{collective} succeeded on worker {}", w.id());
        assert_error(outcome, ErrorKind::Codec, &[type_name::<T>()]);
    }
    assert_eq!(w.all_reduce(1, |a, b| a + b)?, w.size());
    Ok(())
}
