//! The lines of an edge list or a Matrix Market file.

use serde::{Deserialize, Serialize};

use crate::adjacency::{Metis, Survey};
use crate::common::lines::{Lines, quote};

/// What the size line of a Matrix Market file says.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Matrix {
    pub side: u64,
    pub entries: u64,
}

/// What the start of a file says about its rows.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Header {
    pub matrix: Option<Matrix>,
    /// The first row, if it could also be the header of a METIS file.
    pub metis: Option<Metis>,
    /// The columns have names such as `source` and `target`.
    pub names_both_ends: bool,
}

/// An edge, and the fields behind it.
pub struct Row<'a> {
    pub ends: [u64; 2],
    line: &'a [u8],
    rest: &'a [u8],
}

impl Row<'_> {
    /// Adds this row to a survey. `numbers` is scratch space.
    pub fn add_to(
        &self,
        survey: &mut Survey,
        metis: Option<Metis>,
        trailing_tabs: usize,
        numbers: &mut Vec<u64>,
    ) {
        numbers.clear();
        numbers.extend(self.ends);
        for field in fields(self.rest) {
            match parse_number(field) {
                Some(number) => numbers.push(number),
                None if str::from_utf8(field).is_ok_and(|text| text.parse::<f64>().is_ok()) => {
                    survey.add_fraction();
                    numbers.push(0);
                }
                None => return survey.add_text(),
            }
        }
        let separators = self.line.iter().rev().take_while(|byte| b",;|".contains(byte)).count();
        survey.add_row(numbers, separators + trailing_tabs, metis);
    }
}

/// Passes the comments, and then a size line or a line of column names.
pub fn read_header(lines: &mut Lines, mut is_matrix: bool) -> Result<Header, String> {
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
    if is_matrix {
        let matrix = parse_size(line).map_err(|what| lines.error(what))?;
        return lines.advance().map(|()| Header { matrix: Some(matrix), ..Header::default() });
    }
    // `c` starts a comment in DIMACS, but may also be a column's name. The next row tells.
    let starts_with_c = words(line).next() == Some(b"c");
    refuse_dimacs(lines, false)?;
    let names = ColumnNames::new(line);
    let are_names = names.are_names().map_err(|what| lines.error(what));
    if !starts_with_c && are_names == Ok(false) {
        let numbers: Option<Vec<_>> = fields(line).map(parse_number).collect();
        let metis = numbers.and_then(|numbers| Metis::parse(&numbers));
        return Ok(Header { metis, ..Header::default() });
    }
    let has_two_names = after_two_fields(line).is_empty();
    lines.advance()?;
    while lines.current().is_some_and(is_comment) {
        lines.advance()?;
    }
    refuse_dimacs(lines, starts_with_c)?;
    are_names?;
    // R writes a quoted name before each row, and none for that column.
    let row = lines.current().unwrap_or_default();
    if has_two_names && row.starts_with(b"\"") && !is_comment(after_two_fields(row)) {
        return Err(lines.error("it has more fields than the header: drop the row names"));
    }
    Ok(Header { names_both_ends: names.start_with_ends(), ..Header::default() })
}

/// Fails at a DIMACS problem line or edge, or at a second comment of that format.
fn refuse_dimacs(lines: &Lines, follows_comment: bool) -> Result<(), String> {
    let words: Vec<_> = words(lines.current().unwrap_or_default()).collect();
    let is_dimacs = match words[..] {
        [b"c", ..] => follows_comment,
        [b"p", _, number, ..] | [b"a" | b"e", number, _, ..] => parse_number(number).is_some(),
        _ => false,
    };
    const CURE: &str = "this is a DIMACS file. Convert it to an edge list with \
                        awk '$1 == \"a\" || $1 == \"e\" { print $2, $3 }'";
    if is_dimacs { Err(lines.error(CURE)) } else { Ok(()) }
}

/// The cells of a first line, in lower case.
struct ColumnNames(Vec<String>);

impl ColumnNames {
    fn new(line: &[u8]) -> Self {
        let line = String::from_utf8_lossy(line).to_lowercase().replace('"', "");
        let separator = line.chars().find(|&letter| ",;|\t".contains(letter)).unwrap_or(' ');
        let names = line.split(separator).map(|name| name.trim().to_owned());
        Self(names.filter(|name| separator != ' ' || !name.is_empty()).collect())
    }

    /// Names that put an end of the edge in a later column are an error, since ids would hide that.
    fn are_names(&self) -> Result<bool, &'static str> {
        match &self.0[..] {
            [a, ..] if a.starts_with(|first: char| first.is_ascii_digit()) => Ok(false),
            [_, _, later @ ..] if later.iter().any(|n| is_end(n)) && !self.start_with_ends() => {
                Err("an edge's ends must be the first two columns: reorder them")
            }
            [a, b, ..] => Ok([a, b].iter().all(|name| name.starts_with(char::is_alphabetic))),
            _ => Ok(false),
        }
    }

    fn start_with_ends(&self) -> bool {
        matches!(&self.0[..], [a, b, ..] if is_end(a) && is_end(b))
    }
}

fn is_end(name: &str) -> bool {
    const STARTS: [&str; 8] = ["source", "src", "from", "target", "dst", "to_", "to ", "tonode"];
    name == "to" || STARTS.iter().any(|start| name.starts_with(start))
}

fn parse_size(line: &[u8]) -> Result<Matrix, String> {
    match words(line).map(parse_number).collect::<Option<Vec<_>>>().as_deref() {
        Some(&[side, columns, entries]) if side == columns => Ok(Matrix { side, entries }),
        Some([rows, columns, _]) => {
            Err(format!("a graph's matrix is square, not {rows} x {columns}"))
        }
        _ => Err(format!("expected the numbers of rows, columns and entries, not {}", quote(line))),
    }
}

/// A spreadsheet saves an empty row as its separators.
fn is_comment(line: &[u8]) -> bool {
    match line.first() {
        Some(b'#') => !is_error_value(split_field(line).0),
        Some(b'%') => true,
        _ => line.iter().all(|byte| b",;".contains(byte)),
    }
}

/// What a spreadsheet saves for a formula that failed, in its user's language: `#N/A`, `#REF!`,
/// `#NAME?`, `#NV`.
fn is_error_value(field: &[u8]) -> bool {
    let name = String::from_utf8_lossy(&field[1..]);
    let is_capitals = name.contains(char::is_uppercase) && !name.contains(char::is_lowercase);
    let is_not_available = name.chars().count() == 3 && name.contains('/');
    is_capitals && (name.ends_with(['!', '?']) || is_not_available || name == "NV" || name == "NA")
}

/// Reads `line`, which is the current one. `None` for a comment.
pub fn read_row<'a>(
    lines: &Lines,
    line: &'a [u8],
    matrix: Option<Matrix>,
) -> Result<Option<Row<'a>>, String> {
    if is_comment(line) {
        return Ok(None);
    }
    if has_empty_cell(line, lines.starts_with_tab()) {
        return Err(lines.error("a cell before the edge's second end is empty"));
    }
    parse_edge(line, matrix).map(Some).map_err(|what| lines.error(what))
}

fn parse_edge(line: &[u8], matrix: Option<Matrix>) -> Result<Row<'_>, String> {
    let parsed = split_edge(line).map(|(ends, rest)| (ends.map(parse_number), rest));
    let Some(([Some(from), Some(to)], rest)) = parsed else { return Err(malformed(line)) };
    match matrix {
        Some(Matrix { side, .. }) if from.min(to) == 0 || from.max(to) > side => {
            Err(format!("the entry ({from}, {to}) lies outside the rows and columns 1 to {side}"))
        }
        _ => Ok(Row { ends: [from, to], line, rest }),
    }
}

#[cold]
fn malformed(line: &[u8]) -> String {
    let has_only_ids = fields(line).all(|field| parse_number(field).is_some());
    let is_list = has_only_ids || line.iter().any(|byte| b":[{".contains(byte));
    let hint = if line.starts_with(b"#") {
        ". That is a spreadsheet's error value: correct the cell, or delete the row"
    } else if is_list {
        ". If this is an adjacency list, such as METIS, convert it to one edge on each line"
    } else {
        ""
    };
    format!(
        "expected two vertex ids (whole numbers below 2^64) and one kind of separator, not {}{hint}",
        quote(line)
    )
}

/// The first two fields, and the rest. Further ones, such as a weight or a time, must follow the
/// same separator: otherwise `1,024 7` would be an edge from 1 to 24.
fn split_edge(line: &[u8]) -> Option<([&[u8]; 2], &[u8])> {
    let (first, separator, rest) = split_field(line);
    let (second, next_separator, rest) = split_field(rest);
    (separator == next_separator || is_comment(rest)).then_some(([first, second], rest))
}

/// In a table with tabs, a missing id would let a later column take its place.
fn has_empty_cell(line: &[u8], starts_with_tab: bool) -> bool {
    let first_gap =
        line.iter().position(|&byte| byte == b'\t').filter(|&at| !line[..at].contains(&b' '));
    first_gap.is_some_and(|at| starts_with_tab || line[at..].starts_with(b"\t\t"))
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The fields that are not empty, up to a comment.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    let next = move || {
        let field;
        (field, _, rest) = split_field(Some(rest).filter(|rest| !is_comment(rest))?);
        Some(field)
    };
    std::iter::from_fn(next).filter(|field| !field.is_empty())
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
