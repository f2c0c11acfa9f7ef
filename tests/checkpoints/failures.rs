//! Saves that are killed, or meet a full disk, at every step.

use std::path::Path;

use rankwire::checkpoint::{self, Checkpoint};
use rankwire::containers::{Array, Layout};
use rankwire::{ErrorKind, Worker};

use crate::common::assert_error;
use crate::syscalls::{Fault, watch};
use crate::{files_in, fresh_folder, on_workers};

/// Collective. Saves an array and a value, which both say the generation. `victim` meets the fault.
fn save(
    w: &Worker,
    folder: &Path,
    generation: usize,
    victim: usize,
    fault: Fault,
) -> (rankwire::Result<()>, Vec<String>) {
    let cells = Array::new(w, 10, Layout::Block, |_| generation).unwrap();
    watch(folder, if w.id() == victim { fault } else { Fault::None }, || {
        checkpoint::save(w, folder, |saver| {
            saver.array("cells", cells)?;
            Ok(saver.value("own", &generation)?)
        })
    })
}

/// Saves with no fault, on two workers, and returns the steps of each.
fn save_whole(folder: &Path, generation: usize) -> Vec<Vec<String>> {
    on_workers(2, |w| {
        let (saved, steps) = save(w, folder, generation, 0, Fault::None);
        Ok(saved.map(|()| steps)?)
    })
}

/// The generation of a folder's checkpoint, all of which must agree on it.
fn generation_in(folder: &Path) -> Option<usize> {
    on_workers(1, |w| {
        let Some(saved) = Checkpoint::open(w, folder)? else { return Ok(None) };
        let generation = saved.value("own", 0)?;
        assert_eq!(saved.value::<usize>("own", 1)?, generation);
        assert_eq!(saved.array::<usize>(w, "cells")?.into_local(w)?, [generation; 10]);
        Ok(Some(generation))
    })[0]
}

/// The steps of each worker in a save over an earlier one, and the position of the rename.
fn steps_of_a_second_save(folder: &Path) -> (Vec<Vec<String>>, usize) {
    save_whole(folder, 0);
    let steps = save_whole(folder, 0);
    let rename = steps[0].iter().position(|step| step.starts_with("rename")).unwrap();
    (steps, rename)
}

/// The lock, the manifest and two parts.
const FILES: usize = 4;

#[test]
fn everything_is_on_the_disk_before_the_rename_and_the_rename_before_any_removal() {
    let (steps, _) = steps_of_a_second_save(&fresh_folder());
    let new = steps[0].iter().find_map(|step| step.strip_prefix("mkdir ")).unwrap();
    let plain = |steps: &[String]| {
        let shorten = |step: &String| match step.replace(new, "new") {
            step if step.contains("rankwire-parts-") => {
                format!("{} old", step.split(' ').next().unwrap())
            }
            step => step.trim().to_owned(),
        };
        let mut steps = Vec::from_iter(steps.iter().map(shorten));
        steps.dedup();
        steps.join(", ")
    };
    let first = "create rankwire-lock, fsync, mkdir new, create new/0, write new/0, fsync new/0, \
                 create new/manifest, write new/manifest, fsync new/manifest, fsync new, fsync, \
                 rename rankwire-manifest, fsync, unlinkat old";
    assert_eq!(
        [plain(&steps[0]), plain(&steps[1])],
        [first, "create new/1, write new/1, fsync new/1"]
    );
}

#[cfg(feature = "mpi")]
#[test]
fn a_rank_that_is_killed_at_any_step_leaves_one_whole_checkpoint() {
    use crate::common::is_a_rank;
    use crate::common::suite::job;

    let folder = fresh_folder();
    // The ranks run this function too, and each must come to its own job with nothing done on the way.
    let kill = |rank: usize, step: usize| {
        let job = job(2, 1).env("VICTIM", &format!("{rank} {step}")).expect_failure();
        let quick = ["--mca", "odls_base_sigkill_timeout", "0", "--mca", "pml", "ob1"];
        job.mpirun_args(if crate::common::is_open_mpi() { &quick } else { &[] }).run(|w| {
            let victim = std::env::var("VICTIM")?;
            let (rank, step) = victim.split_once(' ').unwrap();
            // An error would end the job too, and must not pass for the kill.
            let _ = save(w, &folder, 2, rank.parse()?, Fault::Kill(step.parse()?));
            Ok(())
        });
    };
    if is_a_rank() {
        loop {
            kill(0, 0);
        }
    }

    let (steps, rename) = steps_of_a_second_save(&folder);
    for (rank, steps) in steps.iter().enumerate() {
        for (nth, step) in steps.iter().enumerate() {
            // This save also has to remove what the last kill has left.
            save_whole(&folder, 1);
            assert_eq!(files_in(&folder).len(), FILES);
            kill(rank, nth);
            let expected = if rank == 0 && nth > rename { 2 } else { 1 };
            assert_eq!(generation_in(&folder), Some(expected), "rank {rank} was killed at {step}");
        }
    }
    std::fs::remove_dir_all(&folder).unwrap();
    kill(1, 2);
    assert_eq!((files_in(&folder).len() > 1, generation_in(&folder)), (true, None));
}

#[test]
fn a_full_disk_at_any_step_is_an_error_on_all_workers_and_leaves_one_whole_checkpoint() {
    let folder = fresh_folder();
    let (steps, rename) = steps_of_a_second_save(&folder);
    for (victim, steps) in steps.iter().enumerate() {
        for (nth, step) in steps.iter().enumerate() {
            save_whole(&folder, 1);
            let outcomes =
                on_workers(2, |w| Ok(save(w, &folder, 2, victim, Fault::DiskFull(nth)).0));
            for outcome in outcomes {
                if step.starts_with("unlinkat") {
                    outcome.unwrap();
                } else {
                    let words = [folder.to_str().unwrap(), "No space left", "needs room"];
                    assert_error(outcome, ErrorKind::Checkpoint, &words);
                }
            }
            let expected = if victim == 0 && nth > rename { 2 } else { 1 };
            assert_eq!(generation_in(&folder), Some(expected), "worker {victim} failed at {step}");
            assert!(victim == 0 && nth >= rename || files_in(&folder).len() == FILES, "{step}");
        }
    }
}

#[test]
fn a_disk_that_really_fills_keeps_the_last_checkpoint_and_its_room() {
    use crate::common::{rerun_under, time_limited};

    let Some(folder) = std::env::var_os("SMALL_DISK") else {
        let folder = fresh_folder();
        std::fs::create_dir_all(&folder).unwrap();
        let mut unshare = time_limited(120, "unshare");
        let mount = r#"mount -t tmpfs -o size=3m none "$SMALL_DISK"; exec "$@""#;
        unshare
            .args(["--map-root-user", "--mount", "sh", "-ec", mount, "sh"])
            .env("SMALL_DISK", folder);
        return rerun_under(unshare).assert_passed();
    };
    on_workers(2, |w| {
        let save =
            |len| checkpoint::save(w, &folder, |saver| Ok(saver.value("text", &"x".repeat(len))?));
        let len = || {
            Checkpoint::open(w, &folder)?
                .unwrap()
                .value::<String>("text", w.id())
                .map(|text| text.len())
        };
        save(600_000)?;
        assert_error(save(2_500_000), ErrorKind::Checkpoint, &["No space left", "rankwire-parts-"]);
        assert_eq!(len()?, 600_000);
        save(700_000)?;
        assert_eq!(len()?, 700_000);
        Ok(())
    });
}
