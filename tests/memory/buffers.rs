//! Buffers: where they lie, how they move, and that they come back.

use std::collections::BTreeSet;
use std::time::Duration;

use rankwire::{Buffer, ErrorKind, Parcel, Targets, View, Worker};

use crate::common::suite::{far, scaled};
use crate::common::{Outcome, assert_error};
use crate::{Path, path_to};

crate::cases![
    pages_lie_in_their_workers_zone,
    buffers_move_in_calls_and_replies_without_a_copy,
    buffers_keep_their_place_among_other_calls,
    every_kind_of_call_takes_a_buffer,
    a_source_is_not_reused_before_it_has_been_read,
    use_levels_off_wherever_buffers_are_dropped,
    large_views_and_values_leave_whole_while_the_target_computes,
];

pub fn numbered(w: &Worker, first: u64, len: usize) -> rankwire::Result<Buffer<u64>> {
    let mut buffer = w.buffer_unfilled(len)?;
    buffer.iter_mut().zip(first..).for_each(|(word, number)| *word = number);
    Ok(buffer)
}

pub fn is_numbered(words: &[u64], first: u64, len: usize) -> bool {
    words.iter().copied().eq(first..first + len as u64)
}

/// The NUMA node of the page at `address`, or with no address that of the calling thread's CPU.
#[expect(unsafe_code)]
fn node_of(address: Option<*const u8>) -> u32 {
    const MPOL_F_NODE_AND_ADDR: usize = 3;
    let mut node = u32::MAX;
    // SAFETY: each call writes one `u32` through the pointer that it is given.
    let status = unsafe {
        match address {
            Some(address) => libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut node,
                0usize,
                0usize,
                address,
                MPOL_F_NODE_AND_ADDR,
            ),
            None => libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize),
        }
    };
    // A kernel without NUMA has one zone.
    if status != 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOSYS) {
        0
    } else {
        node
    }
}

fn pages_lie_in_their_workers_zone(w: &Worker) -> Outcome {
    // A worker of the other zone writes the pages first, so only the allocator's policy can help.
    let touch = |_: &Worker, mut buffer: Buffer<u8>| {
        buffer.fill(1);
        buffer
    };
    let mut nodes = BTreeSet::new();
    for len in [100, 3 << 20] {
        let buffer = w.call(w.id() ^ 1, touch, w.buffer_unfilled::<u8>(len)?).wait()?;
        nodes.extend(buffer.chunks(4096).map(|page| node_of(Some(page.as_ptr()))));
    }
    // A standalone job is not pinned, so its workers have no zone.
    if w.ranks() > 1 {
        assert_eq!(nodes, BTreeSet::from([node_of(None)]));
    }
    w.gather(0, nodes.pop_first())?.inspect(|nodes| {
        println!("pages lie in the zones {:?}", nodes.iter().flatten().collect::<Vec<_>>())
    });
    Ok(())
}

fn buffers_move_in_calls_and_replies_without_a_copy(w: &Worker) -> Outcome {
    let len = scaled(1 << 17, 1 << 14);
    for to in 0..w.size() {
        w.barrier()?;
        let (before, buffer) = (w.stats(), numbered(w, 5, len)?);
        let address = buffer.as_ptr();
        let shift = |_: &Worker, mut buffer: Buffer<u64>| {
            buffer.iter_mut().for_each(|word| *word += 1);
            buffer
        };
        let back = w.call(to, shift, buffer).wait()?;
        assert!(is_numbered(&back, 6, len));
        assert!(path_to(w, to) != Path::Shared || back.as_ptr() == address);
        w.barrier()?;

        // The target has sent a reply to everyone.
        let sent = 1 + if to == w.id() { w.size() } else { 0 };
        let (copied, moved) = (
            w.stats().bytes_copied - before.bytes_copied,
            w.stats().bytes_moved - before.bytes_moved,
        );
        assert_eq!((copied as usize / (8 * len), moved as usize), (0, 8 * len * sent));
    }
    Ok(())
}

fn buffers_keep_their_place_among_other_calls(w: &Worker) -> Outcome {
    fn accept(
        _: &Worker,
        next: &mut u64,
        Parcel((number, len), buffer): Parcel<(u64, usize), Buffer<u64>>,
    ) {
        assert!(number == *next && is_numbered(&buffer, number, len));
        *next += 1;
    }

    let next = w.state(0u64)?;
    let mut random = fastrand::Rng::with_seed(w.id() as u64);
    let count = scaled(2000, 60) as u64;
    for number in 0..count {
        let len = [0, 1, 7, 8, 9, 500, 5000, 40_000][random.usize(..8)];
        match random.u8(..3) {
            0 => next.send(
                w,
                far(w),
                |_, next, number: u64| assert_eq!(std::mem::replace(next, number + 1), number),
                number,
            ),
            _ => next.send(w, far(w), accept, Parcel((number, len), numbered(w, number, len)?)),
        }
    }
    assert_eq!(next.into_inner(w)?, count);
    Ok(())
}

fn every_kind_of_call_takes_a_buffer(w: &Worker) -> Outcome {
    let to = far(w);
    let three = || w.buffer_from(&[1u16, 2, 3]);
    let swap = |_: &Worker, Parcel(a, b): Parcel<Buffer<u16>, Buffer<f64>>| Parcel(b, a);
    let replies = [
        w.call(to, swap, Parcel(three()?, w.buffer(2)?)),
        w.call(to, swap, Parcel(Buffer::default(), w.buffer(1)?)),
    ];
    let [second, first] = replies
        .into_iter()
        .rev()
        .map(|reply| reply.wait().map(|Parcel(a, b)| (a.to_vec(), b.to_vec())))
        .collect::<Result<Vec<_>, _>>()?
        .try_into()
        .unwrap();
    assert_eq!((first, second), ((vec![0.0; 2], vec![1, 2, 3]), (vec![0.0], vec![])));

    // Passed on by a worker that did not allocate it.
    let pass_on = async |w: &Worker, buffer: Buffer<u16>| {
        Ok(w.call((w.id() + 2) % w.size(), |_, buffer: Buffer<u16>| buffer, buffer).await?)
    };
    assert_eq!(*w.call_async(to, pass_on, three()?).wait()?, [1, 2, 3]);
    let shorten = |mut buffer: Buffer<u16>| {
        buffer.truncate(2);
        buffer
    };
    assert_eq!(*w.call_helper(w.rank_of(to), shorten, three()?).wait()?, [1, 2]);
    let sums =
        w.call_all(Targets::Workers, |_, buffer: Buffer<u16>| buffer.iter().sum::<u16>(), three()?);
    assert_eq!(sums.wait()?, vec![6; w.size()]);

    // A call that is refused must not leave its buffer to the next one.
    let stale = w.state(())?;
    stale.into_inner(w)?;
    let refused = stale.call(w, to, |_, (), _: Buffer<u16>| (), w.buffer::<u16>(9)?);
    assert_eq!(w.call(to, |_, buffer: Buffer<u16>| buffer.to_vec(), three()?).wait()?, [1, 2, 3]);
    assert_error(refused.wait(), ErrorKind::State, &[]);
    Ok(())
}

/// Were a buffer freed before its target had read it, the next would overwrite it.
fn a_source_is_not_reused_before_it_has_been_read(w: &Worker) -> Outcome {
    const LEN: usize = 4000;
    w.barrier()?;
    if w.id() < w.size() / 2 {
        for number in 0..40 {
            let check = |_: &Worker, Parcel(number, buffer): Parcel<u64, Buffer<u64>>| {
                assert!(is_numbered(&buffer, number, LEN))
            };
            w.send(far(w), check, Parcel(number, numbered(w, number, LEN)?));
            w.flush();
        }
    } else {
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}

fn use_levels_off_wherever_buffers_are_dropped(w: &Worker) -> Outcome {
    const BYTES: usize = 200_000;
    let (sender, receiver) = std::sync::mpsc::sync_channel::<Buffer<u8>>(2);
    let other_thread = std::thread::spawn(move || receiver.into_iter().count());
    let (rounds, before) = (scaled(3000, 70), w.stats().memory_reserved);
    for _ in 0..rounds {
        sender.send(w.buffer_unfilled(BYTES)?)?;
        w.send(w.id() ^ 1, |_, _: Buffer<u8>| (), w.buffer_unfilled::<u8>(BYTES)?);
        // Only its first bytes travel, but the whole block has to come back.
        let mut short = w.buffer_unfilled::<u8>(BYTES)?;
        short.truncate(100);
        w.call(far(w), |_, _: Buffer<u8>| (), short).wait()?;
    }
    drop(sender);
    assert_eq!(other_thread.join().unwrap(), rounds);
    let grown = w.stats().memory_reserved.saturating_sub(before);
    assert!(grown <= 16 << 20, "the rank reserved {grown} more bytes");
    Ok(())
}

/// In packets, a payload so much larger than its lane could not leave.
fn large_views_and_values_leave_whole_while_the_target_computes(w: &Worker) -> Outcome {
    const LEN: usize = 80_000;
    let go = w.rank_state(std::sync::atomic::AtomicBool::default)?;
    let target = 0;
    w.barrier()?;
    if w.id() == w.size() - 1 {
        let words: Vec<_> = (0..LEN as u64).collect();
        let calls = w.countdown();
        let release = || {
            go.send(
                w,
                w.service_of(w.rank_of(target)),
                |_, go, ()| go.store(true, std::sync::atomic::Ordering::SeqCst),
                (),
            )
        };
        calls.add(w.call(
            target,
            |_, ((), words)| assert!(is_numbered(words, 0, LEN)),
            View((), &words[..]),
        ));
        calls.add(w.call(
            target,
            |_, (_, words): (u8, Vec<u64>)| assert!(is_numbered(&words, 0, LEN)),
            (1u8, words),
        ));
        calls.sent().wait()?;
        release();
        calls.finished().wait()?;
    } else if w.id() == target {
        let go = go.with(w, |go| go.clone());
        crate::common::suite::compute_until(|| go.load(std::sync::atomic::Ordering::SeqCst));
    }
    Ok(())
}

#[cfg(feature = "mpi")]
pub fn a_target_at_its_limit_refuses_the_call() -> Outcome {
    let limit = [64 << 20, 2 << 20][crate::common::launcher_rank()];
    rankwire::run(rankwire::Config::new().memory_limit(limit), |w| {
        if w.id() == 0 {
            let measure = |len| {
                w.call(1, |_, buffer: Buffer<u8>| buffer.len(), w.buffer::<u8>(len).unwrap()).wait()
            };
            assert_error(
                measure(3 << 20),
                ErrorKind::Memory,
                &["worker 1", "3 MiB", "limit is 2 MiB"],
            );
            assert_eq!(measure(1000)?, 1000);
            // Each fits once the one before is gone.
            (0..4).try_for_each(|_| {
                w.buffer::<u8>(3 << 19).map(|buffer| w.send(1, |_, _: Buffer<u8>| (), buffer))
            })?;
            // A short buffer's whole memory is held back, and comes back.
            for _ in 0..40 {
                let mut short = w.buffer_unfilled::<u8>(4 << 20)?;
                short.truncate(100);
                w.send(1, |_, _: Buffer<u8>| (), short);
            }
        }
        w.barrier()?;
        // Serving a get takes nothing of the owner's limit.
        let mine = w.expose(w.buffer::<u8>(3 << 19)?)?;
        let region = w.broadcast(1, Some(mine.region()))?;
        if w.id() == 0 {
            assert_eq!(region.get(w, ..).wait()?.len(), 3 << 19);
        }
        w.barrier()?;
        Ok(())
    })?;
    Ok(())
}

/// The target has room for one buffer. The third arrives once the first is gone, but before the
/// second's turn. Then it has room for two, and each handler needs one of them.
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub fn a_later_buffer_never_takes_the_room_of_an_earlier_call() -> Outcome {
    let limit = [64 << 20, 2 << 20][crate::common::launcher_rank()];
    let let_calls_arrive = || std::thread::sleep(Duration::from_millis(300));
    rankwire::run(rankwire::Config::new().memory_limit(limit), |w| {
        let dropped = w.state(0)?;
        let send_one = || {
            let drop_it = move |w: &Worker, parcel: Parcel<rankwire::State<u32>, Buffer<u8>>| {
                parcel.0.send(w, 0, |_, dropped, ()| *dropped += 1, ());
                w.flush();
                let_calls_arrive();
            };
            w.buffer(3 << 19).map(|buffer| w.send(1, drop_it, Parcel(dropped, buffer)))
        };
        if w.id() == 0 {
            send_one()?;
            send_one()?;
            w.wait_until(|| dropped.with(w, |dropped| *dropped > 0))?;
            send_one()?;
        } else {
            let_calls_arrive();
        }
        assert_eq!(dropped.into_inner(w)?, [3, 0][w.id()]);

        if w.id() == 0 {
            let copy = |w: &Worker, buffer: Buffer<u8>| drop(w.buffer_from(&buffer).unwrap());
            (0..2).try_for_each(|_| w.buffer(3 << 18).map(|buffer| w.send(1, copy, buffer)))?;
        } else {
            let_calls_arrive();
        }
        Ok(())
    })?;
    Ok(())
}

#[cfg(feature = "mpi")]
pub fn huge_payloads_arrive_intact(w: &Worker) -> Outcome {
    const OVER_2_GIB: usize = (1 << 28) + 1;
    if w.id() == 0 {
        let inspect =
            |_: &Worker, buffer: Buffer<u64>| Parcel(is_numbered(&buffer, 0, OVER_2_GIB), buffer);
        let Parcel(intact, buffer) = w.call(1, inspect, numbered(w, 0, OVER_2_GIB)?).wait()?;
        assert!(
            intact
                && w.call(
                    1,
                    |_, ((), words)| is_numbered(words, 0, OVER_2_GIB),
                    View((), &buffer[..])
                )
                .wait()?
        );
        drop(buffer);
        assert_eq!(w.stats().memory_reserved, 0, "so large a chunk goes back to the system");

        let mut sparse = w.buffer_unfilled::<u8>((1 << 32) + 1)?;
        sparse[1 << 32] = 9;
        assert_eq!(
            w.call(1, |_, bytes: Buffer<u8>| (bytes.len(), bytes[1 << 32]), sparse).wait()?,
            ((1 << 32) + 1, 9)
        );
    }
    Ok(())
}
