//! What the larger examples share: how they end, show progress, and read text files.
#![allow(dead_code, reason = "each example uses a part")]

pub mod lines;
pub mod source;
mod terminal;
mod text;
mod zlib;

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::ops::Range;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use rankwire::{BoxError, Config, Wire, Worker};

pub type Outcome<T = ()> = Result<T, BoxError>;

/// An error that all workers have, so that the job can end in order and say it once.
#[derive(Debug)]
pub struct Agreed(pub String);

impl Display for Agreed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Agreed {}

pub fn run(name: &str, body: impl Fn(&Worker) -> Outcome + Sync) -> ExitCode {
    let succeeded = rankwire::run(Config::new(), |w| match body(w) {
        Err(error) if error.is::<Agreed>() => {
            if w.id() == 0 {
                eprintln!("{name}: {error}");
            }
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    });
    match succeeded {
        Ok(workers) if workers.iter().all(|&succeeded| succeeded) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("{name}: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Collective. If any worker has an error, all get the first one.
pub fn agree<T>(w: &Worker, own: Result<T, String>) -> Outcome<T> {
    match w.all_reduce(own.as_ref().err().cloned(), Option::or)? {
        Some(first) => Err(Agreed(first).into()),
        None => Ok(own?),
    }
}

/// Collective. One of a program's own checks, which must hold on every worker.
pub fn check(w: &Worker, holds: bool, claim: &str) -> Outcome {
    agree(w, holds.then_some(()).ok_or_else(|| format!("the check failed that {claim}")))
}

/// Collective.
pub fn sum<T: Wire + std::ops::Add<Output = T>>(w: &Worker, own: T) -> Outcome<T> {
    Ok(w.all_reduce(own, |a, b| a + b)?)
}

/// Prints a line on worker 0. A reader that has gone, such as `head`, is no error.
pub fn say(w: &Worker, line: impl Display) -> Outcome {
    match (w.id() == 0).then(|| writeln!(io::stdout(), "{line}")) {
        Some(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// This worker's part of `whole`.
pub fn share(w: &Worker, whole: Range<u64>) -> Range<u64> {
    let len = u128::from(whole.end.saturating_sub(whole.start));
    let border = |id: usize| whole.start + (len * id as u128 / w.size() as u128) as u64;
    border(w.id())..border(w.id() + 1)
}

/// A generator for each number, so that generated input does not depend on who makes which part.
pub fn random_for(seed: u64, number: u64) -> fastrand::Rng {
    fastrand::Rng::with_seed(mix(mix(seed) ^ number))
}

/// Scrambles a number, one to one.
pub fn mix(number: u64) -> u64 {
    let round = |x: u64| (x ^ x >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = round(round(number.wrapping_add(1)));
    x ^ x >> 32
}

/// Worker 0's progress through its own share, which shows once the work has taken two seconds:
/// as a bar on a terminal, and as a line every ten seconds in a log.
pub struct Progress {
    bar: ProgressBar,
    appears_at: Option<Instant>,
    len: u64,
    next_update: u64,
}

impl Progress {
    /// A length of `u64::MAX` stands for an unknown one.
    pub fn new(w: &Worker, task: &'static str, len: u64) -> Self {
        let template = match len {
            u64::MAX => "{msg} {bytes} {elapsed}",
            _ => "{msg} {bar:40} {percent}% {elapsed}",
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::with_draw_target(Some(len), ProgressDrawTarget::hidden());
        Self {
            bar: bar.with_style(style).with_message(task),
            appears_at: (w.id() == 0).then(|| Instant::now() + Duration::from_secs(2)),
            len,
            next_update: if w.id() == 0 { 0 } else { u64::MAX },
        }
    }

    #[inline]
    pub fn set(&mut self, done: u64) {
        if done >= self.next_update {
            self.next_update = done + (self.len / 200).min(1 << 20);
            if self.appears_at.take_if(|time| Instant::now() >= *time).is_some() {
                match terminal::watched() {
                    Some(terminal) => self.bar.set_draw_target(terminal),
                    None => self.log(done),
                }
            }
            self.bar.set_position(done);
        }
    }

    fn log(&mut self, done: u64) {
        match self.len {
            u64::MAX => eprintln!("{}: {}", self.bar.message(), HumanBytes(done)),
            len => eprintln!("{}: {:.0}%", self.bar.message(), 100.0 * done as f64 / len as f64),
        }
        self.appears_at = Some(Instant::now() + Duration::from_secs(10));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
