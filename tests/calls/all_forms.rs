//! Every form of the collectives on arrays, against sequential results. The simulation's tests use it too.

use rankwire::{Reply, Team, Worker};

use crate::common::Outcome;

/// A map x -> ax + b. Composing maps is associative and not commutative, so it shows a wrong order.
/// Its size divides no power of two.
type Map = [u32; 3];

fn compose([a, b, count]: Map, [c, d, more]: Map) -> Map {
    [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d), count + more]
}

fn map(member: usize, at: usize) -> Map {
    [(2 * (member + at) + 3) as u32, (member * 1000 + at) as u32, 1]
}

fn maps(member: usize, start: usize, len: usize) -> Vec<Map> {
    (start..start + len).map(|at| map(member, at)).collect()
}

fn blank(len: usize) -> Vec<Map> {
    vec![[7; 3]; len]
}

/// A check that runs later, so that many nonblocking collectives are under way at once.
type Check = Box<dyn FnOnce() -> Outcome>;

fn expect<R: 'static, T: PartialEq + 'static>(
    name: &'static str,
    reply: Reply<R>,
    output: fn(R) -> T,
    expected: T,
) -> Check {
    Box::new(move || {
        assert!(output(reply.wait()?) == expected, "the nonblocking {name} is wrong");
        Ok(())
    })
}

/// Runs each form on slices, blocking and not, with parts of about `len` items.
pub fn on_slices(w: &Worker, team: &Team, root: usize, len: usize) -> Outcome {
    let (size, me, later) = (team.size(), team.index(), team.nonblocking(w));
    let mut checks = Vec::new();
    // Each takes the arrays and counts that both forms get, and what the output must then hold.
    macro_rules! in_place {
        ($name:ident($($root:ident)?; $values:expr $(, $f:ident)?) == $expected:expr) => {{
            let (mut values, expected) = ($values, $expected);
            let reply = later.$name($($root,)? values.clone() $(, $f)?);
            team.$name(w, $($root,)? &mut values $(, $f)?)?;
            assert!(values == expected, "{} is wrong", stringify!($name));
            checks.push(expect(stringify!($name), reply, |values| values, expected));
        }};
    }
    macro_rules! into_output {
        ($name:ident($($root:ident)?; $input:expr $(, $before:ident)?; $($after:ident)?; $($f:ident)?) == $expected:expr) => {{
            let (input, expected): (Vec<Map>, Vec<Map>) = ($input, $expected);
            let mut output = blank(expected.len());
            let reply = later.$name(
                $($root,)? input.clone(), $($before.clone(),)? output.clone() $(, $after.clone())? $(, $f)?
            );
            team.$name(w, $($root,)? &input, $(&$before,)? &mut output $(, &$after)? $(, $f)?)?;
            assert!(output == expected, "{} is wrong", stringify!($name));
            checks.push(expect(stringify!($name), reply, |(_, output)| output, expected));
        }};
    }
    let composed = |start: usize, len: usize| {
        let at = |at| (0..size).map(|member| map(member, at)).reduce(compose).unwrap();
        Vec::from_iter((start..start + len).map(at))
    };
    let at_root = |maps: Vec<Map>| if me == root { maps } else { Vec::new() };
    let joined = |part: &dyn Fn(usize) -> Vec<Map>| (0..size).flat_map(part).collect::<Vec<_>>();

    let whole = 3 * len;
    in_place!(all_reduce_slice(; maps(me, 0, whole), compose) == composed(0, whole));
    let reduced = if me == root { composed(0, whole) } else { maps(me, 0, whole) };
    in_place!(reduce_slice(root; maps(me, 0, whole), compose) == reduced);
    in_place!(broadcast_slice(root; maps(me, 0, whole)) == maps(root, 0, whole));

    let (all, gathered) = (maps(me, 0, size * len), joined(&|from| maps(from, 0, len)));
    into_output!(reduce_scatter_slice(; all.clone();; compose) == composed(me * len, len));
    into_output!(gather_slice(root; maps(me, 0, len);;) == at_root(gathered.clone()));
    into_output!(all_gather_slice(; maps(me, 0, len);;) == gathered);
    into_output!(scatter_slice(root; at_root(all.clone());;) == maps(root, me * len, len));
    into_output!(all_to_all_slice(; all;;) == joined(&|from| maps(from, me * len, len)));

    // Empty, small and large parts meet in one collective.
    let count =
        |from: usize, to: usize| [2 * len, 0, len.min(5), len + 1][(from + 3 * to + root) % 4];
    let start = |from, to| (0..to).map(|before| count(from, before)).sum::<usize>();
    let counts = Vec::from_iter((0..size).map(|member| count(0, member)));
    let roots = if me == root { counts.clone() } else { Vec::new() };
    let (all, own) = (maps(me, 0, start(0, size)), counts[me]);
    let (part, gathered) =
        (composed(start(0, me), own), joined(&|from| maps(from, 0, counts[from])));
    into_output!(reduce_scatter_uneven(; all.clone(), counts;; compose) == part);
    into_output!(gather_uneven(root; maps(me, 0, own); roots;) == at_root(gathered.clone()));
    into_output!(all_gather_uneven(; maps(me, 0, own); counts;) == gathered);
    into_output!(scatter_uneven(root; at_root(all), roots;;) == maps(root, start(0, me), own));
    let sent = Vec::from_iter((0..size).map(|to| count(me, to)));
    let got = Vec::from_iter((0..size).map(|from| count(from, me)));
    let exchanged = joined(&|from| maps(from, start(from, me), count(from, me)));
    into_output!(all_to_all_uneven(; maps(me, 0, start(me, size)), sent; got;) == exchanged);

    checks.into_iter().rev().try_for_each(|check| check())?;
    sums_of_floats_have_the_bits_of_all_reduce(w, team, whole)
}

fn sums_of_floats_have_the_bits_of_all_reduce(w: &Worker, team: &Team, len: usize) -> Outcome {
    let mut random = fastrand::Rng::with_seed(team.index() as u64).fork();
    let floats =
        Vec::from_iter((0..len).map(|_| (random.f64() - 0.5) * 10f64.powi(random.i32(0..9))));
    let add_all = |a: Vec<f64>, b: Vec<f64>| a.iter().zip(b).map(|(a, b)| a + b).collect();
    let (expected, add) = (team.all_reduce(w, floats.clone(), add_all)?, |a: f64, b| a + b);
    let (mut all, mut at_root) = (floats.clone(), floats.clone());
    let mut part = vec![0.0; len / team.size()];
    team.all_reduce_slice(w, &mut all, add)?;
    team.reduce_slice(w, 0, &mut at_root, add)?;
    team.reduce_scatter_slice(w, &floats[..part.len() * team.size()], &mut part, add)?;
    assert!(all == expected && (team.index() > 0 || at_root == expected));
    assert!(part == expected[team.index() * part.len()..][..part.len()]);
    Ok(())
}

/// Runs each form that moves values, blocking and not, on vectors of about `len` numbers and on strings.
pub fn on_values(w: &Worker, team: &Team, root: usize, len: usize) -> Outcome {
    let len_of = |from: usize, to: usize| [len, 0, 3, 2 * len][(from + 3 * to + root) % 4];
    let numbers = |from, to| {
        Vec::from_iter((0..len_of(from, to)).map(|at| (at ^ from << 20 ^ to << 40) as u64))
    };
    move_values(w, team, root, numbers)?;
    move_values(w, team, root, |from, to| format!("{from} to {to};").repeat(len_of(from, to)))?;

    let (later, me, join) = (team.nonblocking(w), team.index(), |a: String, b: String| a + &b);
    let (word, before) =
        (format!("<{me}>"), |end| String::from_iter((0..end).map(|at| format!("<{at}>"))));
    let all = before(team.size());
    let checks = [
        expect("all_reduce", later.all_reduce(word.clone(), join), |all| all, all.clone()),
        expect(
            "reduce",
            later.reduce(root, word.clone(), join),
            |all| all,
            (me == root).then_some(all),
        ),
        expect("scan", later.scan(word.clone(), join), |all| all, before(me + 1)),
        expect(
            "exclusive_scan",
            later.exclusive_scan(word, join),
            |all| all,
            (me > 0).then(|| before(me)),
        ),
        expect("sync", later.sync(), |()| (), ()),
    ];
    checks.into_iter().try_for_each(|check| check())
}

fn move_values<T: rankwire::Wire + Clone + PartialEq + Send>(
    w: &Worker,
    team: &Team,
    root: usize,
    value: impl Fn(usize, usize) -> T,
) -> Outcome {
    let (size, me, later) = (team.size(), team.index(), team.nonblocking(w));
    let mut checks = Vec::new();
    macro_rules! both {
        ($name:ident($($argument:expr),*) == $expected:expr) => {{
            let (reply, expected) = (later.$name($($argument),*), $expected);
            assert!(team.$name(w, $($argument),*)? == expected, "{} is wrong", stringify!($name));
            checks.push(expect(stringify!($name), reply, |result| result, expected));
        }};
    }
    let for_each = || Vec::from_iter((0..size).map(|to| value(me, to)));
    let from_each = |to| Vec::from_iter((0..size).map(|from| value(from, to)));
    both!(broadcast(root, Some(value(me, root))) == value(root, root));
    both!(gather(root, value(me, 0)) == (me == root).then(|| from_each(0)));
    both!(all_gather(value(me, 1)) == from_each(1));
    both!(scatter(root, (me == root).then(for_each)) == value(root, me));
    both!(all_to_all(for_each()) == from_each(me));
    checks.into_iter().try_for_each(|check| check())
}

/// Returns a team of `members` of the workers, in a shuffled order, or of the rest.
pub fn shuffled_team(w: &Worker, members: usize) -> rankwire::Result<Team> {
    let mut ids = Vec::from_iter(0..w.size());
    fastrand::Rng::with_seed(members as u64).shuffle(&mut ids);
    let place = ids.iter().position(|&id| id == w.id()).unwrap();
    w.split(usize::from(place < members), place)
}
