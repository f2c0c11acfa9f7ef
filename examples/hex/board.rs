//! The rules of Hex, without the swap rule. X moves first and joins top and bottom, O left and right.

use std::fmt;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::search::Game;

/// The largest board whose cells fit in a `u128`.
pub const LARGEST: u8 = 11;

/// The cells of the first column, for each size of board.
const LEFT: [u128; LARGEST as usize + 1] = {
    let (mut left, mut size) = ([0; LARGEST as usize + 1], 1);
    while size < left.len() {
        left[size] = ((1 << (size * size)) - 1) / ((1 << size) - 1);
        size += 1;
    }
    left
};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Board {
    size: u8,
    /// Of X and O, with the bit `row * size + column` for each.
    stones: [u128; 2],
    /// 0 for X, and 1 for O.
    mover: u8,
}

impl Board {
    pub fn new(size: u8) -> Self {
        Self { size, stones: [0; 2], mover: 0 }
    }

    /// The position after some moves, such as `a1,c3`.
    pub fn parse(size: u8, moves: &str) -> Result<Self, String> {
        let mut board = Self::new(size);
        for name in moves.split([',', ' ']).filter(|name| !name.is_empty() && *name != "-") {
            let is_named = |&cell: &u8| board.name(cell).eq_ignore_ascii_case(name);
            let last = board.name(size * size - 1);
            let refusal = || format!("{name} in {moves:?} is no empty cell from a1 to {last}");
            board = board.after(board.moves().into_iter().find(is_named).ok_or_else(refusal)?);
            if board.is_lost() {
                return Err(format!("the game {moves:?} is over after {name}"));
            }
        }
        Ok(board)
    }

    pub fn name(&self, cell: u8) -> String {
        format!("{}{}", char::from(b'a' + cell % self.size), cell / self.size + 1)
    }

    pub fn mover(&self) -> usize {
        self.mover.into()
    }

    pub fn player(player: usize) -> char {
        ['X', 'O'][player]
    }

    fn empty(&self) -> u128 {
        ((1 << (self.size * self.size)) - 1) & !(self.stones[0] | self.stones[1])
    }

    /// Whether these stones join the two sides of `player`.
    fn joins(&self, player: usize, stones: u128) -> bool {
        let size = self.size;
        let (top, left) = ((1 << size) - 1, LEFT[usize::from(size)]);
        let (bottom, right) = (top << (size * (size - 1)), left << (size - 1));
        let (start, goal) = [(top, bottom), (left, right)][player];
        let mut reached = stones & start;
        loop {
            let (east, west) = ((reached & !right) << 1, (reached & !left) >> 1);
            let next = reached | east | west | (reached | east) >> size | (reached | west) << size;
            if next & stones == reached {
                return reached & goal != 0;
            }
            reached = next & stones;
        }
    }

    /// Puts the empty cells at the start of `cells`, and returns their number.
    fn list_empty(&self, cells: &mut [u8; 128]) -> usize {
        let (empty, mut len) = (self.empty(), 0);
        for (first, mut bits) in [(0, empty as u64), (64, (empty >> 64) as u64)] {
            while bits != 0 {
                cells[len] = first + bits.trailing_zeros() as u8;
                (bits, len) = (bits & (bits - 1), len + 1);
            }
        }
        len
    }
}

impl Game for Board {
    type Move = u8;

    fn is_lost(&self) -> bool {
        self.joins(1 - self.mover(), self.stones[1 - self.mover()])
    }

    fn moves(&self) -> Vec<u8> {
        let mut cells = [0; 128];
        let len = self.list_empty(&mut cells);
        cells[..len].to_vec()
    }

    fn after(&self, cell: u8) -> Self {
        let mut stones = self.stones;
        stones[self.mover()] |= 1 << cell;
        Self { stones, mover: 1 - self.mover, ..*self }
    }

    /// Further stones never change the winner, and a full board has exactly one. So it is enough to
    /// give the player to move half of the empty cells.
    fn play_out(&self, random: &mut Rng) -> bool {
        let (mut cells, mut stones) = ([0; 128], self.stones[self.mover()]);
        let len = self.list_empty(&mut cells);
        for last in (len / 2..len).rev() {
            let pick = random.usize(..=last);
            stones |= 1 << cells[pick];
            cells[pick] = cells[last];
        }
        self.joins(self.mover(), stones)
    }
}

impl fmt::Display for Board {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("  ")?;
        (0..self.size).try_for_each(|column| write!(f, " {}", char::from(b'a' + column)))?;
        for row in 0..self.size {
            write!(f, "\n{:width$}", row + 1, width = usize::from(row) + 2)?;
            for cell in row * self.size..(row + 1) * self.size {
                let owner = self.stones.iter().position(|stones| stones >> cell & 1 == 1);
                write!(f, " {}", owner.map_or('.', Self::player))?;
            }
        }
        Ok(())
    }
}
