//! The settings in force: defaults, then variables, then code.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use super::builder::Config;
use super::devices::DeviceList;
use super::options::{CompletionQueues, Connect, Idle, Routing, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::log::{self, report};
use crate::units::{code, count, size, switch, time, word};

const PREFIX: &str = "RANKWIRE_";

/// The variable that tells a test binary that `testing` started it as a rank.
pub(crate) const TEST_JOB_VARIABLE: &str = "RANKWIRE_TEST_JOB";
/// The variable that chooses the seeds of a simulation.
pub(crate) const SEED_VARIABLE: &str = "RANKWIRE_SEED";
/// The settings whose variables a simulation obeys. They ask for reports, and change nothing else.
const REPORTS: [&str; 3] = ["log", "summary", "timeline"];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    pub workers: usize,
    pub transport: Transport,
    pub routing: Routing,
    pub lane_bytes: Option<usize>,
    pub spill_limit: usize,
    pub memory_limit: Option<usize>,
    pub stack_bytes: Option<usize>,
    pub flush_interval: Duration,
    pub spin_time: Duration,
    pub stall_time: Duration,
    pub stall_limit: Option<Duration>,
    pub summary: bool,
    pub timeline: Option<PathBuf>,
    pub pin: bool,
    pub log: LevelFilter,
    pub device: Option<DeviceList>,
    pub port: Option<u8>,
    pub gid: Option<u8>,
    /// The number of an InfiniBand partition, without the membership bit.
    pub pkey: Option<u16>,
    pub mtu: Option<u16>,
    pub traffic_class: Option<u8>,
    pub service_level: u8,
    /// The exponent of the acknowledgement timeout, as verbs take it.
    pub ack_timeout: u8,
    pub queue_pairs: usize,
    pub connect: Connect,
    pub service_threads: usize,
    pub completion_queues: CompletionQueues,
    pub idle: Idle,
    pub retries: u8,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            workers: 1,
            transport: Transport::Auto,
            routing: Routing::Auto,
            lane_bytes: None,
            spill_limit: 1 << 30,
            memory_limit: None,
            stack_bytes: None,
            flush_interval: Duration::from_millis(1),
            spin_time: Duration::from_micros(100),
            stall_time: Duration::from_secs(60),
            stall_limit: None,
            summary: false,
            timeline: None,
            pin: true,
            log: LevelFilter::WARN,
            device: None,
            port: None,
            gid: None,
            pkey: None,
            mtu: None,
            traffic_class: None,
            service_level: 0,
            ack_timeout: 19,
            queue_pairs: 1,
            connect: Connect::Auto,
            service_threads: 1,
            completion_queues: CompletionQueues::Shared,
            idle: Idle::Events,
            retries: 6,
        }
    }
}

/// A function that parses a value into its field, or says what was expected.
type Setter = fn(&mut Settings, &str) -> Result<(), String>;

macro_rules! setters {
    ($($field:ident = $default:literal: $parse:expr,)*) => {
        &[$((stringify!($field), $default, |settings, text| {
            let parse: fn(&str) -> Result<_, String> = $parse;
            settings.$field = parse(text)?;
            Ok(())
        }),)*]
    };
}

/// Each setting's name, its default in words, and its setter. A default in brackets cannot be
/// typed.
const SETTERS: &[(&str, &str, Setter)] = setters! {
    workers = "1": |text| count(text, 1..=4096),
    transport = "auto": |text| word(text, TRANSPORTS),
    routing = "auto": |text| word(text, ROUTINGS),
    lane_bytes = "(by the size of the job)": |text| size(text, 4096..=1 << 30).map(Some),
    spill_limit = "1 GiB": |text| size(text, 1 << 20..=1 << 44),
    memory_limit = "(the host's memory)": |text| size(text, 2 << 20..=1 << 44).map(Some),
    stack_bytes = "(as worker 0's)": |text| size(text, 256 << 10..=1 << 40).map(Some),
    flush_interval = "1ms": |text| time(text, Duration::from_micros(50)),
    spin_time = "100us": |text| time(text, Duration::ZERO),
    stall_time = "1min": |text| time(text, Duration::from_millis(10)),
    stall_limit = "off": stall_limit,
    summary = "off": switch,
    timeline = "(none)": |text| path(text).map(Some),
    pin = "on": switch,
    log = "warn": |text| word(text, LEVELS),
    device = "all": DeviceList::parse,
    port = "(an active one)": |text| count(text, 1..=255).map(Some),
    gid = "(the most routable one)": |text| count(text, 0..=255).map(Some),
    pkey = "(the first full member)": |text| unless_auto(text, pkey),
    mtu = "(the largest that passes)": |text| unless_auto(text, mtu),
    traffic_class = "(106 on RoCE v2, else 0)": |text| unless_auto(text, |text| code(text, 0..=255)),
    service_level = "0": |text| unless_auto(text, |text| code(text, 0..=15)).map(Option::unwrap_or_default),
    ack_timeout = "2s": ack_timeout,
    queue_pairs = "1": |text| count(text, 1..=256),
    connect = "auto": |text| word(text, CONNECT_TIMES),
    service_threads = "1": |text| count(text, 1..=64),
    completion_queues = "shared": |text| word(text, COMPLETION_QUEUES),
    idle = "events": idle,
    retries = "6": |text| count(text, 0..=7),
};

const TRANSPORTS: &[(&str, Transport)] = &[
    ("auto", Transport::Auto),
    ("shm", Transport::Shm),
    ("verbs", Transport::Verbs),
    ("mpi", Transport::Mpi),
];

const ROUTINGS: &[(&str, Routing)] =
    &[("auto", Routing::Auto), ("off", Routing::Off), ("on", Routing::On), ("all", Routing::All)];

const CONNECT_TIMES: &[(&str, Connect)] =
    &[("auto", Connect::Auto), ("start", Connect::Start), ("first-use", Connect::FirstUse)];

const COMPLETION_QUEUES: &[(&str, CompletionQueues)] =
    &[("shared", CompletionQueues::Shared), ("per-queue-pair", CompletionQueues::PerQueuePair)];

const LEVELS: &[(&str, LevelFilter)] = &[
    ("off", LevelFilter::OFF),
    ("error", LevelFilter::ERROR),
    ("warn", LevelFilter::WARN),
    ("warning", LevelFilter::WARN),
    ("info", LevelFilter::INFO),
    ("debug", LevelFilter::DEBUG),
    ("trace", LevelFilter::TRACE),
];

fn idle(text: &str) -> Result<Idle, String> {
    word(text, &[("spin", Idle::Spin), ("events", Idle::Events)])
        .or_else(|_| time(text, Duration::from_micros(1)).map(Idle::Sleep))
        .map_err(|_| "spin, events, or a time to sleep such as 50us".to_owned())
}

fn stall_limit(text: &str) -> Result<Option<Duration>, String> {
    match switch(text) {
        Ok(false) => Ok(None),
        _ => time(text, Duration::from_millis(10))
            .map(Some)
            .map_err(|expected| format!("off, or {expected}")),
    }
}

/// Parses `auto` as `None`, and anything else with `parse`.
fn unless_auto<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    match text.eq_ignore_ascii_case("auto") {
        true => Ok(None),
        false => parse(text).map(Some).map_err(|expected| format!("auto, or {expected}")),
    }
}

fn pkey(text: &str) -> Result<u16, String> {
    let number = code(text, 1..=u16::MAX).ok().map(|key| key & 0x7fff);
    number.filter(|&number| number != 0).ok_or_else(|| "a P_Key such as 0x8001".to_owned())
}

fn mtu(text: &str) -> Result<u16, String> {
    let bytes = size(text, 256..=4096).ok().filter(|bytes| bytes.is_power_of_two());
    bytes.map(|bytes| bytes as u16).ok_or_else(|| "256, 512, 1024, 2048 or 4096".to_owned())
}

/// Parses a time, as UCX takes it, or the exponent in 4.096 µs × 2^n, as NCCL does. A time gets the
/// nearest exponent.
fn ack_timeout(text: &str) -> Result<u8, String> {
    let of_time = |time: Duration| (time.as_secs_f64() / 4.096e-6).log2().round().min(31.0) as u8;
    count(text, 1..=31)
        .or_else(|_| time(text, Duration::from_micros(8)).map(of_time))
        .map_err(|_| "a time such as 500ms, or the n from 1 to 31 in 4.096us * 2^n".to_owned())
}

fn path(text: &str) -> Result<PathBuf, String> {
    let is_intact = !text.is_empty() && !text.contains(char::REPLACEMENT_CHARACTER);
    is_intact.then(|| text.into()).ok_or_else(|| "a path in UTF-8".to_owned())
}

/// A setting as it was given.
#[derive(Serialize, Deserialize)]
pub struct Setting {
    /// The name of the setting's variable.
    pub name: String,
    /// The value as it was typed, valid or not.
    pub value: String,
    /// Where the value came from: `default`, `variable` or `code`.
    pub origin: String,
}

impl Settings {
    /// How long something must last before the job is examined for a stall, and the time between
    /// examinations.
    pub fn stall_period(&self) -> Duration {
        self.stall_limit.map_or(self.stall_time, |limit| limit.min(self.stall_time))
    }

    /// Reads the process's variables, and starts the log. `warn` is set on one rank only.
    pub fn load(config: &Config, warn: bool) -> Result<Self> {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        let (settings, warnings) = Self::resolve(config, variables)?;
        log::init(settings.log);
        for warning in warnings.iter().filter(|_| warn) {
            report!(warn, "{warning}");
        }
        Ok(settings)
    }

    /// Lists every setting as it was given, without checking it.
    pub fn describe(config: &Config) -> Vec<Setting> {
        let describe = |&(field, default, _): &(&str, &str, Setter)| {
            let name = variable(field);
            let in_code = config.overrides.iter().rfind(|(set, _)| *set == field);
            let typed =
                std::env::var_os(&name).map(|value| value.to_string_lossy().trim().to_owned());
            let (value, origin) = match (in_code, typed.filter(|value| !value.is_empty())) {
                (Some((_, value)), _) => (value.clone(), "code"),
                (None, Some(value)) => (value, "variable"),
                (None, None) => (default.to_owned(), "default"),
            };
            Setting { name, value, origin: origin.to_owned() }
        };
        SETTERS.iter().map(describe).collect()
    }

    /// Whether a variable or the program sets the field of this name.
    pub fn is_given(config: &Config, field: &str) -> bool {
        let mut given = Self::describe(config).into_iter().filter(|each| each.origin != "default");
        given.any(|each| each.name == variable(field))
    }

    fn resolve(
        config: &Config,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Result<(Self, Vec<String>)> {
        let mut settings = Self::default();
        let mut warnings = Vec::new();
        for (name, value) in variables {
            if !name.starts_with(PREFIX) || [TEST_JOB_VARIABLE, SEED_VARIABLE].contains(&&*name) {
                continue;
            }
            match SETTERS.iter().find(|(field, ..)| variable(field) == name) {
                // As in a shell, an empty variable counts as unset.
                Some(_) if value.trim().is_empty() => {}
                Some((field, ..)) if config.is_simulated && !REPORTS.contains(field) => {}
                Some((.., set)) => set(&mut settings, value.trim())
                    .map_err(|expected| bad_value(&format!("{name}={value}"), &expected))?,
                None => warnings.push(unknown_variable(&name)),
            }
        }
        for (name, value) in &config.overrides {
            let (.., set) = SETTERS.iter().find(|(field, ..)| field == name).expect("a setting");
            set(&mut settings, value)
                .map_err(|expected| bad_value(&format!("Config::{name}({value})"), &expected))?;
        }
        Ok((settings, warnings))
    }

    /// Whether the settings ask for a certain port, so that a fallback for want of one would be wrong.
    #[cfg(feature = "mpi")]
    pub fn names_port(&self) -> bool {
        let Self { device, port, gid, pkey, .. } = self;
        device.as_ref().is_some_and(DeviceList::demands_a_device)
            || port.is_some()
            || gid.is_some()
            || pkey.is_some()
    }

    /// Returns the settings that every rank must share, as `NAME=value`.
    pub fn shared(&self) -> Vec<String> {
        let lane_bytes = self.lane_bytes.map_or("(default)".to_owned(), |bytes| bytes.to_string());
        [
            ("workers", self.workers.to_string()),
            ("transport", name_of(self.transport, TRANSPORTS).to_owned()),
            ("lane_bytes", lane_bytes),
            ("routing", name_of(self.routing, ROUTINGS).to_owned()),
            ("queue_pairs", self.queue_pairs.to_string()),
            ("connect", name_of(self.connect, CONNECT_TIMES).to_owned()),
        ]
        .map(|(field, value)| format!("{}={value}", variable(field)))
        .into()
    }
}

fn variable(field: &str) -> String {
    format!("{PREFIX}{}", field.to_uppercase())
}

fn name_of<T: PartialEq>(value: T, words: &[(&'static str, T)]) -> &'static str {
    words.iter().find(|(_, named)| *named == value).expect("every value has a word").0
}

fn bad_value(origin: &str, expected: &str) -> Error {
    Error::new(ErrorKind::Config, format!("{origin} is not valid: expected {expected}"))
}

fn unknown_variable(name: &str) -> String {
    let known = SETTERS.iter().map(|(field, ..)| variable(field));
    let similarity =
        |known: &String| strsim::jaro(&known[PREFIX.len()..], &name[PREFIX.len()..].to_uppercase());
    let nearest = known.max_by(|a, b| similarity(a).total_cmp(&similarity(b))).expect("a setting");
    format!("{name} is not a setting and has no effect. Did you mean {nearest}?")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(config: Config, variables: &[(&str, &str)]) -> Result<(Settings, Vec<String>)> {
        let owned = variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
        Settings::resolve(&config, owned)
    }

    #[test]
    fn code_beats_variables_which_beat_defaults() {
        let variables =
            [("RANKWIRE_WORKERS", "4"), ("RANKWIRE_TRANSPORT", " Verbs"), ("RANKWIRE_PORT", "")];
        let (settings, warnings) = resolve(Config::new().workers(2), &variables).unwrap();
        assert_eq!((settings.workers, settings.transport), (2, Transport::Verbs));
        assert_eq!((settings.port, settings.queue_pairs), (None, 1));
        assert!(warnings.is_empty());
    }

    #[test]
    fn every_builder_reaches_its_setting() {
        let time = Duration::from_millis(70);
        let config = Config::new()
            .workers(2)
            .transport(Transport::Mpi)
            .routing(Routing::All)
            .connect(Connect::FirstUse)
            .lane_bytes(8192)
            .spill_limit(1 << 21)
            .memory_limit(1 << 22)
            .stack_bytes(1 << 23)
            .flush_interval(time)
            .spin_time(time * 2)
            .stall_time(Duration::MAX)
            .stall_limit(time * 3)
            .pin(false)
            .device("rxe1")
            .port(2)
            .gid(3)
            .pkey(0x8001)
            .mtu(1024)
            .traffic_class(96)
            .service_level(3)
            .ack_timeout(time)
            .queue_pairs(4)
            .service_threads(5)
            .completion_queues(CompletionQueues::PerQueuePair)
            .idle(Idle::Sleep(time))
            .retries(7);
        let (s, _) = resolve(config, &[]).unwrap();
        assert_eq!((s.workers, s.transport, s.pin), (2, Transport::Mpi, false));
        assert_eq!(
            (s.lane_bytes, s.spill_limit, s.memory_limit),
            (Some(8192), 1 << 21, Some(1 << 22))
        );
        assert_eq!((s.routing, s.connect), (Routing::All, Connect::FirstUse));
        assert_eq!(s.stack_bytes, Some(1 << 23));
        assert_eq!((s.flush_interval, s.spin_time, s.idle), (time, time * 2, Idle::Sleep(time)));
        assert_eq!((s.stall_time.as_secs(), s.stall_limit), (365 * 86_400, Some(time * 3)));
        assert_eq!((&*s.device.unwrap().to_string(), s.port, s.gid), ("rxe1", Some(2), Some(3)));
        assert_eq!((s.pkey, s.mtu, s.traffic_class), (Some(1), Some(1024), Some(96)));
        assert_eq!((s.service_level, s.ack_timeout), (3, 14));
        assert_eq!((s.queue_pairs, s.service_threads, s.retries), (4, 5, 7));
        assert_eq!(s.completion_queues, CompletionQueues::PerQueuePair);
    }

    #[test]
    fn the_defaults_in_words_are_the_defaults() {
        for (field, default, set) in SETTERS.iter().filter(|(_, words, _)| !words.starts_with('('))
        {
            let mut settings = Settings::default();
            set(&mut settings, default).unwrap();
            assert_eq!(settings, Settings::default(), "{field}");
        }
    }

    #[test]
    fn the_settings_of_a_path_take_the_values_of_ucx_and_nccl() {
        let one = |name: &str, value| {
            resolve(Config::new(), &[(&format!("{PREFIX}{name}"), value)]).map(|(one, _)| one).ok()
        };
        let timeouts = ["20", "1.0s", "4s", "0", "32", "1h"].map(|text| one("ACK_TIMEOUT", text));
        let expected = [Some(20), Some(18), Some(20), None, None, Some(30)];
        assert_eq!(timeouts.map(|one| Some(one?.ack_timeout)), expected);
        let keys = ["0xFFFF", "0x7fff", "2", "auto", "0x8000"].map(|text| one("PKEY", text));
        let expected = [Some(Some(0x7fff)), Some(Some(0x7fff)), Some(Some(2)), Some(None), None];
        assert_eq!(keys.map(|one| Some(one?.pkey)), expected);
        let mtus = ["1k", "4096", "1500", "9000"].map(|text| one("MTU", text));
        assert_eq!(mtus.map(|one| one?.mtu), [Some(1024), Some(4096), None, None]);
        assert_eq!(one("TRAFFIC_CLASS", "0x68").unwrap().traffic_class, Some(104));
        assert_eq!([one("SERVICE_LEVEL", "16"), one("TRAFFIC_CLASS", "256")], [None, None]);
    }

    #[test]
    fn a_bad_value_names_its_origin() {
        let error = resolve(Config::new(), &[("RANKWIRE_LANE_BYTES", "1K")]).unwrap_err();
        assert!(error.to_string().contains("RANKWIRE_LANE_BYTES=1K"), "{error}");
        assert!(error.to_string().contains("from 4 KiB"), "{error}");
        let error = resolve(Config::new().workers(0), &[]).unwrap_err();
        assert!(error.to_string().contains("Config::workers(0)"), "{error}");
    }

    #[test]
    fn an_unknown_name_gets_the_nearest_known_one() {
        for (typed, meant) in [("WORKER", "WORKERS"), ("LANE_SIZE", "LANE_BYTES"), ("log", "LOG")] {
            let (_, warnings) =
                resolve(Config::new(), &[(&format!("{PREFIX}{typed}"), "1")]).unwrap();
            assert!(warnings[0].ends_with(&format!("{PREFIX}{meant}?")), "{warnings:?}");
        }
    }
}
