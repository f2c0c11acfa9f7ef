//! Running cases that each start their own runtimes, and steering the strict layer from them.

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, process};

use rankwire::mpi::collective::SystemOperation;
use rankwire::mpi::topology::SimpleCommunicator;
use rankwire::mpi::traits::CommunicatorCollectives;
use rankwire::mpi::{self, Threading};
use rankwire::testing::Job;
use rankwire::{Buffer, Config, Transport, Worker};
use tracing::Level;

use crate::common::events::logged;
use crate::common::{Outcome, strict};

/// A case, which every rank runs.
pub type Row = (&'static str, fn() -> Outcome);

pub struct Declared(pub &'static [Row]);

inventory::collect!(Declared);

/// Declares a list of cases.
#[macro_export]
macro_rules! rows {
    ($list:ident: $($case:ident),* $(,)?) => {
        pub const $list: &[$crate::harness::Row] = &[$((stringify!($case), $case)),*];
        inventory::submit!($crate::harness::Declared($list));
    };
}

pub fn job(ranks: usize) -> Job {
    Job::new(ranks).time_limit(Duration::from_secs(400))
}

/// Runs those of the cases that `CASE` allows, in one job.
pub fn run_rows(job: Job, lists: &[&[Row]]) {
    let word = std::env::var("CASE").unwrap_or_default();
    let is_wanted = |(name, _): &Row| name.contains(&word);
    let mut all = inventory::iter::<Declared>().flat_map(|list| list.0);
    assert!(all.any(is_wanted), "CASE={word} matches no case of this test binary");
    let rows = Vec::from_iter(lists.concat().into_iter().filter(is_wanted));
    if rows.is_empty() {
        return;
    }
    job.main(|| {
        // A rank that fails must not finalise MPI, which would wait for the others.
        let universe = ManuallyDrop::new(mpi::initialize_with_threading(Threading::Multiple));
        for (name, case) in rows {
            let start = Instant::now();
            case().map_err(|error| format!("{name}: {error}"))?;
            on_first_rank(|| println!("{name} passed in {:.1?}", start.elapsed()));
        }
        drop(ManuallyDrop::into_inner(universe));
        Ok(())
    });
}

/// Runs `f` on rank 0 while the others wait. Collective, over MPI.
pub fn on_first_rank(f: impl FnOnce()) {
    SimpleCommunicator::world().barrier();
    if crate::common::launcher_rank() == 0 {
        f();
    }
    SimpleCommunicator::world().barrier();
}

fn own_file(name: &str) -> PathBuf {
    let folder = PathBuf::from(format!("/tmp/strict-{}", process::id()));
    fs::create_dir_all(&folder).unwrap();
    folder.join(name)
}

/// Makes the strict layer play a profile with some more lines, and empties its journal.
pub fn play(profile: &str, changes: &str) {
    let text = fs::read_to_string(strict::profile_path(profile)).unwrap();
    fs::write(own_file("profile"), text + changes).unwrap();
    fs::write(own_file("journal"), "").unwrap();
}

/// The lines of the layer's journal that start with `word`.
pub fn journal(word: &str) -> Vec<String> {
    let text = fs::read_to_string(own_file("journal")).unwrap();
    text.lines().filter(|line| line.starts_with(word)).map(str::to_owned).collect()
}

/// Asserts that the rank has connected, and always with all these `KEY=VALUE` words.
#[track_caller]
pub fn assert_connects(words: &str) {
    let lines = journal("connect");
    let fits = |line: &String| words.split(' ').all(|word| line.split(' ').any(|it| it == word));
    assert!(!lines.is_empty() && lines.iter().all(fits), "{lines:#?} lacks one of: {words}");
}

pub fn verbs() -> Config {
    Config::new().transport(Transport::Verbs)
}

/// What a rank has logged in one runtime.
pub struct Log(pub String);

/// Runs `body` in a new runtime.
pub fn run(config: Config, body: fn(&Worker) -> Outcome) -> Outcome<Log> {
    let (result, log) = logged(Level::INFO, || rankwire::run(config, body));
    Ok(result.map(|_| Log(log))?)
}

impl Log {
    #[track_caller]
    pub fn assert_has(&self, words: &str) -> &Self {
        assert!(self.0.contains(words), "the log lacks {words:?}");
        self
    }

    #[track_caller]
    pub fn assert_over_verbs(&self) -> &Self {
        self.assert_has("over verbs, [] over MPI")
    }

    #[track_caller]
    pub fn assert_over_mpi(&self) -> &Self {
        self.assert_has("reaches ranks [] over verbs")
    }

    /// Asserts that the whole job gave one warning, with all these words, or with none, no warning.
    /// Collective, over MPI.
    #[track_caller]
    pub fn assert_warns(&self, words: &[&str]) {
        let mine = Vec::from_iter(self.0.lines().filter(|line| line.contains(" WARN ")));
        assert!(mine.iter().all(|line| words.iter().all(|it| line.contains(it))), "{words:?}");
        let mut all = 0;
        SimpleCommunicator::world().all_reduce_into(&mine.len(), &mut all, SystemOperation::sum());
        assert_eq!(all, words.len().min(1), "the number of warnings");
    }
}

/// Sends the next worker a burst of full messages, and a buffer that it must read.
pub fn traffic(w: &Worker) -> Outcome {
    let (next, count) = ((w.id() + 1) % w.size(), w.state(0)?);
    let take =
        |_: &Worker, count: &mut usize, bytes: Vec<u8>| *count += usize::from(bytes == [5; 9000]);
    for _ in 0..10 {
        count.send(w, next, take, vec![5; 9000]);
        w.flush();
    }
    let echo = w.call(next, |_, bytes: Buffer<u8>| bytes, w.buffer_from(&[7; 100_000])?).wait()?;
    assert!(*echo == [7; 100_000]);
    assert_eq!(count.into_inner(w)?, 10);
    Ok(())
}
