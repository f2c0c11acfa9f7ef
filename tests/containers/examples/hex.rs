//! `hex`, beside a sequential solver with rules of its own.

use std::collections::HashMap;

use fastrand::Rng;

use super::{ONE_RANK, SHAPES, Shape};

/// The cells row by row, as `hex` prints them.
type Cells = Vec<char>;

fn has_won(cells: &Cells, player: char) -> bool {
    let size = cells.len().isqrt() as isize;
    let along = |(row, column)| if player == 'X' { row } else { column };
    let all = (0..size).flat_map(|row| (0..size).map(move |column| (row, column)));
    let own = all.filter(|(row, column)| cells[(row * size + column) as usize] == player);
    let (mut open, mut others): (Vec<_>, Vec<_>) = own.partition(|&place| along(place) == 0);
    while let Some((row, column)) = open.pop() {
        if along((row, column)) == size - 1 {
            return true;
        }
        let steps = [(0, 1), (0, -1), (1, 0), (-1, 0), (1, -1), (-1, 1)];
        open.extend(others.extract_if(.., |&mut (r, c)| steps.contains(&(r - row, c - column))));
    }
    false
}

fn mover(cells: &Cells) -> char {
    ['X', 'O'][cells.iter().filter(|&&cell| cell != '.').count() % 2]
}

fn empty(cells: &Cells) -> Vec<usize> {
    (0..cells.len()).filter(|&at| cells[at] == '.').collect()
}

fn is_winning(cells: &Cells, at: usize, known: &mut HashMap<Cells, bool>) -> bool {
    let mut after = cells.clone();
    after[at] = mover(cells);
    if let Some(&wins) = known.get(&after) {
        return wins;
    }
    let wins = has_won(&after, mover(cells))
        || !empty(&after).into_iter().any(|answer| is_winning(&after, answer, known));
    known.insert(after, wins);
    wins
}

/// Takes positions that have a forced win, which at most a third of their moves keep.
pub fn assert_finds_forced_wins(shape: Shape, size: usize, stones: usize, count: usize) {
    let name = |at: usize| format!("{}{}", char::from(b'a' + (at % size) as u8), at / size + 1);
    let (mut random, mut known) = (Rng::with_seed(shape.0 as u64), HashMap::new());
    let (mut arguments, mut answers) = (vec![format!("--size={size}")], Vec::new());
    while answers.len() < count {
        let (mut cells, mut moves) = (vec!['.'; size * size], Vec::new());
        for _ in 0..stones {
            let at = random.choice(empty(&cells)).unwrap();
            cells[at] = mover(&cells);
            moves.push(name(at));
        }
        let mut wins = empty(&cells);
        wins.retain(|&at| is_winning(&cells, at, &mut known));
        let is_over = has_won(&cells, 'X') || has_won(&cells, 'O');
        if !is_over && (1..=empty(&cells).len() / 3).contains(&wins.len()) {
            let line = |&at: &usize| format!("{} plays {}: a forced win", mover(&cells), name(at));
            answers.push(wins.iter().map(line).collect::<Vec<_>>());
            arguments.push(moves.join(","));
        }
    }
    arguments.push("--playouts=10000000".to_owned());
    let answer = shape.answer("hex", &arguments.iter().map(String::as_str).collect::<Vec<_>>());
    let played: Vec<_> = answer.lines().filter(|line| line.contains(" plays ")).collect();
    assert_eq!(played.len(), count, "{answer}");
    for (played, right) in played.into_iter().zip(answers) {
        assert!(right.iter().any(|line| line == played), "{played:?} is none of {right:?}");
    }
}

#[test]
fn finds_forced_wins() {
    assert_finds_forced_wins(ONE_RANK, 3, 1, 3);
    assert_finds_forced_wins(Shape(1, 1), 5, 16, 4);
    SHAPES.into_iter().for_each(|shape| assert_finds_forced_wins(shape, 4, 7, 6));
    let answer = ONE_RANK.answer("hex", &["--size=3", "b2"]);
    assert!(answer.lines().next().unwrap().ends_with("a forced loss"), "{answer}");
}

#[test]
fn beats_a_random_player() {
    let answer = Shape(2, 2).answer("hex", &["--size=6", "--games=100", "--playouts=2000"]);
    let words: Vec<_> = answer.lines().last().unwrap().split(' ').collect();
    assert!(matches!(words[..], ["won", _, "of", "100", ..]), "{answer}");
    assert!(words[1].parse::<u32>().unwrap() >= 95, "{answer}");
}

#[test]
fn plays_itself_until_one_side_is_joined() {
    for size in [1, 2, 11] {
        let answer = Shape(1, 2).answer("hex", &[&format!("--size={size}"), "--playouts=500"]);
        let lines: Vec<_> = answer.lines().collect();
        let (last, rows) = lines[lines.len() - size - 1..].split_last().unwrap();
        let mut cells: Cells = rows.concat().chars().filter(|&cell| "XO.".contains(cell)).collect();
        let winner = last.strip_suffix(" wins").unwrap().parse().unwrap();
        assert!(cells.len() == size * size && has_won(&cells, winner), "{answer}");

        let last_move = lines[lines.len() - size - 3].split([' ', ':']).nth(2).unwrap();
        let (column, row) =
            (last_move.as_bytes()[0] - b'a', last_move[1..].parse::<usize>().unwrap());
        cells[(row - 1) * size + usize::from(column)] = '.';
        assert!(!has_won(&cells, 'X') && !has_won(&cells, 'O'), "{answer}");
    }
}

#[test]
fn refuses_a_position_that_cannot_be_searched() {
    ONE_RANK.assert_refuses("hex", &["--size=3", "a1,A1"], "A1 in \"a1,A1\" is no empty cell");
    ONE_RANK.assert_refuses("hex", &["--size=2", "a1,b1,a2"], "is over after a2");
}
