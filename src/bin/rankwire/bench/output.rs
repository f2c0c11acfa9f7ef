//! Where results go: a table or JSON lines, a progress bar, and a plot. Only rank 0 prints.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use rankwire::internals::{self, Size};
use rankwire::mpi::collective::SystemOperation;
use rankwire::mpi::traits::CommunicatorCollectives;
use rankwire::{Config, Runtime, mpi};
use serde::Serialize;
use serde_json::json;

use super::{Measurement, Options, Outcome, own_mebibytes, plot};

/// Part of every JSON line, so its field names stay for good.
#[derive(Default, Serialize)]
struct Job {
    version: &'static str,
    ranks: usize,
    workers: usize,
    hosts: usize,
    /// From the first rank to the last.
    transport: String,
    port: Option<String>,
    cpu: String,
    kernel: String,
    mpi: String,
    /// The thread level of the processes that ran MPI's side, such as `MPI_THREAD_SINGLE`.
    peer_thread_level: String,
    settings: BTreeMap<String, String>,
}

#[derive(Default)]
struct Log {
    job: Job,
    workload: String,
    measurements: Vec<Measurement>,
}

/// Takes one line of output, without its end.
pub type WriteLine<'a> = &'a (dyn Fn(&str) + Sync);

pub struct Output<'a> {
    options: &'a Options,
    prints: bool,
    write: WriteLine<'a>,
    bar: ProgressBar,
    log: Mutex<Log>,
}

impl<'a> Output<'a> {
    pub fn new(options: &'a Options, workloads: usize, prints: bool, write: WriteLine<'a>) -> Self {
        // Open MPI gives a rank a terminal for standard output, but a pipe for standard error.
        let is_shown = prints && !options.json && watched_by_a_person();
        let target =
            if is_shown { ProgressDrawTarget::stdout() } else { ProgressDrawTarget::hidden() };
        let style =
            ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("it is valid");
        let bar = ProgressBar::with_draw_target(Some(workloads as u64), target).with_style(style);
        Self { options, prints, write, bar, log: Mutex::default() }
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().expect("a panic ends the job")
    }

    /// Collective.
    pub fn describe_job(
        &self,
        runtime: &mut Runtime,
        config: &Config,
        peer_thread_level: &str,
    ) -> Outcome {
        let (system, mut startup) =
            (internals::system_info(config, false), internals::startup_info(runtime));
        let hosts = runtime.run(|w| Ok(w.all_gather(system.host.clone())?))?.swap_remove(0);
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let cpu = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let library = mpi::environment::library_version().unwrap_or_default();
        let job = Job {
            version: env!("CARGO_PKG_VERSION"),
            ranks: startup.transports.len(),
            workers: runtime.workers(),
            hosts: BTreeSet::from_iter(hosts).len(),
            transport: startup.transports.pop().expect("a job has ranks"),
            port: startup.port.map(|port| port.description),
            cpu: cpu.map_or(std::env::consts::ARCH, |(_, name)| name).to_owned(),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            mpi: library.split([',', '\n', '\0']).next().unwrap_or_default().replace('\t', " "),
            peer_thread_level: peer_thread_level.to_owned(),
            settings: system
                .settings
                .into_iter()
                .map(|setting| (setting.name, setting.value))
                .collect(),
        };
        let log = &mut *self.log();
        if !self.options.json && job.workers != log.job.workers {
            let Job { ranks, workers, hosts, transport, cpu, mpi, .. } = &job;
            self.print(&format!(
                "ranks {ranks}, workers {workers}, hosts {hosts}, over {transport}; {cpu}; \
                 {mpi} at {peer_thread_level}"
            ));
            self.print(&row(
                ["", "", "median", "p99", "peer", "median", "p99", "ratio"].map(str::to_owned)
            ));
        }
        log.job = job;
        Ok(())
    }

    pub fn begin(&self, workload: String) -> Outcome {
        let log = &mut *self.log();
        if !log.workload.is_empty() {
            self.bar.inc(1);
        } else if let Some(path) = &self.options.plot {
            // A bad path must not cost a whole run.
            plot::create(path)?;
        }
        self.bar.set_message(workload.clone());
        log.workload = workload;
        Ok(())
    }

    pub fn note(&self, name: &str, text: &str) {
        if self.options.json {
            self.print_json(json!({ "name": name, "note": text }));
        } else {
            self.print(&format!("{name:<NAME_WIDTH$} {text}"));
        }
    }

    pub fn record(&self, measurement: Measurement) {
        let Measurement { name, bytes, unit, rankwire, peer, ratio } = &measurement;
        if self.options.json {
            self.print_json(json!(measurement));
        } else {
            let name = bytes.map_or(name.clone(), |bytes| format!("{name} {}", Size(bytes)));
            let number =
                |value: Option<f64>| value.map_or(String::new(), |value| format!("{value:.2}"));
            self.print(&row([
                name,
                unit.to_string(),
                number(Some(rankwire.median)),
                number((rankwire.samples > 1).then_some(rankwire.p99)),
                peer.as_ref().map_or(String::new(), |peer| peer.name.clone()),
                number(peer.as_ref().map(|peer| peer.spread.median)),
                number(peer.as_ref().map(|peer| peer.spread.p99)),
                number(*ratio),
            ]));
        }
        self.log().measurements.push(measurement);
    }

    fn print_json(&self, mut line: serde_json::Value) {
        let log = self.log();
        (line["workload"], line["job"]) = (json!(log.workload), json!(log.job));
        self.print(&line.to_string());
    }

    fn print(&self, line: &str) {
        if self.prints {
            self.bar.suspend(|| (self.write)(line));
        }
    }

    /// Collective.
    pub fn finish(&self, world: &impl CommunicatorCollectives) -> Outcome {
        let mut peak = 0.0;
        world.all_reduce_into(&own_mebibytes("VmHWM")?, &mut peak, SystemOperation::max());
        self.log().workload = "memory".to_owned();
        self.record(Measurement::alone("peak memory of a rank", "MiB", vec![peak]));
        self.bar.finish_and_clear();
        let Log { job, measurements, .. } = &*self.log();
        let Job { ranks, transport, cpu, mpi, peer_thread_level, .. } = job;
        let caption =
            format!("{ranks} ranks over {transport}, {cpu}, {mpi} at {peer_thread_level}");
        let path = self.options.plot.as_ref().filter(|_| self.prints);
        path.map_or(Ok(()), |path| plot::draw(path, &caption, measurements))
    }
}

/// A rank's own terminal proves nothing, since the launcher makes one even if its output is a file.
fn watched_by_a_person() -> bool {
    let launchers = format!("/proc/{}/fd/1", std::os::unix::process::parent_id());
    std::fs::read_link(launchers).is_ok_and(|path| path.starts_with("/dev/pts"))
}

const NAME_WIDTH: usize = 29;

fn row([name, unit, median, p99, peer, their_median, their_p99, ratio]: [String; 8]) -> String {
    let row = format!(
        "{name:<NAME_WIDTH$} {unit:<11} {median:>10} {p99:>10}   {peer:<10} {their_median:>10} {their_p99:>10} {ratio:>7}"
    );
    row.trim_end().to_owned()
}
