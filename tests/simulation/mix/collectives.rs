//! Collectives of the whole job and of teams, entered while other operations are under way.

use fastrand::Rng;
use rankwire::{Result, Team, Worker};

use super::phase::{Phase, payload, payload_len};

/// A length at which a broadcast has several pieces.
const LARGE_BROADCAST: usize = 256 << 10;

/// Enters one collective, in half of the cases after splitting into teams.
pub fn step(phase: &mut Phase) -> Result<()> {
    let (w, ledger, rng) = (phase.w, phase.ledger, &mut phase.common.fork());
    let (mut team, mut members) = (None::<Team>, (0..w.size()).collect::<Vec<_>>());
    for _ in 0..[0, 0, 0, 1, 1, 2][rng.usize(..6)] {
        let colors = rng.usize(1..=3);
        let choices: Vec<_> =
            (0..w.size()).map(|_| (rng.usize(..colors), rng.usize(..4))).collect();
        let (color, key) = choices[w.id()];
        let part = match &team {
            None => ledger.collective(w, || w.split(color, key))?,
            // The index in the parent breaks ties here, so that no two keys are equal.
            Some(team) => team.split(w, color, key * w.size() + team.index())?,
        };
        members.retain(|&id| choices[id].0 == color);
        members.sort_by_key(|&id| choices[id].1);
        assert_eq!((0..part.size()).map(|index| part.member(index)).collect::<Vec<_>>(), members);
        assert_eq!(part.member(part.index()), w.id());
        team = Some(part);
    }
    let mut enter = || enter(w, team.as_ref(), &members, rng);
    if members.len() == w.size() { ledger.collective(w, enter) } else { enter() }
}

/// Enters a random collective of `team`, or of the whole job, and checks its result.
fn enter(w: &Worker, team: Option<&Team>, members: &[usize], rng: &mut Rng) -> Result<()> {
    macro_rules! collective {
        ($method:ident($($argument:expr),*)) => {
            match team {
                Some(team) => team.$method(w, $($argument),*)?,
                None => w.$method($($argument),*)?,
            }
        };
    }
    // Joining is not commutative, so it shows the order in which values are combined.
    fn join(a: Vec<u8>, b: Vec<u8>) -> Vec<u8> {
        [a, b].concat()
    }

    let (size, index) = (members.len(), members.iter().position(|&id| id == w.id()).unwrap());
    let values: Vec<_> = members.iter().map(|_| payload(rng.u64(..), payload_len(rng))).collect();
    let (root, own) = (rng.usize(..size), values[index].clone());
    let is_root = index == root;
    let (name, is_right) = match rng.u8(0..11) {
        0 => ("all_reduce", collective!(all_reduce(own, join)) == values.concat()),
        1 => ("reduce", collective!(reduce(root, own, join)) == is_root.then(|| values.concat())),
        2 => ("scan", collective!(scan(own, join)) == values[..=index].concat()),
        3 => {
            let expected = (index > 0).then(|| values[..index].concat());
            ("exclusive_scan", collective!(exclusive_scan(own, join)) == expected)
        }
        4 => ("gather", collective!(gather(root, own)) == is_root.then_some(values)),
        5 => ("all_gather", collective!(all_gather(own)) == values),
        6 => ("scatter", collective!(scatter(root, is_root.then_some(values))) == own),
        7 => {
            let piece = |from: usize, to: usize| {
                payload((from * size + to) as u64, values[(from + to) % size].len() / size)
            };
            let received = collective!(all_to_all((0..size).map(|to| piece(index, to)).collect()));
            ("all_to_all", received.into_iter().eq((0..size).map(|from| piece(from, index))))
        }
        8 => {
            // Each item is an affine map modulo 256. Composing them is not commutative either.
            let compose = |[a, b]: [u8; 2], [c, d]: [u8; 2]| {
                [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
            };
            let len = values[0].len() / 2;
            let mut slices: Vec<Vec<_>> = (0..size)
                .map(|_| (0..len).map(|_| [rng.u8(..) | 1, rng.u8(..)]).collect())
                .collect();
            let expected: Vec<_> = (0..len)
                .flat_map(|i| slices.iter().map(|slice| slice[i]).reduce(compose))
                .collect();
            collective!(all_reduce_slice(&mut slices[index], compose));
            ("all_reduce_slice", slices[index] == expected)
        }
        9 if team.is_some() => return team.unwrap().sync(w),
        _ => {
            let extra = if rng.u8(0..10) == 0 { LARGE_BROADCAST } else { 0 };
            let value = payload(rng.u64(..), values[root].len() + extra);
            ("broadcast", collective!(broadcast(root, is_root.then(|| value.clone()))) == value)
        }
    };
    assert!(is_right, "{name} among {members:?} with root {root} gave a wrong result");
    Ok(())
}
