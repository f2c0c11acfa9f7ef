//! Saving and loading 1 GiB, beside plain file writes and reads:
//! `cargo run --release -p rankwire-benches --example checkpoint -- FOLDER [WORKERS [WORD]]`
//!
//! Both sides sync what they write, read into fresh memory, and use one file for each worker. A cold read
//! follows the eviction of its files from the page cache. With a WORD, only the rows that have it are
//! measured.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Instant;

use rankwire::checkpoint::{self, Checkpoint};
use rankwire::containers::{Array, Layout, Map};
use rankwire::{BoxError, Config, Worker, bytemuck};

type Outcome<T = ()> = Result<T, BoxError>;

const LEN: usize = (1 << 30) / 8;
const MAP_LEN: usize = 1 << 24;
const ROUNDS: usize = 5;

/// The time of a step, and the most memory that it took beyond what it was meant to keep.
#[derive(Clone, Copy)]
struct Cost {
    seconds: f64,
    extra_mebibytes: f64,
}

fn mebibytes(field: &str) -> Outcome<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)).ok_or("no such field")?;
    Ok(value.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

/// Collective. `kept` is the memory that the step is meant to add, in MiB.
fn measure<T>(w: &Worker, kept: f64, step: impl FnOnce() -> Outcome<T>) -> Outcome<(Cost, T)> {
    w.barrier()?;
    // This resets the peak.
    fs::write("/proc/self/clear_refs", "5")?;
    let before = mebibytes("VmRSS:")?;
    w.barrier()?;
    let start = Instant::now();
    let value = step()?;
    w.barrier()?;
    let (seconds, extra_mebibytes) =
        (start.elapsed().as_secs_f64(), mebibytes("VmHWM:")? - before - kept);
    w.barrier()?;
    Ok((Cost { seconds, extra_mebibytes }, value))
}

fn evict(path: &Path) -> Outcome {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| evict(&entry?.path()));
    }
    Ok(rustix::fs::fadvise(File::open(path)?, 0, None, rustix::fs::Advice::DontNeed)?)
}

/// Collective. Alternates a step with its plain form, and prints their medians.
fn compare(
    w: &Worker,
    name: &str,
    ours: impl Fn() -> Outcome<Cost>,
    plain: impl Fn() -> Outcome<Cost>,
) -> Outcome {
    if std::env::args().nth(3).is_some_and(|word| !name.contains(&word)) {
        return Ok(());
    }
    let rounds = (0..ROUNDS).map(|_| Ok((ours()?, plain()?))).collect::<Outcome<Vec<_>>>()?;
    let sorted = |figure: fn(&(Cost, Cost)) -> f64| {
        let mut figures = Vec::from_iter(rounds.iter().map(figure));
        figures.sort_by(f64::total_cmp);
        figures
    };
    if w.id() == 0 {
        println!(
            "{name:<44} {:>6.2} s {:>6.2} s {:>8.2} {:>8.1} MiB",
            sorted(|(ours, _)| ours.seconds)[ROUNDS / 2],
            sorted(|(_, plain)| plain.seconds)[ROUNDS / 2],
            sorted(|(ours, plain)| plain.seconds / ours.seconds)[ROUNDS / 2],
            sorted(|(ours, _)| ours.extra_mebibytes)[ROUNDS - 1].max(0.0) / w.size() as f64,
        );
    }
    Ok(())
}

/// The plain side, on one worker's share of the bytes.
struct Plain<'a>(&'a Worker, &'a Path);

impl Plain<'_> {
    fn write(&self) -> Outcome<Cost> {
        let Self(w, folder) = *self;
        let numbers = Vec::from_iter((0..LEN / w.size()).map(|index| index as f64));
        let write = || {
            let mut file = File::create(folder.join(format!("plain-{}", w.id())))?;
            file.write_all(bytemuck::cast_slice(&numbers))?;
            Ok(file.sync_all()?)
        };
        Ok(measure(w, 0.0, write)?.0)
    }

    fn read(&self, is_cold: bool) -> Outcome<Cost> {
        let Self(w, folder) = *self;
        let path = folder.join(format!("plain-{}", w.id()));
        is_cold.then(|| evict(&path)).transpose()?;
        let read = || {
            let mut numbers = vec![0.0f64; LEN / w.size()];
            File::open(&path)?.read_exact(bytemuck::cast_slice_mut(&mut numbers))?;
            Ok(numbers)
        };
        Ok(measure(w, 1024.0, read)?.0)
    }
}

/// Compares a save with plain writes.
fn saving(
    w: &Worker,
    folder: &Path,
    name: &str,
    write: impl Fn(&mut checkpoint::Saver<'_>) -> rankwire::Result<()>,
) -> Outcome {
    let save =
        || -> Outcome { Ok(checkpoint::save(w, folder.join("saved"), |saver| Ok(write(saver)?))?) };
    // The loads need both files even if this row is left out.
    save().and(Plain(w, folder).write())?;
    compare(
        w,
        &format!("save {name}"),
        || Ok(measure(w, 0.0, save)?.0),
        || Plain(w, folder).write(),
    )
}

/// Compares a load with plain reads, cold and then cached. `check` also frees what was loaded.
fn loading<T>(
    w: &Worker,
    folder: &Path,
    name: &str,
    load: impl Fn(&Checkpoint) -> rankwire::Result<T>,
    check: impl Fn(T) -> Outcome<bool>,
) -> Outcome {
    for (is_cold, cache) in [(true, "cold"), (false, "cached")] {
        let ours = || {
            let saved = folder.join("saved");
            is_cold.then(|| evict(&saved)).transpose()?;
            let step = || Ok(load(&Checkpoint::open(w, &saved)?.ok_or("nothing was saved")?)?);
            let (cost, loaded) = measure(w, 1024.0, step)?;
            check(loaded)?.then_some(cost).ok_or_else(|| format!("{name} has changed").into())
        };
        compare(w, &format!("load {name}, {cache}"), ours, || Plain(w, folder).read(is_cold))?;
    }
    Ok(())
}

fn loading_array(w: &Worker, folder: &Path, name: &str) -> Outcome {
    loading(
        w,
        folder,
        name,
        |saved| saved.array::<f64>(w, "cells"),
        |array| {
            let indices = array.local_indices(w).map(|index| index as f64);
            Ok(array.into_local(w)?.into_iter().eq(indices))
        },
    )
}

fn main() -> Outcome {
    let mut arguments = std::env::args().skip(1);
    let parent = arguments.next().ok_or("usage: checkpoint FOLDER [WORKERS [WORD]]")?;
    let workers = arguments.next().map_or(Ok(2), |workers| workers.parse())?;
    let folder = tempfile::tempdir_in(parent)?;
    let folder = folder.path();
    let run = |workers, body: &(dyn Fn(&Worker) -> Outcome + Sync)| {
        rankwire::run(Config::new().standalone().workers(workers), body).map(drop)
    };
    println!(
        "{:<44} {:>8} {:>8} {:>8} {:>12}",
        "1 GiB", "rankwire", "plain", "speed", "more memory"
    );

    for layout in [Layout::Block, Layout::Cyclic] {
        let name = format!("a {layout:?} array");
        run(workers, &|w| {
            let array = Array::new(w, LEN, layout, |index| index as f64)?;
            saving(w, folder, &name, |saver| saver.array("cells", array))?;
            array.into_local(w)?;
            loading_array(w, folder, &name)
        })?;
        run(workers + 1, &|w| {
            let array = Array::new(w, LEN, layout, |index| index as f64)?;
            Ok(checkpoint::save(w, folder.join("saved"), |saver| Ok(saver.array("cells", array)?))?)
        })?;
        run(workers, &|w| loading_array(w, folder, &format!("{name} of {} workers", workers + 1)))?;
    }
    run(workers, &|w| {
        let numbers = || (0..LEN / w.size()).map(|index| index as f64);
        let own = Vec::from_iter(numbers());
        saving(w, folder, "a Vec of each worker", |saver| saver.value("own", &own))?;
        drop(own);
        let load = |saved: &Checkpoint| saved.value::<Vec<f64>>("own", w.id());
        loading(w, folder, "a Vec of each worker", load, |own| Ok(own.into_iter().eq(numbers())))
    })?;
    run(workers, &|w| {
        let pair = |index| (index as f64, 0.5);
        let array = Array::new(w, LEN / 2, Layout::Block, pair)?;
        saving(w, folder, "an array of pairs", |saver| saver.array("pairs", array))?;
        array.into_local(w)?;
        loading(
            w,
            folder,
            "an array of pairs",
            |saved| saved.array::<(f64, f64)>(w, "pairs"),
            |array| Ok(array.into_local(w)?.into_iter().eq(array.local_indices(w).map(pair))),
        )
    })?;
    // A map's speed is that of its hash table, so it has no plain peer.
    run(workers, &|w| {
        let (map, saved) = (Map::new(w)?, folder.join("saved"));
        (w.id()..MAP_LEN).step_by(w.size()).for_each(|key| map.insert(w, key as u64, 0.5f64));
        let save = || Ok(checkpoint::save(w, &saved, |saver| Ok(saver.map("map", map)?))?);
        let load = || {
            Ok(Checkpoint::open(w, &saved)?
                .ok_or("nothing was saved")?
                .map::<u64, f64>(w, "map")?)
        };
        let ((saving, ()), (loading, loaded)) = (measure(w, 0.0, save)?, measure(w, 0.0, load)?);
        assert_eq!(loaded.len(w)?, MAP_LEN);
        if w.id() == 0 {
            let [saving, loading] =
                [saving, loading].map(|cost| MAP_LEN as f64 / cost.seconds / 1e6);
            println!("a map: {saving:.0} M entries/s saved, {loading:.0} M entries/s loaded");
        }
        Ok(())
    })?;
    Ok(())
}
