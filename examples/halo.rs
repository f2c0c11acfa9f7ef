//! A 2-D heat stencil, whose workers put their edges into their neighbours' memory:
//! `mpirun -n 4 target/release/examples/halo [SIDE [STEPS]]`

use std::ops::Range;
use std::process::ExitCode;

use rankwire::{BoxError, Config, Worker};

const USAGE: &str = "Usage: mpirun -n RANKS halo [SIDE [STEPS]]   (default 512 and 200)";

/// A rectangle of the grid, with a border of one cell that holds its neighbours' edges.
struct Tile {
    rows: Range<usize>,
    columns: Range<usize>,
    cells: Vec<f64>,
}

impl Tile {
    fn new(rows: Range<usize>, columns: Range<usize>) -> Self {
        let mut tile =
            Self { cells: vec![0.0; (rows.len() + 2) * (columns.len() + 2)], rows, columns };
        for (at, row, column) in tile.inner().collect::<Vec<_>>() {
            tile.cells[at] = ((row * 31 + column * 17) % 101) as f64;
        }
        tile
    }

    fn width(&self) -> usize {
        self.columns.len() + 2
    }

    /// The index of each cell inside the border, with its row and column in the whole grid.
    fn inner(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let cells_of = move |(i, row)| {
            (i * self.width() + 1..)
                .zip(self.columns.clone())
                .map(move |(at, column)| (at, row, column))
        };
        (1..).zip(self.rows.clone()).flat_map(cells_of)
    }

    /// The indices along a side (north, south, west, east): of the border, or at depth 1 of the edge.
    fn side(&self, side: usize, depth: usize) -> impl Iterator<Item = usize> + use<> {
        let (width, height, columns) = (self.width(), self.rows.len(), self.columns.len());
        let (first, stride, len) = match side {
            0 => (depth * width + 1, 1, columns),
            1 => ((height + 1 - depth) * width + 1, 1, columns),
            2 => (width + depth, width, height),
            _ => (2 * width - 1 - depth, width, height),
        };
        (first..).step_by(stride).take(len)
    }

    fn relax(&mut self) {
        let (old, width) = (&self.cells, self.width());
        let mut new = old.clone();
        self.inner().for_each(|(at, ..)| {
            new[at] = (old[at - width] + old[at + width] + old[at - 1] + old[at + 1]) / 4.0
        });
        self.cells = new;
    }
}

fn simulate(w: &Worker, size: usize, steps: usize) -> Result<(), BoxError> {
    let high = (1..=w.size().isqrt()).rfind(|&high| w.size().is_multiple_of(high)).unwrap_or(1);
    let wide = w.size() / high;
    if size < wide {
        return Err(format!("a side of {size} is too small for {high} x {wide} workers").into());
    }
    let (row, column) = (w.id() / wide, w.id() % wide);
    let share = |nth: usize, of: usize| nth * size / of..(nth + 1) * size / of;
    let mut tile = Tile::new(share(row, high), share(column, wide));
    let neighbours = [
        (row > 0).then(|| w.id() - wide),
        (row + 1 < high).then(|| w.id() + wide),
        (column > 0).then(|| w.id() - 1),
        (column + 1 < wide).then(|| w.id() + 1),
    ];
    let neighbours = || (0..4).zip(neighbours).filter_map(|(side, id)| Some((side, id?)));

    // A neighbour may be one step ahead, so even and odd steps have a slot each for every side.
    let slot = |step: usize, side: usize| step % 2 * 4 + side;
    let halos = w.expose(w.buffer::<f64>(8 * size)?)?;
    let regions = w.all_gather(halos.region())?;
    let arrived = w.state([false; 8])?;

    for step in 0..steps {
        let puts = w.countdown();
        for (side, id) in neighbours() {
            let edge: Vec<_> = tile.side(side, 1).map(|at| tile.cells[at]).collect();
            let facing = slot(step, side ^ 1);
            let announce = |w: &Worker, (arrived, slot): (rankwire::State<[bool; 8]>, usize)| {
                arrived.with(w, |arrived| arrived[slot] = true)
            };
            puts.add(regions[id].put_and_call(
                w,
                facing * size,
                &edge,
                announce,
                (arrived, facing),
            ));
        }
        for (side, _) in neighbours() {
            w.wait_until(|| {
                arrived.with(w, |arrived| std::mem::take(&mut arrived[slot(step, side)]))
            })?;
            let mut halo = vec![0.0; size];
            halos.read(slot(step, side) * size, &mut halo)?;
            tile.side(side, 0).zip(halo).for_each(|(at, value)| tile.cells[at] = value);
        }
        tile.relax();
        puts.finished().wait()?;
    }

    let mut whole = Tile::new(0..size, 0..size);
    (0..steps).for_each(|_| whole.relax());
    let differs = |&(at, row, column): &_| {
        tile.cells[at] != whole.cells[(row + 1) * whole.width() + column + 1]
    };
    match w.all_reduce(tile.inner().filter(differs).count(), |a, b| a + b)? {
        0 if w.id() == 0 => println!(
            "{size} x {size} cells on {high} x {wide} workers, {steps} steps: equal to a sequential run"
        ),
        0 => {}
        wrong => return Err(format!("{wrong} cells differ from a sequential run").into()),
    }
    Ok(())
}

fn main() -> ExitCode {
    let (size, steps) = match std::env::args()
        .skip(1)
        .map(|number| number.parse())
        .collect::<Result<Vec<usize>, _>>()
        .as_deref()
    {
        Ok([]) => (512, 200),
        Ok(&[size]) => (size, 200),
        Ok(&[size, steps]) => (size, steps),
        _ if std::env::args().any(|argument| argument == "--help") => {
            println!("{USAGE}");
            return ExitCode::SUCCESS;
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    match rankwire::run(Config::new(), |w| simulate(w, size, steps)) {
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("halo: {error}");
            ExitCode::FAILURE
        }
    }
}
