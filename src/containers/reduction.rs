//! Reductions over the items of all workers.

use std::cmp::Ordering;

use crate::collective::agree;
use crate::{Result, State, Wire, Worker};

/// Collective. Runs a barrier, and then fails on all workers if one does not have its part of
/// `state`.
#[track_caller]
pub(super) fn barrier_and_check<T: 'static>(w: &Worker, state: State<T>) -> Result<()> {
    w.barrier()?;
    agree(w, state.check(w))
}

/// Collective. Combines the values of the workers that have one.
#[track_caller]
pub(super) fn reduce<R: Wire>(
    w: &Worker,
    own: Option<R>,
    combine: impl Fn(R, R) -> R,
) -> Result<Option<R>> {
    w.all_reduce(own, |a, b| match (a, b) {
        (Some(a), Some(b)) => Some(combine(a, b)),
        (a, b) => a.or(b),
    })
}

/// Returns the `k` first of `items`, in order. It takes linear time, and room for `2 * k`.
pub(super) fn first_k<T>(
    items: impl IntoIterator<Item = T>,
    k: usize,
    order: impl Fn(&T, &T) -> Ordering,
) -> Vec<T> {
    if k == 0 {
        return Vec::new();
    }
    let (mut best, mut has_threshold) = (Vec::new(), false);
    for item in items {
        if has_threshold && order(&item, &best[k - 1]).is_ge() {
            continue;
        }
        best.push(item);
        if best.len() / 2 == k {
            best.select_nth_unstable_by(k - 1, &order);
            best.truncate(k);
            has_threshold = true;
        }
    }
    best.sort_unstable_by(order);
    best.truncate(k);
    best
}

/// Orders two entries for `top_k`: greater values come first, and among equal ones the lesser keys.
#[inline]
pub(super) fn ranking<K: Ord, V>(
    a: (&K, &V),
    b: (&K, &V),
    compare: impl Fn(&V, &V) -> Ordering,
) -> Ordering {
    compare(b.1, a.1).then_with(|| a.0.cmp(b.0))
}

/// Collective. Returns the `k` best entries among each worker's own best.
#[track_caller]
pub(super) fn top_k<K: Wire + Ord, V: Wire>(
    w: &Worker,
    own: Vec<(K, V)>,
    k: usize,
    compare: impl Fn(&V, &V) -> Ordering,
) -> Result<Vec<(K, V)>> {
    let order = |a: &(K, V), b: &(K, V)| ranking((&a.0, &a.1), (&b.0, &b.1), &compare);
    w.all_reduce(own, |a, b| first_k(a.into_iter().chain(b), k, order))
}
