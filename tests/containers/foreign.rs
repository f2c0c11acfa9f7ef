//! Handles that a later job gets from an earlier one.

use std::panic::{self, AssertUnwindSafe};

use rankwire::containers::{Array, Counter, Layout, Map};
use rankwire::{Config, ErrorKind, Exposed, GroupConfig, Region, State, Targets, Worker};
use serde::{Deserialize, Serialize};

use crate::common::{Outcome, assert_error, with_time_limit};

const CELLS: usize = 100;
/// The workers of the earlier job and of the later one.
const SIZES: [(usize, usize); 3] = [(2, 5), (5, 2), (3, 3)];

/// The handles that can be serialised.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Handles {
    workers: usize,
    state: State<u64>,
    array: Array<u64>,
    map: Map<u64, u64>,
    counter: Counter<u64>,
    /// The first worker's and the last one's.
    regions: [Region<u64>; 2],
}

/// Every job makes the same calls, so that the later job's own handles have the same slots.
fn make(w: &Worker) -> Outcome<(Handles, Exposed<u64>)> {
    let exposed = w.expose(w.buffer_from(&[7u64])?)?;
    let regions = w.all_gather(exposed.region())?;
    let handles = Handles {
        workers: w.size(),
        state: w.state(7)?,
        array: Array::new(w, CELLS, Layout::Cyclic, |index| index as u64)?,
        map: Map::new(w)?,
        counter: Counter::new(w)?,
        regions: [regions[0], regions[w.size() - 1]],
    };
    Ok((handles, exposed))
}

fn config(workers: usize) -> Config {
    Config::new().standalone().workers(workers)
}

#[track_caller]
fn assert_foreign<T>(result: rankwire::Result<T>) {
    assert_error(result, ErrorKind::State, &["is of another job"]);
}

#[track_caller]
fn assert_panics<T>(f: impl FnOnce() -> T) {
    let panic = panic::catch_unwind(AssertUnwindSafe(f)).err().expect("it should have panicked");
    let message = panic.downcast::<String>().unwrap();
    assert!(message.contains("is of another job"), "{message}");
}

/// Collective. Uses each method of each handle.
fn assert_all_are_refused(w: &Worker, old: Handles) -> Outcome {
    let (own, _exposed) = make(w)?;
    let Handles { state, array, map, counter, .. } = old;
    let (last, add) = (old.workers - 1, |_: &Worker, value: &mut u64, ()| *value += 1);

    assert_foreign(array.get_many(w, 0..8));
    assert_foreign(array.get_many(w, []));
    assert_foreign(array.get(w, last).wait());
    assert_foreign(array.get(w, CELLS).wait());
    assert_foreign(array.for_each_local(w, |_, cell| *cell = 0));
    assert_foreign(map.get(w, &1).wait());
    assert_foreign(map.take(w, &1).wait());
    assert_foreign(map.call(w, 1, |_, _, value, ()| *value, ()).wait());
    assert_foreign(map.get_many(w, []));
    assert_foreign(map.for_each_local(w, |_, value| *value = 0));
    assert_foreign(state.call(w, last, add, ()).wait());
    assert_foreign(state.call_all(w, Targets::Workers, add, ()).wait());

    let one_way: [&dyn Fn(); 9] = [
        &|| state.send(w, last, add, ()),
        &|| state.try_send(w, last, add, ()).unwrap(),
        &|| state.send_all(w, Targets::Workers, add, ()),
        &|| array.set(w, last, 0),
        &|| array.set(w, CELLS, 0),
        &|| map.insert(w, 1, 1),
        &|| map.remove(w, &1),
        &|| counter.increment(w, 1),
        &|| counter.increment_many(w, [1, 1]),
    ];
    for send in one_way {
        send();
        assert_foreign(w.barrier());
    }

    assert_panics(|| state.with(w, |_| ()));
    assert_panics(|| array.with_local(w, |_| ()));
    assert_panics(|| array.local_indices(w));
    assert_panics(|| map.local_len(w));

    // A collective fails on all workers, even if only one has the old handle.
    for handles in [old, if w.id() == 1 { old } else { own }] {
        assert_foreign(handles.array.reduce(w, |_, &cell| cell, u64::max));
        assert_foreign(handles.array.top_k(w, 1, u64::cmp));
        assert_foreign(handles.map.len(w));
        assert_foreign(handles.counter.total(w));
        assert_foreign(handles.counter.most_common(w, 1));
    }
    assert_foreign(state.into_inner(w));
    assert_foreign(array.into_local(w));
    assert_foreign(map.into_local(w));

    for region in old.regions {
        let results = [
            region.get(w, ..).wait().map(drop),
            region.put(w, 0, &[0]).wait(),
            region.fetch_add(w, 0, 1).wait().map(drop),
            region.put_and_call(w, 0, &[0], |_, ()| (), ()).wait(),
        ];
        results.into_iter().for_each(|result| assert_error(result, ErrorKind::Region, &["job"]));
    }

    w.barrier()?;
    assert_eq!(own.array.get_many(w, 0..CELLS)?, Vec::from_iter(0..CELLS as u64));
    assert_eq!(*own.regions[0].get(w, ..).wait()?, [7]);
    assert_eq!((own.map.len(w)?, own.counter.total(w)?, own.state.into_inner(w)?), (0, 0, 7));
    Ok(())
}

#[test]
fn a_later_job_of_the_process_refuses_saved_handles() {
    for (earlier, later) in SIZES {
        with_time_limit(move || {
            let old = rankwire::run(config(earlier), |w| Ok(make(w)?.0))?[0];
            rankwire::run(config(later), |w| assert_all_are_refused(w, old))?;
            Ok(())
        });
    }
}

#[cfg(feature = "mpi")]
#[test]
fn a_job_of_other_processes_refuses_saved_handles() {
    use std::fs;

    use rankwire::testing::Job;

    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/handles.json");
    for ((earlier, later), transport) in SIZES.into_iter().zip(["shm", "mpi", "shm"]) {
        Job::new(earlier).workers(1).run(|w| {
            let json = serde_json::to_string(&make(w)?.0)?;
            Ok(if w.id() == 0 { fs::write(path, json) } else { Ok(()) }?)
        });
        let job = Job::new(later).workers(1).env("RANKWIRE_TRANSPORT", transport);
        job.run(|w| assert_all_are_refused(w, serde_json::from_slice(&fs::read(path)?)?));
    }
}

#[test]
fn a_later_job_refuses_a_group() {
    for (earlier, later) in SIZES {
        with_time_limit(move || {
            let make = |w: &Worker| Ok(w.group::<u8>(GroupConfig::new([0]))?);
            let old = rankwire::run(config(earlier), make)?.remove(0);
            rankwire::run(config(later), |w| {
                let (_own, state) = (make(w)?, w.state(())?);
                for result in [
                    old.send(w, w.buffer(1)?).wait().map(drop),
                    old.delivered(w).wait(),
                    old.receive(w).wait().map(drop),
                    old.subscribe(w, state, |_, _, _| ()).wait(),
                    old.close(w).wait(),
                ] {
                    assert_error(result, ErrorKind::Usage, &["is of another job"]);
                }
                Ok(())
            })?;
            Ok(())
        });
    }
}

#[test]
fn a_later_job_refuses_a_team() {
    for (earlier, later) in SIZES {
        with_time_limit(move || {
            let old = rankwire::run(config(earlier), |w| Ok(w.split(0, w.id())?))?;
            rankwire::run(config(later), |w| {
                let (own, old) = (w.split(0, w.id())?, &old[w.id() % earlier]);
                for result in [
                    old.all_reduce(w, 1, |a, b| a + b).map(drop),
                    old.broadcast(w, 0, (old.index() == 0).then_some(1)).map(drop),
                    old.all_gather(w, 1).map(drop),
                    old.split(w, 0, 0).map(drop),
                    old.sync(w),
                ] {
                    assert_error(result, ErrorKind::Usage, &["is of another job"]);
                }
                assert_eq!(own.all_reduce(w, 1, |a, b| a + b)?, later);
                Ok(())
            })?;
            Ok(())
        });
    }
}
