//! Tells adjacency lists from edge lists.
//!
//! A row such as `1 2 3` is an edge with a weight, or a vertex with two neighbours, or in METIS just
//! three neighbours. Only all rows together show which, so each worker keeps sums over its own.

use rankwire::Worker;
use serde::{Deserialize, Serialize};

use crate::common::{Outcome, mix};

/// The first line of a METIS file: `vertices edges [format [weights]]`. Line `n` after it lists the
/// neighbours of vertex `n`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Metis {
    vertices: u64,
    edges: u64,
    /// The numbers in a row before its first neighbour.
    skip: usize,
    /// The numbers for each neighbour: 2 if edges have weights.
    step: usize,
}

impl Metis {
    /// Reads the numbers of a first line, if they could be a header.
    pub fn parse(numbers: &[u64]) -> Option<Self> {
        let (vertices, edges, format, weights) = match *numbers {
            [vertices, edges] => (vertices, edges, 0, 1),
            [vertices, edges, format] => (vertices, edges, format, 1),
            [vertices, edges, format, weights] => (vertices, edges, format, weights),
            _ => return None,
        };
        let flags @ [size, vertex_weights, edge_weights] =
            [format / 100, format / 10 % 10, format % 10];
        flags.iter().all(|&flag| flag <= 1).then(|| Self {
            vertices,
            edges,
            skip: size.saturating_add(vertex_weights * weights) as usize,
            step: 1 + edge_weights as usize,
        })
    }
}

/// The least and the greatest of some numbers.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Span(u64, u64);

impl Default for Span {
    fn default() -> Self {
        Self(u64::MAX, 0)
    }
}

impl Span {
    fn add(&mut self, number: u64) {
        *self = self.join(Self(number, number));
    }

    fn join(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }

    fn width(self) -> u64 {
        self.1.saturating_sub(self.0)
    }
}

/// What the rows of a file have in common. Its sums wrap.
#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    /// Empty ones too, which METIS has for lone vertices.
    lines: u64,
    rows: u64,
    /// The fields in a row, without and with the empty cells at its end.
    fields: Span,
    cells: Span,
    has_fractions: bool,
    has_text: bool,
    led: LedRows,
    metis: MetisRows,
}

/// The rows, read as a vertex and then its neighbours.
#[derive(Default, Serialize, Deserialize)]
struct LedRows {
    vertices: Span,
    neighbours: Span,
    /// The sum of the vertices' hashes.
    vertex_hashes: u64,
    /// A sum that is 0 if each edge is listed at both ends.
    asymmetry: u64,
    has_loops: bool,
}

/// The rows, read as the body of a METIS file.
#[derive(Default, Serialize, Deserialize)]
struct MetisRows {
    neighbours: u64,
    /// The sum of each neighbour minus its line's number. It is 0 if each edge is listed at both ends.
    asymmetry: u64,
    has_misfits: bool,
}

impl Survey {
    /// Whether more rows can change the verdict.
    pub fn is_open(&self) -> bool {
        !self.has_text
    }

    pub fn add_empty_line(&mut self) {
        self.lines += 1;
    }

    pub fn add_text(&mut self) {
        self.has_text = true;
    }

    /// Notes that the next row has a number that cannot be an id, such as `0.5` or `-1`.
    pub fn add_fraction(&mut self) {
        self.has_fractions = true;
    }

    /// Adds a row of two or more numbers. Give `metis` for the rows after such a header.
    pub fn add_row(&mut self, numbers: &[u64], empty_cells: usize, metis: Option<Metis>) {
        self.rows += 1;
        self.fields.add(numbers.len() as u64);
        self.cells.add((numbers.len() + empty_cells) as u64);

        let (led, vertex) = (&mut self.led, numbers[0]);
        let hash = mix(vertex);
        led.vertices.add(vertex);
        led.vertex_hashes = led.vertex_hashes.wrapping_add(hash);
        for &neighbour in &numbers[1..] {
            let (there, back) = (mix(hash ^ neighbour), mix(mix(neighbour) ^ vertex));
            led.asymmetry = led.asymmetry.wrapping_add(there).wrapping_sub(back);
            led.neighbours.add(neighbour);
            led.has_loops |= neighbour == vertex;
        }

        let Some(Metis { vertices, skip, step, .. }) = metis else { return };
        let (body, listed) = (&mut self.metis, numbers.get(skip..));
        self.lines += 1;
        body.has_misfits |= listed.is_none_or(|listed| listed.len() % step != 0);
        for &neighbour in listed.unwrap_or_default().iter().step_by(step) {
            body.neighbours += 1;
            body.asymmetry = body.asymmetry.wrapping_add(neighbour).wrapping_sub(self.lines);
            body.has_misfits |= neighbour > vertices;
        }
    }

    /// Joins the survey of the rows that follow these.
    fn join(self, next: Self) -> Self {
        let shift = self.lines.wrapping_mul(next.metis.neighbours);
        let asymmetry = self.metis.asymmetry.wrapping_add(next.metis.asymmetry).wrapping_sub(shift);
        Self {
            lines: self.lines + next.lines,
            rows: self.rows + next.rows,
            fields: self.fields.join(next.fields),
            cells: self.cells.join(next.cells),
            has_fractions: self.has_fractions || next.has_fractions,
            has_text: self.has_text || next.has_text,
            led: LedRows {
                vertices: self.led.vertices.join(next.led.vertices),
                neighbours: self.led.neighbours.join(next.led.neighbours),
                vertex_hashes: self.led.vertex_hashes.wrapping_add(next.led.vertex_hashes),
                asymmetry: self.led.asymmetry.wrapping_add(next.led.asymmetry),
                has_loops: self.led.has_loops || next.led.has_loops,
            },
            metis: MetisRows {
                neighbours: self.metis.neighbours + next.metis.neighbours,
                asymmetry,
                has_misfits: self.metis.has_misfits || next.metis.has_misfits,
            },
        }
    }

    /// Collective. If the file looks like an adjacency list, says which kind and why.
    pub fn verdict(self, w: &Worker, metis: Option<Metis>) -> Outcome<Option<String>> {
        let all = w.all_reduce(self, Self::join)?;
        let Span(fewest, most) = all.fields;
        let are_ids = !all.has_fractions;
        let may_be_led = are_ids && !all.led.has_loops;
        Ok(Some(match metis {
            _ if all.has_text => return Ok(None),
            Some(metis @ Metis { vertices, edges, .. }) if all.fits(metis) => format!(
                "a METIS adjacency list: its first line counts {vertices} vertices and {edges} \
                 edges, and the other lines agree"
            ),
            _ if are_ids && all.cells.width() > 0 || most > 4 && most - fewest > 1 => format!(
                "an adjacency list, such as METIS: its lines have {fewest} to {most} numbers"
            ),
            _ if may_be_led && most > 2 && all.led.asymmetry == 0 => {
                "an adjacency list: each line's later numbers list its first one in turn".to_owned()
            }
            _ if may_be_led && most > 3 && all.has_one_row_for_each_id() => {
                "an adjacency list: each vertex has one line, and all numbers are vertices"
                    .to_owned()
            }
            _ => return Ok(None),
        }))
    }

    /// Some programs number the vertices from 0, or count each edge twice.
    fn fits(&self, Metis { vertices, edges, .. }: Metis) -> bool {
        let MetisRows { neighbours, asymmetry, has_misfits } = self.metis;
        !has_misfits
            && (self.rows - 1..=self.lines).contains(&vertices)
            && neighbours > 0
            && [edges, edges.saturating_mul(2)].contains(&neighbours)
            && [0, neighbours.wrapping_neg()].contains(&asymmetry)
    }

    fn has_one_row_for_each_id(&self) -> bool {
        let LedRows { vertices: ids @ Span(first, last), neighbours, vertex_hashes, .. } = self.led;
        ids.width() == self.rows - 1
            && ids.join(neighbours).width() == ids.width()
            && (first..=last).map(mix).fold(0, u64::wrapping_add) == vertex_hashes
    }
}
