//! `--merge`: one table and one plot from the JSON of many jobs.

mod plot;
mod results;
mod table;

use std::io::Write;
use std::path::{Path, PathBuf};

use results::Results;

use super::Outcome;

pub fn run(files: &[PathBuf], plot: Option<&Path>) -> Outcome {
    let results = Results::read(files)?;
    // A reader that has left, as `head` does, is no reason to go without the plot.
    let _ = std::io::stdout().write_all(table::text(&results).as_bytes());
    plot.map_or(Ok(()), |path| plot::draw(path, &results))
}
