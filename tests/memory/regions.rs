//! One-sided access.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rankwire::{ErrorKind, Exposed, Region, State, Worker};
use serde::Deserialize;

use crate::buffers::{is_numbered, numbered};
use crate::common::suite::{compute_until, far, scaled};
use crate::common::{Outcome, assert_error};
use crate::{Path, path_to};

crate::cases![
    puts_and_gets_need_no_attention_from_the_owner,
    gets_fill_the_callers_memory,
    small_accesses_need_no_service_thread_while_a_worker_polls,
    a_put_is_seen_by_the_call_that_follows_it,
    atomics_from_every_path_at_once_lose_nothing,
    empty_accesses_and_empty_regions,
    an_access_outside_a_region_moves_nothing,
    large_accesses_to_a_released_region_leave_no_bytes_behind,
    a_forged_region_reaches_nothing_else,
    a_release_waits_for_or_fails_the_accesses_in_flight,
    a_dropped_region_is_closed_and_freed,
];

fn expose_everywhere(w: &Worker, len: usize) -> Outcome<(Exposed<u64>, Vec<Region<u64>>)> {
    let mine = w.expose(numbered(w, 0, len)?)?;
    let regions = w.all_gather(mine.region())?;
    // The first access from each rank gets its lease, so that the tests' own use RDMA.
    for region in &regions {
        region.get(w, ..len.min(1)).wait()?;
    }
    w.barrier()?;
    Ok((mine, regions))
}

fn puts_and_gets_need_no_attention_from_the_owner(w: &Worker) -> Outcome {
    let len = scaled(300_000, 6000);
    let mine = w.expose(w.buffer::<u64>(len + 1)?)?;
    let regions = w.all_gather(mine.region())?;
    w.barrier()?;
    if w.id() != 0 {
        compute_until(|| {
            let mut flag = [0];
            mine.read(len, &mut flag).is_ok() && flag == [1]
        });
        let mut words = vec![0; len];
        mine.read(0, &mut words)?;
        assert!(is_numbered(&words, 1000, len));
        return Ok(());
    }
    for region in regions {
        assert_eq!(region.len(), len + 1);
        let (before, data) = (w.stats(), region.slice(..len)?);
        // Until the lease comes, the owner's service thread does the work.
        for first in 0..scaled(3, 6) as u64 {
            data.put(w, 0, &numbered(w, first, len)?).wait()?;
            assert!(is_numbered(&data.get(w, ..).wait()?, first, len));
        }
        while path_to(w, region.owner()) == Path::Verbs
            && w.stats().bytes_by_rdma == before.bytes_by_rdma
        {
            data.get(w, ..1).wait()?;
        }
        let middle = w.stats();
        let source = data.put_buffer(w, 0, numbered(w, 1000, len)?).wait()?;
        assert!(is_numbered(&source, 1000, len));
        assert_eq!(*data.slice(10..)?.slice(5..=9)?.get(w, 1..3).wait()?, [1016, 1017]);
        match path_to(w, region.owner()) {
            Path::Verbs => assert_eq!(
                (w.stats().bytes_by_rdma - middle.bytes_by_rdma, w.stats().bytes_copied),
                (8 * len as u64 + 16, middle.bytes_copied)
            ),
            Path::Shared => assert_eq!(w.stats().bytes_copied, before.bytes_copied),
            Path::Mpi => assert_eq!(
                (w.stats().bytes_moved - middle.bytes_moved, w.stats().bytes_copied),
                (8 * len as u64, middle.bytes_copied)
            ),
        }
        assert_eq!(region.fetch_add(w, len, 1).wait()?, 0);
    }
    Ok(())
}

fn gets_fill_the_callers_memory(w: &Worker) -> Outcome {
    let most = scaled(300_000, 6000);
    let (_mine, regions) = expose_everywhere(w, most + 3)?;
    let region = regions[far(w)];
    for len in [0, 1, 8, 9, 1024, 1025, most] {
        let mut words = vec![u64::MAX; len];
        region.get_into(w, 3, &mut words)?;
        assert!(is_numbered(&words, 3, len));

        let buffer = w.buffer(len)?;
        let address = buffer.as_ptr();
        let buffer = region.get_buffer(w, 2, buffer).wait()?;
        assert!(is_numbered(&buffer, 2, len) && buffer.as_ptr() == address);
    }
    let mut words = [7; 2];
    assert_error(region.get_into(w, most + 2, &mut words), ErrorKind::Region, &["outside"]);
    assert_eq!(words, [7; 2]);
    let outside = region.get_buffer(w, most + 2, w.buffer(2)?);
    assert_error(outside.wait(), ErrorKind::Region, &["outside"]);
    let in_handler = |w: &Worker, region: Region<u64>| {
        assert_error(region.get_into(w, 0, &mut [0]), ErrorKind::Usage, &["cannot wait"]);
    };
    w.call(w.id(), in_handler, region).wait()?;
    Ok(w.barrier()?)
}

fn small_accesses_need_no_service_thread_while_a_worker_polls(w: &Worker) -> Outcome {
    let (_mine, regions) = expose_everywhere(w, 1)?;
    let (target, flags) = (w.size() - 1, w.rank_state(<[AtomicBool; 2]>::default)?);
    let [is_held, is_done] = [0, 1];
    let own_flags = flags.with(w, |flags| flags.clone());
    // Over verbs, the lease may still be on its way.
    let by_rdma = w.stats().bytes_by_rdma;
    while w.id() == 0 && path_to(w, target) == Path::Verbs && w.stats().bytes_by_rdma == by_rdma {
        regions[target].get(w, ..).wait()?;
    }
    w.barrier()?;
    if w.id() == target {
        let hold = |_: &Worker, flags: &mut std::sync::Arc<[AtomicBool; 2]>, ()| {
            flags[0].store(true, SeqCst);
            compute_until(|| flags[1].load(SeqCst));
        };
        flags.send(w, w.service_of(w.rank()), hold, ());
        w.wait_until(|| own_flags[is_held].load(SeqCst))?;
        let access = async |w: &Worker, region: Region<u64>| {
            region.put(w, 0, &[40]).await?;
            Ok((region.fetch_add(w, 0, 2).await?, region.get(w, ..).await?[0]))
        };
        let (seen, start) = (std::rc::Rc::new(std::cell::OnceCell::new()), Instant::now());
        let set = seen.clone();
        w.call_async(0, access, regions[target]).then(move |_, result| drop(set.set(result)));
        w.flush();
        while seen.get().is_none() && start.elapsed() < Duration::from_secs(30) {
            w.poll();
            std::thread::yield_now();
        }
        own_flags[is_done].store(true, SeqCst);
        assert_eq!(
            seen.get().expect("the accesses waited for the service thread").clone()?,
            (40, 42)
        );
    }
    Ok(w.barrier()?)
}

fn large_accesses_to_a_released_region_leave_no_bytes_behind(w: &Worker) -> Outcome {
    let len = scaled(100_000, 6000);
    let (mine, old) = expose_everywhere(w, len)?;
    mine.release(w).wait()?;
    let (_mine, new) = expose_everywhere(w, len)?;
    let (old, new) = (old[far(w)], new[far(w)]);
    for first in 1..4 {
        assert_error(old.put(w, 0, &vec![0; len]).wait(), ErrorKind::Region, &["released"]);
        assert_error(old.get(w, ..).wait(), ErrorKind::Region, &["released"]);
        // These have the same tags over MPI, and so would meet what the others had left.
        new.put(w, 0, &numbered(w, first, len)?).wait()?;
        assert!(is_numbered(&new.get(w, ..).wait()?, first, len));
    }
    Ok(w.barrier()?)
}

fn a_put_is_seen_by_the_call_that_follows_it(w: &Worker) -> Outcome {
    let len = scaled(50_000, 5000);
    let (mine, regions) = expose_everywhere(w, len)?;
    let mine = w.state(mine)?;
    let inspect = |w: &Worker, (mine, first, len): (State<Exposed<u64>>, u64, usize)| {
        let mut words = vec![0; len];
        mine.with(w, |mine| mine.read(0, &mut words)).is_ok() && is_numbered(&words, first, len)
    };
    for (first, len) in (1..).zip([1, 100, len, 0, len]) {
        let words = numbered(w, first, len)?;
        assert!(regions[far(w)].put_and_call(w, 0, &words, inspect, (mine, first, len)).wait()?);
    }
    let outside = regions[far(w)].put_and_call(
        w,
        len,
        &[1],
        |_, ()| -> u8 { unreachable!("the put failed") },
        (),
    );
    assert_error(outside.wait(), ErrorKind::Region, &["outside"]);
    Ok(mine.into_inner(w).map(drop)?)
}

fn atomics_from_every_path_at_once_lose_nothing(w: &Worker) -> Outcome {
    let count = scaled(3000, 40);
    let (wide, narrow) =
        (w.expose(w.buffer::<u64>(2)?)?, w.expose(w.buffer_from(&[7, i32::MIN + 2, 7])?)?);
    let (counters, small) = w.broadcast(0, Some((wide.region(), narrow.region())))?;

    let tickets: Vec<_> = (0..count).map(|_| counters.fetch_add(w, 0, 1)).collect();
    let tickets = w.block_on(futures::future::try_join_all(tickets))??;
    let mut guess = 0;
    for _ in 0..count / 10 {
        while let found = counters.compare_swap(w, 1, guess, guess + 1).wait()?
            && found != guess
        {
            guess = found;
        }
    }
    drop(small.fetch_add(w, 1, -1));
    w.barrier()?;

    let mut all = w.all_gather(tickets)?.concat();
    all.sort_unstable();
    assert!(is_numbered(&all, 0, count * w.size()));
    assert_eq!(
        *counters.get(w, ..).wait()?,
        [count, count / 10].map(|each| (each * w.size()) as u64)
    );
    assert_eq!(*small.get(w, ..).wait()?, [7, (i32::MIN + 2).wrapping_sub(w.size() as i32), 7]);
    Ok(w.barrier()?)
}

fn empty_accesses_and_empty_regions(w: &Worker) -> Outcome {
    for len in [0, 4] {
        let (mine, regions) = expose_everywhere(w, len)?;
        for region in regions {
            region.put(w, len, &[]).wait()?;
            assert!(region.put_buffer(w, 0, w.buffer(0)?).wait()?.is_empty());
            assert!(region.get(w, len..).wait()?.is_empty() && region.slice(len..)?.is_empty());
        }
        w.barrier()?;
        assert!(is_numbered(&mine.release(w).wait()?, 0, len));
    }
    Ok(())
}

fn an_access_outside_a_region_moves_nothing(w: &Worker) -> Outcome {
    let (mine, regions) = expose_everywhere(w, 10)?;
    let (whole, part) = (regions[far(w)], regions[far(w)].slice(2..6)?);
    let outside =
        |result: rankwire::Result<()>| assert_error(result, ErrorKind::Region, &["outside"]);
    for (region, offset) in
        [(whole, 9), (whole, 11), (whole, usize::MAX), (whole, usize::MAX / 8 + 1), (part, 3)]
    {
        outside(region.put(w, offset, &[0, 0]).wait());
        outside(region.put_buffer(w, offset, w.buffer(2)?).wait().map(drop));
        outside(region.get(w, offset..=offset.saturating_add(1)).wait().map(drop));
        outside(region.fetch_add(w, offset.saturating_add(1), 1).wait().map(drop));
        outside(region.slice(offset..=offset.saturating_add(1)).map(drop));
    }
    #[expect(clippy::reversed_empty_ranges)]
    outside(whole.get(w, 5..4).wait().map(drop));
    outside(mine.write(9, &[0, 0]));
    w.barrier()?;
    let buffer = mine.release(w).wait()?;
    w.barrier()?;

    // The same memory and the same slot, under a new name.
    let successor = w.expose(buffer)?;
    w.barrier()?;
    let released =
        |result: rankwire::Result<()>| assert_error(result, ErrorKind::Region, &["released"]);
    released(whole.put(w, 0, &[9]).wait());
    released(whole.put(w, 0, &[]).wait());
    released(whole.get(w, ..).wait().map(drop));
    released(whole.compare_swap(w, 0, 0, 9).wait().map(drop));
    released(whole.put_and_call(w, 0, &[9], |_, ()| unreachable!("the put failed"), ()).wait());
    w.barrier()?;
    assert!(is_numbered(&successor.release(w).wait()?, 0, 10));
    Ok(())
}

fn a_forged_region_reaches_nothing_else(w: &Worker) -> Outcome {
    /// A region's fields, as a call's argument of this type reads them.
    #[derive(Clone, Copy, serde::Serialize, Deserialize)]
    struct Fields {
        owner: u64,
        slot: u16,
        generation: u32,
        start: u64,
        len: u64,
    }
    /// Is encoded as an `A` and decoded as a `B`.
    enum Pun<A, B> {
        From(A),
        To(B),
    }
    impl<A: serde::Serialize, B> serde::Serialize for Pun<A, B> {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let Self::From(value) = self else { unreachable!() };
            value.serialize(serializer)
        }
    }
    impl<'de, A, B: Deserialize<'de>> Deserialize<'de> for Pun<A, B> {
        fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            B::deserialize(deserializer).map(Self::To)
        }
    }
    fn pun<A: rankwire::Wire, B: rankwire::Wire>(w: &Worker, value: A) -> B {
        let unwrap = |_: &Worker, pun: Pun<A, B>| {
            if let Pun::To(value) = pun { value } else { unreachable!() }
        };
        w.call(w.id(), unwrap, Pun::<A, B>::From(value)).wait().unwrap()
    }

    let (mine, regions) = expose_everywhere(w, 8)?;
    let real: Fields = pun(w, regions[far(w)]);
    let forgeries = [
        Fields { start: 8, ..real },
        Fields { start: 7, len: 1 << 40, ..real },
        Fields { start: u64::MAX, ..real },
        Fields { generation: 0, slot: 999, ..real },
        Fields { generation: real.generation ^ 1 << 20, ..real },
        Fields { owner: 1 << 40, ..real },
    ];
    for forged in forgeries.map(|fields| pun::<_, Region<u64>>(w, fields)) {
        assert_error(forged.put(w, 0, &[0, 0]).wait(), ErrorKind::Region, &[]);
        assert_error(forged.get(w, ..).wait(), ErrorKind::Region, &[]);
        assert_error(forged.fetch_add(w, 1, 1).wait(), ErrorKind::Region, &[]);
    }
    w.barrier()?;
    assert!(is_numbered(&mine.release(w).wait()?, 0, 8));
    Ok(())
}

fn a_release_waits_for_or_fails_the_accesses_in_flight(w: &Worker) -> Outcome {
    let len = scaled(100_000, 8000);
    for round in 0..scaled(10, 2) as u64 {
        let (mine, regions) = expose_everywhere(w, len)?;
        if w.id() == 0 {
            std::thread::sleep(Duration::from_millis(round * scaled(1, 100) as u64));
            let mut buffer = mine.release(w).wait()?;
            assert!(
                buffer[1..].iter().all(|&word| word == 77) || is_numbered(&buffer, 0, len),
                "a put was cut short"
            );
            buffer.fill(0);
            w.barrier()?;
            assert!(buffer.iter().all(|&word| word == 0), "a put landed after the release");
        } else {
            let (words, puts) = (vec![77; len], w.countdown());
            let failure = std::iter::repeat_with(|| {
                (0..3).for_each(|_| puts.add(regions[0].put(w, 0, &words)));
                puts.finished().wait()
            });
            assert_error(
                failure.into_iter().find(Result::is_err).unwrap(),
                ErrorKind::Region,
                &["released"],
            );
            w.barrier()?;
        }
    }
    Ok(())
}

fn a_dropped_region_is_closed_and_freed(w: &Worker) -> Outcome {
    let before = w.stats().memory_reserved;
    for _ in 0..scaled(40, 12) {
        let mine = w.expose(w.buffer_unfilled::<u8>(2 << 20)?)?;
        let theirs = w.all_gather(mine.region())?[far(w)];
        theirs.put(w, 0, &[1]).wait()?;
        w.barrier()?;
        drop(mine);
        w.barrier()?;
        assert_error(theirs.put(w, 0, &[1]).wait(), ErrorKind::Region, &["released"]);
    }
    assert!(w.stats().memory_reserved <= before + (16 << 20));
    Ok(())
}

/// The lab's ports take 8 MiB at most.
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
pub fn transfers_above_the_ports_largest_message(w: &Worker) -> Outcome {
    const LEN: usize = (9 << 20) / 8 + 1;
    let (_mine, regions) = expose_everywhere(w, LEN)?;
    if w.id() == 0 {
        let source = regions[1].put_buffer(w, 0, numbered(w, 7, LEN)?).wait()?;
        assert!(is_numbered(&regions[1].get(w, ..).wait()?, 7, LEN));
        assert_eq!(w.stats().bytes_by_rdma, 16 * LEN as u64);
        assert!(
            w.call(1, |_, buffer: rankwire::Buffer<u64>| is_numbered(&buffer, 7, LEN), source)
                .wait()?
        );
    }
    Ok(w.barrier()?)
}

#[cfg(feature = "mpi")]
pub fn many_gets_stay_within_the_owners_spill_limit(w: &Worker) -> Outcome {
    const WORDS: usize = 1 << 17;
    let mine = w.expose(numbered(w, 0, WORDS)?)?;
    let region = w.broadcast(0, Some(mine.region()))?;
    let gets: Vec<_> = (0..16).map(|_| region.get(w, ..)).collect();
    for get in gets {
        assert!(is_numbered(&get.wait()?, 0, WORDS));
    }
    Ok(w.barrier()?)
}
