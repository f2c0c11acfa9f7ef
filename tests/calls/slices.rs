//! Collectives on arrays: their results, errors, traffic and memory.

use std::time::Duration;

use rankwire::{ErrorKind, State, View, Worker};

use crate::all_forms::{on_slices, on_values, shuffled_team};
use crate::common::suite::{far, scaled};
use crate::common::{Outcome, assert_error, status_field};

crate::cases![
    every_form_among_all_workers,
    odd_items,
    calls_that_keep_a_lane_full_do_not_starve_its_pieces,
    lengths_that_do_not_fit_are_everyones_error,
    bad_counts_are_everyones_error,
];

// It needs 18 workers.
crate::cases![FOR_EIGHTEEN: every_form_in_teams_of_one_to_seventeen];

crate::cases![TRAFFIC: each_member_sends_no_more_than_it_must];

#[cfg_attr(not(feature = "mpi"), expect(dead_code))]
crate::cases![RESIDENT: scratch_memory_does_not_grow_with_the_array];

#[cfg_attr(not(feature = "mpi"), expect(dead_code))]
crate::cases![GIGABYTES: arrays_over_two_gibibytes];

fn every_form_among_all_workers(w: &Worker) -> Outcome {
    let (all, root) = (w.split(0, w.id())?, w.size() - 2);
    for len in [scaled(20_000, 2600), 0, 1].into_iter().take(scaled(3, 1)) {
        on_slices(w, &all, root, len)?;
        on_values(w, &all, root, len * 3 / 2)?;
    }
    Ok(())
}

fn every_form_in_teams_of_one_to_seventeen(w: &Worker) -> Outcome {
    assert_eq!(w.size(), 18);
    // The rest form a team too. The lab has time for teams of 1, 5, 9, 13 and 17.
    for members in (1..=9).step_by(scaled(1, 4)) {
        let team = shuffled_team(w, members)?;
        // Twice this is a large part in any team, but for one of two.
        let len = 5200 / team.size() + 1;
        on_slices(w, &team, team.size() / 2, len)?;
        on_values(w, &team, team.size() / 3, len * 3 / 2)?;
    }
    Ok(())
}

/// Items with no size, and items that are larger than a packet and aligned further than one.
fn odd_items(w: &Worker) -> Outcome {
    #[derive(Clone, Copy, rankwire::bytemuck::Pod, rankwire::bytemuck::Zeroable)]
    #[bytemuck(crate = "rankwire::bytemuck")]
    #[repr(C, align(128))]
    struct Tile([u64; 8400]);

    w.all_reduce_slice(&mut [(); 5], |(), ()| ())?;
    w.reduce_scatter_slice(&vec![(); 2 * w.size()], &mut [(); 2], |(), ()| ())?;
    w.all_gather_uneven(&[(); 2], &mut vec![(); 2 * w.size()], &vec![2; w.size()])?;
    let mut tiles = vec![Tile([w.id() as u64; _]); 2];
    w.all_reduce_slice(&mut tiles, |a, b| Tile(std::array::from_fn(|at| a.0[at].max(b.0[at]))))?;
    assert!(tiles.iter().flat_map(|tile| tile.0).all(|max| max == w.size() as u64 - 1));
    Ok(())
}

/// More calls than the lanes hold go back and forth, until the collective has ended.
fn calls_that_keep_a_lane_full_do_not_starve_its_pieces(w: &Worker) -> Outcome {
    fn bounce(w: &Worker, has_ended: &mut bool, (own, load): (State<bool>, &[u8])) {
        if !*has_ended {
            own.send(w, w.caller(), bounce, View(own, load));
        }
    }
    let (has_ended, mut values) = (w.state(false)?, vec![1u32; scaled(50_000, 10_000)]);
    has_ended.with(w, |_| {
        for _ in 0..scaled(800, 20) {
            has_ended.send(w, far(w), bounce, View(has_ended, &[0u8; 1000][..]));
        }
    });
    w.all_reduce_slice(&mut values, |a, b| a + b)?;
    let parts = w.all_to_all(vec![values; w.size()])?;
    has_ended.with(w, |has_ended| *has_ended = true);
    assert!(parts.iter().flatten().all(|&sum| sum == w.size() as u32));
    Ok(())
}

fn lengths_that_do_not_fit_are_everyones_error(w: &Worker) -> Outcome {
    let (size, odd, add) = (w.size(), usize::from(far(w) == 0), |a: u32, b| a + b);
    let mismatch = |result, words: &[&str]| assert_error::<()>(result, ErrorKind::Mismatch, words);
    let last = &format!("worker {}", size - 1);
    // The last worker's lengths are small, or large, where the others' are not or are too.
    for (usual, odd_len) in [(2, 3), (0, 20_000), (20_000, 1), (20_000, 20_001)] {
        let len = [usual, odd_len][odd];
        let (part, all) = (&mut vec![1; len], &mut vec![1; size * len]);
        mismatch(w.all_reduce_slice(part, add), &["length"]);
        mismatch(w.reduce_slice(0, part, add), &["length"]);
        mismatch(w.reduce_scatter_slice(all, part, add), &["length"]);
        mismatch(w.reduce_scatter_uneven(all, &vec![len; size], part, add), &["other counts"]);
        let (given, expected) = (&format!(" {odd_len} items"), &format!("expects {odd_len}"));
        mismatch(w.broadcast_slice(1, part), &["worker 1", last, expected]);
        mismatch(w.gather_slice(0, part, all), &["worker 0", last, given]);
        mismatch(w.scatter_uneven(0, all, &vec![len; size], part), &["worker 0", last, expected]);
        mismatch(w.all_gather_slice(part, all), &[last, "all_gather_slice"]);
        mismatch(w.all_to_all_slice(&all.clone(), all), &[last, "all_to_all_slice"]);
        let later = w.nonblocking().gather_slice(0, part.clone(), all.clone());
        mismatch(later.wait().map(drop), &["worker 0", last, given]);
    }
    // One pair of counts is wrong, though each array has the right length.
    let (mut counts, ones) = (vec![1; size], vec![1; size]);
    (counts[0], counts[1]) = (1 + odd, 1 - odd);
    mismatch(w.all_to_all_uneven(&ones, &counts, &mut ones.clone(), &ones), &[last, "expects 1"]);

    mismatch(w.broadcast_slice(odd, &mut [1]), &["root"]);
    mismatch(w.reduce_slice(odd, &mut [1], add), &["root"]);
    let of_type = if odd == 1 {
        w.broadcast_slice(0, &mut [1i32])
    } else {
        w.broadcast_slice(0, &mut [1u32])
    };
    mismatch(of_type, &["another type"]);
    let of_kind = if odd == 1 { w.barrier() } else { w.broadcast_slice(0, &mut vec![1; 20_000]) };
    mismatch(of_kind, &["barrier", "broadcast_slice"]);

    let mut values = vec![1; 20_000];
    w.all_reduce_slice(&mut values, add)?;
    assert!(values.iter().all(|&sum| sum == size as u32));
    Ok(())
}

fn bad_counts_are_everyones_error(w: &Worker) -> Outcome {
    let (size, odd) = (w.size(), usize::from(w.id() == 2));
    let usage = |result, words| assert_error::<()>(result, ErrorKind::Usage, &["worker 2", words]);
    let (all, ones) = (&mut vec![0u8; size], &vec![1; size]);
    usage(w.all_to_all_slice(&vec![0; size + odd], all), "cannot share equally");
    usage(w.all_gather_uneven(&[1], all, &ones[odd..]), "needs one for each");
    usage(w.gather_uneven(2, &[1], all, &vec![usize::MAX; size]), "add up to");
    usage(w.reduce_scatter_slice(all, &mut vec![0; 1 + odd], u8::max), "room for 2 items");
    let own_part = w.all_gather_slice(&vec![1; 1 + odd], all);
    assert_error(own_part, ErrorKind::Mismatch, &["worker 2", "2 items", "expects 1"]);
    Ok(())
}

fn each_member_sends_no_more_than_it_must(w: &Worker) -> Outcome {
    const ITEMS: usize = 1 << 20;
    let (size, len, add) = (w.size(), ITEMS / w.size(), |a: f32, b| a + b);
    let (all, part, other) =
        (&mut vec![1.0; size * len], &mut vec![1.0; len], &mut vec![1.0; size * len]);
    let array_bytes = size_of_val(&all[..]) as f64;
    // The bounds are on the most that a member sends, and on what all send, in arrays.
    let measure = |name: &str,
                   bounds: [f64; 2],
                   collective: &mut dyn FnMut() -> rankwire::Result<()>| {
        let before = w.stats().bytes_copied;
        collective()?;
        let sent = w.all_gather((w.stats().bytes_copied - before) as f64 / array_bytes)?;
        let (most, total) = (sent.iter().copied().fold(0.0, f64::max), sent.iter().sum::<f64>());
        if w.id() == 0 {
            let mean = total / size as f64;
            println!("{name} among {size}: a member sends {mean:.2} arrays, and at most {most:.2}");
        }
        assert!(
            most <= bounds[0] && (bounds[1]..bounds[1] * 1.01 + 0.05).contains(&total),
            "{sent:?}"
        );
        Outcome::Ok(())
    };
    let (others, share) = (size as f64 - 1.0, 1.0 - 1.0 / size as f64);
    measure("all_reduce", [2.1, 2.0 * others], &mut || w.all_reduce_slice(all, add))?;
    measure("reduce_scatter", [1.01, others], &mut || w.reduce_scatter_slice(all, part, add))?;
    measure("broadcast", [1.15, others], &mut || w.broadcast_slice(1, all))?;
    measure("all_gather", [1.05, others], &mut || w.all_gather_slice(part, all))?;
    measure("all_to_all", [1.01, others], &mut || w.all_to_all_slice(all, other))?;
    measure("scatter", [1.01, share], &mut || w.scatter_slice(1, all, part))?;
    measure("gather", [1.1 / size as f64, share], &mut || w.gather_slice(1, part, all))
}

/// One worker is slow, so that the others would run ahead of it if they could.
fn scratch_memory_does_not_grow_with_the_array(w: &Worker) -> Outcome {
    const ITEMS: usize = 32 << 20;
    let (mut values, mut part) = (vec![1u64; ITEMS], vec![1; ITEMS / w.size()]);
    let before = status_field("VmRSS");
    let add = |a: u64, b| a + b;
    let pause_soon = || {
        let pause = async |w: &Worker| {
            w.call(w.id(), |_, ()| std::thread::sleep(Duration::from_millis(100)), ()).await
        };
        drop((w.id() == 0).then(|| w.spawn(pause)));
    };
    w.barrier()?;
    pause_soon();
    w.all_reduce_slice(&mut values, add)?;
    assert!(values.iter().all(|&sum| sum == w.size() as u64));
    pause_soon();
    w.reduce_slice(1, &mut values, add)?;
    pause_soon();
    w.reduce_scatter_slice(&values[..part.len() * w.size()], &mut part, add)?;
    pause_soon();
    w.broadcast_slice(1, &mut values)?;
    let values = w.nonblocking().all_reduce_slice(values, add).wait()?;
    assert!(values.iter().all(|&sum| sum == w.size().pow(3) as u64));
    let extra = w.all_reduce(status_field("VmHWM") - before, u64::max)? >> 10;
    if w.id() == 0 {
        println!("collectives on 256 MiB took {extra} MiB beyond their arrays");
    }
    assert!(extra <= 64);
    Ok(())
}

/// The last worker sends to the first. Its zeros take no memory.
fn arrays_over_two_gibibytes(w: &Worker) -> Outcome {
    const ITEMS: usize = (1 << 31) + 12_345;
    let pair = w.split(usize::from(w.id() == 0 || far(w) == 0), 0)?;
    if w.id() > 0 && far(w) > 0 {
        return Ok(());
    }
    let marks = [0, (1 << 31) - 1, 1 << 31, ITEMS - 1];
    let mut bytes = vec![0u8; ITEMS];
    marks.iter().for_each(|&at| bytes[at] = 1 + pair.index() as u8);
    pair.reduce_slice(w, 0, &mut bytes, |a, b| a + b)?;
    assert_eq!(marks.map(|at| bytes[at]), [3 - pair.index() as u8; 4]);
    pair.broadcast_slice(w, 1, &mut bytes)?;
    assert_eq!(marks.map(|at| bytes[at]), [2; 4]);
    assert_eq!(bytes.iter().map(|&byte| u64::from(byte)).sum::<u64>(), 8);
    Ok(())
}
