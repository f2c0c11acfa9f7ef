//! Visiting local items while sending.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rankwire::containers::{Array, Counter, Layout};
use rankwire::{Config, ErrorKind, View, Worker};

use crate::common::suite::{compute_until, far, scaled};
use crate::common::{Outcome, assert_error, with_time_limit};

crate::cases![visits_stay_within_the_spill_limit, a_map_may_change_under_its_visit];

/// A job ends when a worker has queued more than this.
pub const SPILL_LIMIT: usize = 1 << 20;
const PAYLOAD: &[u8] = &[1; 2048];

fn visits_stay_within_the_spill_limit(w: &Worker) -> Outcome {
    let items = scaled(8, 2) * SPILL_LIMIT / PAYLOAD.len();
    let array = Array::new(w, items * w.size(), Layout::Block, |_| 0)?;
    let map = Counter::new(w)?;
    (0..)
        .filter(|key| map.owner(w, key) == w.id())
        .take(items)
        .for_each(|key: u64| map.add(w, key, 0));
    let received = w.state(0)?;
    let visit = |cell: &mut u64| {
        *cell += 1;
        received.send(
            w,
            far(w),
            |_, sum, ((), bytes): ((), &[u8])| *sum += bytes.len(),
            View((), PAYLOAD),
        );
    };
    let last_is_late = || -> Outcome {
        w.barrier()?;
        std::thread::sleep(Duration::from_millis(if w.id() == w.size() - 1 { 50 } else { 0 }));
        Ok(())
    };

    last_is_late()?;
    let mut indices = array.local_indices(w);
    array.for_each_local(w, |index, cell| {
        assert_eq!(Some(index), indices.next());
        visit(cell);
    })?;
    last_is_late()?;
    map.for_each_local(w, |_, count| visit(count))?;

    assert_eq!(received.into_inner(w)?, 2 * items * PAYLOAD.len());
    assert_eq!(array.into_local(w)?, vec![1; items]);
    assert_eq!(map.into_local(w)?.map(|(_, count)| count).collect::<Vec<_>>(), vec![1; items]);
    Ok(())
}

/// Shows that the case above can fail.
#[test]
fn the_same_loop_inside_a_borrow_passes_the_spill_limit() {
    with_time_limit(|| {
        let result = rankwire::run(crate::config().standalone(), |w| {
            let array = Array::new(w, 8 * SPILL_LIMIT / PAYLOAD.len(), Layout::Block, |_| 0u64)?;
            let send = |_: &u64| w.send(0, |_, _: ((), &[u8])| {}, View((), PAYLOAD));
            array.with_local(w, |cells| cells.iter().for_each(send));
            Ok(())
        });
        assert_error(result, ErrorKind::Failed, &["spill limit"]);
        Ok(())
    });
}

/// Each visit adds enough keys to make every table grow, counts them again, and removes an old key.
fn a_map_may_change_under_its_visit(w: &Worker) -> Outcome {
    let (map, old_keys) = (Counter::<u64>::new(w)?, (scaled(4000, 1500) * w.size()) as u64);
    let is_own = |key: &u64| map.owner(w, key) == w.id();
    (0..old_keys).filter(is_own).for_each(|key| map.increment(w, key));
    w.barrier()?;

    let mut visited = BTreeSet::new();
    let offspring = |key: u64| (1..4).map(move |nth| key + nth * old_keys);
    map.for_each_local(w, |&key, _| {
        assert!(visited.insert(key), "{key} was visited twice");
        if key < old_keys && key % 2 == 0 {
            offspring(key).chain(offspring(key)).for_each(|key| map.increment(w, key));
            map.remove(w, &(key + old_keys));
            map.remove(w, &(key + 1));
        }
    })?;

    let kept = || (0..old_keys).step_by(2);
    assert!(kept().filter(is_own).all(|key| visited.contains(&key)));
    let new = kept().flat_map(|key| offspring(key).skip(1)).map(|key| (key, 2));
    let expected = kept().map(|key| (key, 1)).chain(new).filter(|(key, _)| is_own(key));
    assert_eq!(map.len(w)?, 3 * kept().count());
    assert!(map.into_local(w)?.collect::<BTreeSet<_>>() == expected.collect());
    Ok(())
}

#[test]
fn catching_up_clears_a_backlog_and_reports_errors() {
    with_time_limit(|| {
        let is_full = AtomicBool::new(false);
        rankwire::run(Config::new().standalone().workers(2), |w| {
            let state = w.state(())?;
            let counter = Counter::<u64>::new(w)?;
            assert_error(state.with(w, |()| w.catch_up()), ErrorKind::Usage, &["State::with"]);
            let inner = state.with(w, |()| counter.for_each_local(w, |_, _| {}));
            assert_error(inner, ErrorKind::Usage, &["State::with"]);
            if w.id() == 1 {
                compute_until(|| is_full.load(Ordering::SeqCst));
                return Ok(());
            }
            assert!(!w.has_backlog());
            while !w.has_backlog() {
                state.with(w, |()| w.send(1, |_, _: ((), &[u8])| {}, View((), PAYLOAD)));
            }
            is_full.store(true, Ordering::SeqCst);
            w.catch_up()?;
            assert!(!w.has_backlog());

            // serde cannot encode a time before 1970.
            w.send(0, |_, _| {}, std::time::UNIX_EPOCH - Duration::from_secs(1));
            assert_error(w.catch_up(), ErrorKind::Codec, &["SystemTime"]);
            Ok(())
        })?;
        Ok(())
    });
}
