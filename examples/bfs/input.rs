//! Edges, from a file or from the Kronecker generator. Each worker gets a share of them.

use std::path::Path;

use rankwire::Worker;
use serde::{Deserialize, Serialize};

use crate::common::lines::{Lines, quote};
use crate::common::{Agreed, Outcome, Progress, agree, mix, random_for, share, sum};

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

/// What the size line of a Matrix Market file says.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Matrix {
    side: u64,
    entries: u64,
}

pub fn read(w: &Worker, path: &Path) -> Outcome<Edges> {
    let is_mtx = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("mtx"));
    let (matrix, lines, offsets) = Lines::split(w, path, |lines| read_header(lines, is_mtx))?;
    let mut progress = Progress::new(w, "reading", Lines::length(&offsets));
    let mut ends = Vec::new();
    let read_share = |mut lines: Lines| {
        while let Some(line) = lines.before(offsets.end) {
            if !is_comment(line) {
                if has_empty_cell(line, lines.starts_with_tab()) {
                    return Err(lines.error("a cell before the edge's second end is empty"));
                }
                ends.push(parse_edge(line, matrix).map_err(|what| lines.error(what))?);
            }
            progress.set(lines.offset() - offsets.start);
            lines.advance()?;
        }
        Ok(())
    };
    agree(w, lines.map_or(Ok(()), read_share))?;

    let found = sum(w, ends.len() as u64)?;
    let complaint = match matrix {
        Some(Matrix { entries, .. }) if entries != found => {
            format!("has {found} entries, but its size line says {entries}: is it complete?")
        }
        None | Some(Matrix { side: 0, .. }) if found == 0 => "has no edges".to_owned(),
        _ => return Ok(Edges { ends, declared_vertices: matrix.map_or(0, |matrix| matrix.side) }),
    };
    Err(Agreed(format!("{} {complaint}", path.display())).into())
}

/// Passes the comments, and then a size line or a line of column names.
fn read_header(lines: &mut Lines, mut is_matrix: bool) -> Result<Option<Matrix>, String> {
    while let Some(line) = lines.current().filter(|line| is_comment(line)) {
        // Some collections start the banner with a single per cent sign.
        let comment = String::from_utf8_lossy(line).to_lowercase();
        let words: Vec<_> = comment.trim_start_matches('%').split_whitespace().collect();
        if let ["matrixmarket", "matrix", format, ..] = words[..] {
            if format != "coordinate" {
                return Err(
                    lines.error(format!("a graph needs the format coordinate, not {format}"))
                );
            }
            is_matrix = true;
        }
        lines.advance()?;
    }
    let line = lines.current().unwrap_or_default();
    let matrix =
        is_matrix.then(|| parse_size(line).map_err(|what| lines.error(what))).transpose()?;
    if is_matrix || has_column_names(line).map_err(|what| lines.error(what))? {
        let has_two_names = !is_matrix && after_two_fields(line).is_empty();
        lines.advance()?;
        // R writes a quoted name before each row, and none for that column.
        let row = lines.current().unwrap_or_default();
        if has_two_names && row.starts_with(b"\"") && !is_comment(after_two_fields(row)) {
            return Err(lines.error("it has more fields than the header: drop the row names"));
        }
    }
    Ok(matrix)
}

/// Names that put an end of the edge in a later column are an error, since ids would hide that.
fn has_column_names(line: &[u8]) -> Result<bool, String> {
    const STARTS: [&str; 8] = ["source", "src", "from", "target", "dst", "to_", "to ", "tonode"];
    let is_end = |name: &&str| *name == "to" || STARTS.iter().any(|start| name.starts_with(start));
    let line = String::from_utf8_lossy(line).to_lowercase().replace('"', "");
    let separator = line.chars().find(|&letter| ",;|\t".contains(letter)).unwrap_or(' ');
    let names = line.split(separator).map(str::trim);
    let names: Vec<_> = names.filter(|name| separator != ' ' || !name.is_empty()).collect();
    let is_edge = line.starts_with(|first: char| first.is_ascii_digit());
    match &names[..] {
        [a, b, later @ ..] if later.iter().any(is_end) && !(is_end(a) && is_end(b)) && !is_edge => {
            Err("an edge's ends must be the first two columns: reorder them".to_owned())
        }
        [a, b, ..] => Ok([a, b].iter().all(|name| name.starts_with(char::is_alphabetic))),
        _ => Ok(false),
    }
}

fn parse_size(line: &[u8]) -> Result<Matrix, String> {
    let fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
    match fields.map(parse_number).collect::<Option<Vec<_>>>().as_deref() {
        Some(&[side, columns, entries]) if side == columns => Ok(Matrix { side, entries }),
        Some([rows, columns, _]) => {
            Err(format!("a graph's matrix is square, not {rows} x {columns}"))
        }
        _ => Err(format!("expected the numbers of rows, columns and entries, not {}", quote(line))),
    }
}

/// A spreadsheet saves an empty row as its separators.
fn is_comment(line: &[u8]) -> bool {
    matches!(line.first(), Some(b'#' | b'%')) || line.iter().all(|byte| b",;".contains(byte))
}

fn parse_edge(line: &[u8], matrix: Option<Matrix>) -> Result<[u64; 2], String> {
    let Some([Some(from), Some(to)]) = split_edge(line).map(|fields| fields.map(parse_number))
    else {
        return Err(format!(
            "expected two vertex ids (whole numbers below 2^64) and one kind of separator, not {}",
            quote(line)
        ));
    };
    match matrix {
        Some(Matrix { side, .. }) if from.min(to) == 0 || from.max(to) > side => {
            Err(format!("the entry ({from}, {to}) lies outside the rows and columns 1 to {side}"))
        }
        _ => Ok([from, to]),
    }
}

/// The first two fields. Further ones, such as a weight or a time, are ignored, but must follow the
/// same separator: otherwise `1,024 7` would be an edge from 1 to 24.
fn split_edge(line: &[u8]) -> Option<[&[u8]; 2]> {
    let (first, separator, rest) = split_field(line);
    let (second, next_separator, rest) = split_field(rest);
    (rest.is_empty() || is_comment(rest) || separator == next_separator).then_some([first, second])
}

/// In a table with tabs, a missing id would let a later column take its place.
fn has_empty_cell(line: &[u8], starts_with_tab: bool) -> bool {
    let first_gap =
        line.iter().position(|&byte| byte == b'\t').filter(|&at| !line[..at].contains(&b' '));
    first_gap.is_some_and(|at| starts_with_tab || line[at..].starts_with(b"\t\t"))
}

fn after_two_fields(line: &[u8]) -> &[u8] {
    split_field(split_field(line).2).2
}

/// A field without its quotes, the separator behind it (a space for any blanks), and the rest.
fn split_field(line: &[u8]) -> (&[u8], u8, &[u8]) {
    let is_separator = |byte: &u8| matches!(byte, b' ' | b'\t' | b',' | b';' | b'|');
    let quoted_len = || Some(line.strip_prefix(b"\"")?.iter().position(|&byte| byte == b'"')? + 2);
    let (field, rest) = match quoted_len() {
        Some(len) => (&line[1..len - 1], &line[len..]),
        None => line.split_at(line.iter().position(is_separator).unwrap_or(line.len())),
    };
    match rest.trim_ascii_start() {
        [separator, rest @ ..] if is_separator(separator) => {
            (field, *separator, rest.trim_ascii_start())
        }
        rest => (field, b' ', rest),
    }
}

/// pandas writes `7.0` once a column has been through floating point.
fn parse_number(field: &[u8]) -> Option<u64> {
    let field = field.strip_suffix(b".0").unwrap_or(field);
    let append = |number: u64, &byte: &u8| {
        number.checked_mul(10)?.checked_add(char::from(byte).to_digit(10)?.into())
    };
    field.iter().try_fold(0, append).filter(|_| !field.is_empty())
}
