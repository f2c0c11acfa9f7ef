//! `Region`s that were saved and read back, as another type or by another job.

use rankwire::{Config, ErrorKind, Region, Worker};

use crate::common::{Outcome, assert_error, with_time_limit};

fn retype<A, B>(region: Region<A>) -> Region<B> {
    serde_json::from_str(&serde_json::to_string(&region).unwrap()).unwrap()
}

fn try_atomics_of_both_widths(w: &Worker) -> Outcome {
    let (wide, narrow) = (w.expose(w.buffer::<u64>(4)?)?, w.expose(w.buffer::<u32>(4)?)?);
    let (longs, ints) = w.broadcast(0, Some((wide.region(), narrow.region())))?;
    let halves = retype::<_, u32>(longs).fetch_add(w, 0, 1).wait();
    assert_error(halves, ErrorKind::Region, &["item type"]);
    let pairs = retype::<_, u64>(ints).compare_swap(w, 0, 0, 1).wait();
    assert_error(pairs, ErrorKind::Region, &["item type"]);
    retype::<_, i64>(longs).fetch_add(w, 1, 1).wait()?;
    w.barrier()?;
    assert_eq!(*longs.get(w, ..).wait()?, [0, w.size() as u64, 0, 0]);
    assert_eq!(*ints.get(w, ..).wait()?, [0; 4]);
    Ok(w.barrier()?)
}

#[test]
fn an_atomic_of_another_width_than_the_items_is_refused() {
    #[cfg(feature = "mpi")]
    for transport in ["shm", "mpi"] {
        let job = crate::common::suite::job(2, 1).env("RANKWIRE_TRANSPORT", transport);
        job.run(try_atomics_of_both_widths);
    }
    with_time_limit(|| {
        rankwire::run(Config::new().standalone().workers(2), try_atomics_of_both_widths)?;
        Ok(())
    });
}

#[cfg(feature = "mpi")]
#[test]
fn a_region_of_another_job_is_refused() {
    use crate::common::suite::job;

    const FILE: &str = "TEST_SAVED_REGIONS";
    let file = (!crate::common::is_a_rank()).then(|| tempfile::NamedTempFile::new().unwrap());
    let path = file.as_ref().map_or("", |file| file.path().to_str().unwrap());
    job(4, 3).env(FILE, path).run(|w| {
        let mine = w.expose(w.buffer::<u64>(4)?)?;
        if let Some(regions) = w.gather(0, mine.region())? {
            std::fs::write(std::env::var(FILE)?, serde_json::to_string(&regions)?)?;
        }
        Ok(())
    });
    // The saved owners are workers of this job, its other threads, and threads that it lacks.
    for transport in ["shm", "mpi"] {
        job(2, 1).env(FILE, path).env("RANKWIRE_TRANSPORT", transport).run(|w| {
            let same_slot = w.expose(w.buffer::<u64>(4)?)?;
            w.barrier()?;
            let saved = std::fs::read_to_string(std::env::var(FILE)?)?;
            let refused = |result| assert_error(result, ErrorKind::Region, &["another job"]);
            for region in serde_json::from_str::<Vec<Region<u64>>>(&saved)? {
                refused(region.put(w, 0, &[1]).wait());
                refused(region.put_buffer(w, 0, w.buffer_from(&[1])?).wait().map(drop));
                refused(region.put_and_call(w, 0, &[1], |_, ()| unreachable!(), ()).wait());
                refused(region.get(w, ..).wait().map(drop));
                refused(region.fetch_add(w, 0, 1).wait().map(drop));
            }
            w.barrier()?;
            assert_eq!(*same_slot.release(w).wait()?, [0; 4]);
            Ok(())
        });
    }
}
