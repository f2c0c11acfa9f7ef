//! Edges, from a file or from the Kronecker generator. Each worker gets a share of them.

use rankwire::Worker;

use crate::adjacency::Survey;
use crate::common::lines::Lines;
use crate::common::source::Source;
use crate::common::{Agreed, Outcome, Progress, agree, mix, random_for, share, sum};
use crate::edge_list::{Header, Matrix, read_header, read_row};

pub struct Edges {
    pub ends: Vec<[u64; 2]>,
    /// The ids from 1 to this are vertices, even if they have no edge.
    pub declared_vertices: u64,
}

/// A graph with Graph500's probabilities for the four quadrants, and with scrambled ids.
pub fn kronecker(w: &Worker, scale: u32, edge_factor: u32, seed: u64) -> Outcome<Edges> {
    let numbers = share(w, 0..u64::from(edge_factor) << scale);
    let (first, len) = (numbers.start, numbers.end - numbers.start);
    let mut ends = Vec::new();
    let too_many = |_| format!("a worker cannot hold {len} edges: lower --scale, or add hosts");
    agree(w, ends.try_reserve_exact(len as usize).map_err(too_many))?;
    let mut progress = Progress::new(w, "generating", len);
    ends.extend(numbers.map(|number| {
        progress.set(number - first);
        let mut random = random_for(seed, number);
        let descend = |[from, to]: [u64; 2], _| {
            let percent = random.u32(..100);
            let (lower, right) = (percent >= 76, (57..76).contains(&percent) | (percent >= 95));
            [2 * from + u64::from(lower), 2 * to + u64::from(right)]
        };
        (0..scale).fold([0, 0], descend).map(|id| id.wrapping_mul(mix(seed) | 1) % (1 << scale))
    }));
    Ok(Edges { ends, declared_vertices: 0 })
}

/// Collective. With `is_edge_list`, a file is not refused for looking like an adjacency list.
pub fn read(w: &Worker, source: &Source, is_edge_list: bool) -> Outcome<Edges> {
    let name = source.path().and_then(|path| path.file_name()).unwrap_or_default();
    let is_mtx = name.to_string_lossy().to_lowercase().split('.').skip(1).any(|part| part == "mtx");
    let start = |lines: &mut Lines| Ok((read_header(lines, is_mtx)?, lines.offset()));
    let ((header, first_row), lines, offsets) = Lines::split(w, source, start)?;
    let Header { matrix, metis, .. } = header;
    let needs_survey = !is_edge_list && matrix.is_none() && !header.names_both_ends;

    let mut progress = Progress::new(w, "reading", Lines::length(&offsets));
    let (mut ends, mut survey, mut numbers) = (Vec::new(), Survey::default(), Vec::new());
    let mut read_share = |lines: &mut Lines| {
        while let Some(line) = lines.before(offsets.end) {
            match read_row(lines, line, matrix)? {
                Some(row) => {
                    if needs_survey && survey.is_open() {
                        let metis = metis.filter(|_| lines.offset() > first_row);
                        row.add_to(&mut survey, metis, lines.trailing_tabs(), &mut numbers);
                    }
                    ends.push(row.ends);
                }
                None if line.is_empty() => survey.add_empty_line(),
                None => {}
            }
            progress.set(lines.offset() - offsets.start);
            lines.advance()?;
        }
        Ok(())
    };
    let read = |mut lines: Lines| read_share(&mut lines).map_err(|error| lines.cause_of(error));
    agree(w, lines.map_or(Ok(()), read))?;

    let found = sum(w, ends.len() as u64)?;
    let complaint = match matrix {
        Some(Matrix { entries, .. }) if entries != found => {
            format!("has {found} entries, but its size line says {entries}: is it complete?")
        }
        None | Some(Matrix { side: 0, .. }) if found == 0 => "has no edges".to_owned(),
        None if needs_survey && let Some(kind) = survey.verdict(w, metis)? => format!(
            "looks like {kind}. Convert it to one edge on each line. If its first two columns are \
             the edges, pass --edge-list"
        ),
        _ => return Ok(Edges { ends, declared_vertices: matrix.map_or(0, |matrix| matrix.side) }),
    };
    Err(Agreed(format!("{source} {complaint}")).into())
}
