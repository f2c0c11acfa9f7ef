//! Loading in a job of another size.

use crate::contents::{Contents, SMALL};
use crate::{fresh_folder, on_workers};

/// Large enough that each section of a lone worker has several chunks.
const LARGE: Contents = Contents { generation: 1, numbers: 300_001, items: 53, text: 50_000 };

#[cfg(feature = "mpi")]
#[test]
fn what_1_2_and_5_ranks_save_loads_on_each_number() {
    use crate::common::suite::job;

    const RANKS: [usize; 3] = [1, 2, 5];
    let folder = fresh_folder();
    for ranks in RANKS {
        job(ranks, 1).run(|w| Ok(LARGE.save(w, &folder.join(ranks.to_string()))?));
    }
    for (ranks, transport) in RANKS.into_iter().zip(["shm", "mpi", "shm"]) {
        job(ranks, 1).env("RANKWIRE_TRANSPORT", transport).run(|w| {
            RANKS
                .into_iter()
                .try_for_each(|size| LARGE.assert_in(w, &folder.join(size.to_string()), size))
        });
    }
}

#[test]
fn any_number_of_workers_loads_what_any_other_has_saved() {
    let folder = fresh_folder();
    let large_items = Contents { items: 3, text: 3 << 19, ..SMALL };
    for (contents, size) in
        [(SMALL, 1), (SMALL, 4), (SMALL, 6), (SMALL, 9), (large_items, 2), (LARGE, 3)]
    {
        on_workers(size, |w| Ok(contents.save(w, &folder)?));
        for workers in if contents == SMALL { &[1, 2, 3, 4, 9][..] } else { &[2] } {
            on_workers(*workers, |w| contents.assert_in(w, &folder, size));
        }
    }
}

#[test]
fn a_simulated_cluster_saves_again_and_again() {
    let folder = fresh_folder();
    for _ in 0..2 {
        rankwire::testing::Simulation::new(3).seeds(0..1).run(|w| {
            SMALL.save(w, &folder)?;
            SMALL.assert_in(w, &folder, w.size())
        });
    }
}

#[test]
fn saving_and_loading_take_memory_for_a_few_chunks_only() {
    use rankwire::checkpoint::{self, Checkpoint};
    use rankwire::containers::{Array, Layout};

    use crate::common::{rerun_under, status_field, time_limited};

    // The peak is that of the process, so the test needs one to itself.
    if std::env::var_os("ALONE").is_none() {
        let mut alone = time_limited(120, "env");
        alone.arg("ALONE=1");
        return rerun_under(alone).assert_passed();
    }
    const BYTES: usize = 128 << 20;
    let (folder, before) = (fresh_folder(), status_field("VmRSS"));
    on_workers(3, |w| {
        let array = Array::new(w, BYTES / 16, Layout::Cyclic, |_| 1u128)?;
        checkpoint::save(w, &folder, |saver| Ok(saver.array("cells", array)?))?;
        Ok(())
    });
    on_workers(2, |w| Ok(Checkpoint::open(w, &folder)?.unwrap().array::<u128>(w, "cells")?.len()));
    let extra = ((status_field("VmHWM") - before) << 10).saturating_sub(BYTES as u64);
    assert!(extra < 48 << 20, "{extra} bytes beside the array");
    std::fs::remove_dir_all(folder).unwrap();
}
