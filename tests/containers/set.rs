//! `Set`, and what a map and an array do for keys that may be missing, and with views.

use std::collections::BTreeSet;

use fastrand::Rng;
use rankwire::containers::{Array, Layout, Map, Set};
use rankwire::{View, Worker};

use crate::common::Outcome;
use crate::common::suite::scaled;

crate::cases![
    a_set_follows_its_model,
    the_handler_of_a_new_key_runs_once,
    missing_keys_stay_missing,
    clear_drops_earlier_inserts_and_keeps_later_ones,
    views_reach_cells_and_entries,
];

fn a_set_follows_its_model(w: &Worker) -> Outcome {
    let (set, mut model, mut random) = (Set::new(w)?, BTreeSet::new(), Rng::with_seed(1));
    for _ in 0..scaled(3000, 200) {
        let (key, kind) = (random.usize(..100), random.u8(..20));
        match kind {
            _ if key % w.size() != w.id() => {}
            0 => assert_eq!(set.contains(w, &key).wait()?, model.contains(&key)),
            1..8 => set.remove(w, &key),
            _ => set.insert(w, key),
        }
        match kind {
            0 => {}
            1..8 => drop(model.remove(&key)),
            _ => drop(model.insert(key)),
        }
    }
    assert_eq!(set.len(w)?, model.len());
    assert_eq!(
        set.contains_many(w, 0..100)?,
        Vec::from_iter((0..100).map(|key| model.contains(&key)))
    );
    let own = BTreeSet::from_iter(model.into_iter().filter(|key| set.owner(w, key) == w.id()));
    let mut visited = BTreeSet::new();
    set.for_each_local(w, |&key| assert!(visited.insert(key)))?;
    assert_eq!((&visited, set.local_len(w)), (&own, own.len()));
    assert_eq!(BTreeSet::from_iter(set.into_local(w)?), own);
    Ok(())
}

fn the_handler_of_a_new_key_runs_once(w: &Worker) -> Outcome {
    let (set, sum) = (Set::new(w)?, w.state(0u32)?);
    let add = |w: &Worker, &key: &u32, sum: rankwire::State<u32>| sum.with(w, |sum| *sum += key);
    (1..=100).for_each(|key| set.insert_then(w, key, add, sum));
    assert_eq!(w.all_reduce(sum.into_inner(w)?, |a, b| a + b)?, 5050);
    Ok(())
}

fn missing_keys_stay_missing(w: &Worker) -> Outcome {
    // It has no default value.
    let map = Map::<usize, std::num::NonZeroUsize>::new(w)?;
    (0..50).for_each(|key| map.insert(w, 2 * key, std::num::NonZeroUsize::MIN));
    w.barrier()?;
    for key in 0..100 {
        map.update_existing(
            w,
            key,
            |_, key, value, by: usize| *value = value.saturating_add(key * by),
            2,
        );
    }
    assert_eq!(map.len(w)?, 50);
    for key in [0, 1, 98, 99, 100] {
        let expected = (key % 2 == 0 && key < 100).then(|| 1 + 2 * key * w.size());
        assert_eq!(map.call_existing(w, key, |_, _, value, ()| value.get(), ()).wait()?, expected);
        assert_eq!(map.contains(w, &key).wait()?, expected.is_some());
    }
    assert_eq!(map.len(w)?, 50);
    Ok(())
}

fn clear_drops_earlier_inserts_and_keeps_later_ones(w: &Worker) -> Outcome {
    let set = Set::new(w)?;
    let insert = |round: usize| (0..20).for_each(|nth| set.insert(w, (round, w.id(), nth)));
    for round in 0..scaled(20, 2) {
        insert(2 * round);
        set.clear(w)?;
        insert(2 * round + 1);
        assert_eq!(set.len(w)?, 20 * w.size());
        set.for_each_local(w, |key| assert_eq!(key.0, 2 * round + 1))?;
        w.barrier()?;
    }
    Ok(())
}

fn views_reach_cells_and_entries(w: &Worker) -> Outcome {
    let (sums, texts) = (Array::new(w, 7, Layout::Cyclic, |_| 0.0)?, Map::<u8, String>::new(w)?);
    for (index, len) in [0, 1, 3, 100, 101, 5000, 5001].into_iter().enumerate() {
        let add = |_: &Worker, index: usize, sum: &mut f64, (by, numbers): (u8, &[f64])| {
            *sum += f64::from(by) * numbers.iter().sum::<f64>() + index as f64;
        };
        sums.update_view(w, index, add, View(2, &vec![0.5; len][..]));
        w.barrier()?;
        let scale = |_: &Worker, _, sum: &mut f64, ((), by): ((), &[f64])| *sum * by[0];
        assert_eq!(
            sums.call_view(w, index, scale, View((), &[3.0][..])).wait()?,
            (3 * (len + index) * w.size()) as f64
        );
    }
    let key = w.id() as u8;
    texts.update_view(w, key, |_, _, text, (n, more)| *text += &more.repeat(n), View(2usize, "ab"));
    let reply = texts.call_view(
        w,
        key,
        |_, key, text, ((), more)| format!("{key}{text}{more}"),
        View((), "c"),
    );
    assert_eq!(reply.wait()?, format!("{key}ababc"));
    Ok(())
}
