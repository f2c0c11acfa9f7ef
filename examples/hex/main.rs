//! Plays Hex by distributed Monte-Carlo tree search: `mpirun -n 4 target/release/examples/hex`

mod board;
#[path = "../common/mod.rs"]
mod common;
mod search;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use board::{Board, LARGEST};
use clap::{Parser, value_parser};
use common::{Agreed, Outcome, Progress, random_for, say};
use rankwire::Worker;
use search::{Game, Verdict};

/// Plays a game of Hex against itself, plays a random player, or finds the best move in positions.
///
/// Run it as `mpirun -n RANKS hex`. X moves first and joins top and bottom. O joins left and right.
/// The workers' timing shapes the search, so two runs may differ.
#[derive(Parser)]
#[command(name = "hex")]
struct Options {
    /// Positions to search, each as its moves: a1,c3,b2. The empty board is "-"
    #[arg(conflicts_with = "games")]
    positions: Vec<String>,

    /// Play so many games against a random player, who starts every other one
    #[arg(long)]
    games: Option<u64>,

    /// The cells along a side of the board
    #[arg(long, default_value_t = 9, value_parser = value_parser!(u8).range(1..=LARGEST.into()))]
    size: u8,

    /// The playouts for each move
    #[arg(long, default_value_t = 200_000, value_parser = value_parser!(u32).range(1..))]
    playouts: u32,

    /// Chooses the playouts, and the random player's moves
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// Searches, and keeps the figures.
struct Engine<'a> {
    w: &'a Worker,
    options: &'a Options,
    searches: u64,
    playouts: u64,
    time: Duration,
}

fn main() -> ExitCode {
    let options = Options::parse();
    common::run("hex", |w| {
        let mut engine =
            Engine { w, options: &options, searches: 0, playouts: 0, time: Duration::ZERO };
        match options.games {
            Some(games) => engine.play_random_player(games)?,
            None if options.positions.is_empty() => engine.play_itself()?,
            None => engine.analyse()?,
        }
        let (playouts, seconds) = (engine.playouts, engine.time.as_secs_f64());
        let rate = playouts as f64 / seconds.max(1e-9);
        say(w, format_args!("checked; {rate:.3e} playouts/s for {seconds:.3} s"))
    })
}

impl Engine<'_> {
    fn search(&mut self, board: &Board) -> Outcome<Verdict<u8>> {
        let seed = random_for(!self.options.seed, self.searches).u64(..);
        let start = Instant::now();
        let verdict = search::search(self.w, board, self.options.playouts, seed)?;
        self.time += start.elapsed();
        self.searches += 1;
        self.playouts += verdict.playouts;
        Ok(verdict)
    }

    /// Searches, prints the move, and makes it.
    fn announce(&mut self, board: &Board) -> Outcome<Board> {
        let Verdict { best, chance, proof, .. } = self.search(board)?;
        let outlook = match proof {
            Some(true) => "a forced win".to_owned(),
            Some(false) => "a forced loss".to_owned(),
            None => format!("{:.0}% of playouts won", 100.0 * chance),
        };
        let player = Board::player(board.mover());
        say(self.w, format_args!("{player} plays {}: {outlook}", board.name(best)))?;
        Ok(board.after(best))
    }

    fn analyse(&mut self) -> Outcome {
        let parse = |moves: &String| Board::parse(self.options.size, moves).map_err(Agreed);
        for board in self.options.positions.iter().map(parse).collect::<Result<Vec<_>, _>>()? {
            let board = self.announce(&board)?;
            say(self.w, board)?;
        }
        Ok(())
    }

    fn play_itself(&mut self) -> Outcome {
        let mut board = Board::new(self.options.size);
        while !board.is_lost() {
            board = self.announce(&board)?;
        }
        say(self.w, format_args!("{board}\n{} wins", Board::player(1 - board.mover())))
    }

    fn play_random_player(&mut self, games: u64) -> Outcome {
        let mut progress = Progress::new(self.w, "playing", games);
        let (mut won, mut board) = (0, Board::new(self.options.size));
        for game in 0..games {
            let (side, mut random) = (game as usize % 2, random_for(self.options.seed, game));
            board = Board::new(self.options.size);
            while !board.is_lost() {
                board = board.after(match board.mover() == side {
                    true => self.search(&board)?.best,
                    false => random.choice(board.moves()).expect("a full board has a winner"),
                });
            }
            won += u64::from(board.mover() != side);
            progress.set(game + 1);
        }
        drop(progress);
        say(self.w, format_args!("{board}\nwon {won} of {games} games against a random player"))
    }
}
