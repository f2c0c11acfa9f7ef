//! The lines of `--json`, gathered by measurement and by setting. Each file is one setting.

use std::path::{Path, PathBuf};

use rankwire::internals::Size;
use serde::Deserialize;

use crate::Outcome;
use crate::bench::measurement::is_rate;

#[derive(Default)]
pub struct Results {
    pub settings: Vec<Setting>,
    /// In the order in which they first occur.
    pub rows: Vec<Row>,
}

pub struct Setting {
    /// The file's name, without its extension.
    pub name: String,
    /// What its jobs ran on. There are several only if the jobs differ.
    pub jobs: Vec<Job>,
}

#[derive(Deserialize, PartialEq)]
pub struct Job {
    pub ranks: usize,
    pub hosts: usize,
    pub transport: String,
    pub cpu: String,
    pub mpi: String,
    peer_thread_level: Option<String>,
}

impl Job {
    /// The MPI library, and its thread level if the file has it.
    pub fn peer(&self) -> String {
        let level = self.peer_thread_level.as_deref().unwrap_or("an unknown thread level");
        format!("{} at {level}", self.mpi)
    }
}

/// One measurement in all settings.
pub struct Row {
    pub name: String,
    pub bytes: Option<usize>,
    pub unit: String,
    pub peer: Option<String>,
    /// One for each setting.
    pub cells: Vec<Cell>,
}

impl Row {
    pub fn title(&self) -> String {
        self.bytes.map_or(self.name.clone(), |bytes| format!("{} {}", self.name, Size(bytes)))
    }
}

/// One measurement in one setting. Each list has a figure for each job.
#[derive(Clone, Default)]
pub struct Cell {
    pub ours: Vec<f64>,
    pub theirs: Vec<f64>,
    /// Our time over the peer's, whatever the unit.
    pub ratios: Vec<f64>,
}

/// Returns the least of `figures`, their median and the greatest, unless there are none.
pub fn spread(figures: &[f64]) -> Option<[f64; 3]> {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    Some([sorted[0], sorted[last / 2].midpoint(sorted[last.div_ceil(2)]), sorted[last]])
}

/// Two decimals, or as many more as show two digits.
pub fn figure_text(figure: f64) -> String {
    let decimals = if figure > 0.0 { (1.0 - figure.log10().floor()).clamp(2.0, 9.0) } else { 2.0 };
    format!("{figure:.*}", decimals as usize)
}

#[derive(Deserialize)]
struct Line {
    name: String,
    bytes: Option<usize>,
    #[serde(default)]
    unit: String,
    /// A note has none.
    rankwire: Option<Figures>,
    peer: Option<Figures>,
    ratio: Option<f64>,
    job: Job,
}

#[derive(Deserialize)]
struct Figures {
    name: Option<String>,
    median: f64,
}

impl Results {
    pub fn read(files: &[PathBuf]) -> Outcome<Self> {
        let mut results = Self::default();
        for path in files {
            let added = results.add_setting(path, files.len());
            added.map_err(|error| format!("cannot merge {}: {error}", path.display()))?;
        }
        Ok(results)
    }

    fn add_setting(&mut self, path: &Path, settings: usize) -> Outcome {
        const CURE: &str = "Give it the output of `rankwire bench --json`";
        let text = std::fs::read_to_string(path)?;
        let mut jobs = Vec::new();
        for line in serde_json::Deserializer::from_str(&text).into_iter() {
            let line: Line = line.map_err(|error| format!("{error}. {CURE}"))?;
            let Line { name, bytes, unit, rankwire: Some(ours), peer, ratio, job } = line else {
                continue;
            };
            if ratio.is_some_and(|ratio| !(1e-12..1e12).contains(&ratio)) || bytes == Some(0) {
                return Err(format!("the ratio or size of {name:?} is impossible. {CURE}").into());
            }
            let (peer, theirs) = peer.map(|peer| (peer.name, peer.median)).unzip();
            let ratio = ratio.map(|ratio| if is_rate(&unit) { 1.0 / ratio } else { ratio });
            let cells = vec![Cell::default(); settings];
            let setting = self.settings.len();
            let row = self.find_or_add(Row { name, bytes, unit, peer: peer.flatten(), cells });
            let cell = &mut row.cells[setting];
            cell.ours.push(ours.median);
            cell.theirs.extend(theirs);
            cell.ratios.extend(ratio);
            if !jobs.contains(&job) {
                jobs.push(job);
            }
        }
        if jobs.is_empty() {
            return Err(format!("it has no measurements. {CURE}").into());
        }
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        // Neither a table nor SVG can hold a control character.
        self.settings.push(Setting { name: name.replace(char::is_control, " "), jobs });
        Ok(())
    }

    fn find_or_add(&mut self, new: Row) -> &mut Row {
        let is_same = |row: &Row| {
            (&row.name, row.bytes, &row.unit, &row.peer)
                == (&new.name, new.bytes, &new.unit, &new.peer)
        };
        let at = self.rows.iter().position(is_same).unwrap_or(self.rows.len());
        if at == self.rows.len() {
            self.rows.push(new);
        }
        &mut self.rows[at]
    }
}
