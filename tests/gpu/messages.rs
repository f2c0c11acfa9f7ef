//! Pool buffers in calls: one body of cases, for an even number of workers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rankwire::gpu::{DeviceBuffer, DevicePool, Gpu, PinnedBuffer, PoolConfig};
use rankwire::{Buffer, ErrorKind, Parcel, Targets, Worker};
use serde::{Deserialize, Serialize};

use crate::common::suite::{compute_until, far, scaled};
use crate::common::{Outcome, assert_error};
use crate::driver::{AddOne, Gate, OPERATING_SYSTEM, StandIn, gpu_of, skip};

crate::cases![
    // First, since a worker keeps its pools.
    a_target_without_a_pool_refuses_the_call,
    // Next, since a rank keeps what it has pinned.
    a_transfer_passes_kernels_that_wait_for_it,
    buffers_of_any_length_go_and_come_back,
    they_arrive_on_the_targets_gpu_by_every_kind_of_call,
    calls_around_them_keep_their_order_and_the_barrier_waits,
    a_full_pool_holds_back_one_lane_and_loses_nothing,
    calls_with_several_buffers_do_not_starve_each_other,
    workers_that_send_each_other_all_their_buffers_go_on,
    a_buffer_leaves_only_when_its_work_has_ended,
    inside_one_pool_it_moves_by_reference,
    calls_that_each_hold_a_part_of_a_shared_pool_go_on,
    between_workers_of_a_rank_it_takes_one_copy_on_the_gpus,
    a_worker_runs_calls_while_its_pool_grows,
    a_barrier_does_not_wait_for_the_freeing_of_a_sent_buffer,
    refusals_reach_the_caller_and_free_both_ends,
];

crate::cases![BETWEEN_RANKS: chunks_overlap_and_pass_through_pinned_memory];

crate::cases![WITHOUT_COLLECTIVE_POOLS: pools_of_the_programs_own_are_reached_too];

crate::cases![INSIDE_A_HOST: staging_memory_whose_wait_failed_is_replaced];

const SMALL: usize = 4096;

fn words(seed: usize, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..count).map(|_| random.u32(..)).collect()
}

/// A pool that nothing arrives in.
fn outbound(pool: &DevicePool) -> Outcome<DevicePool> {
    Ok(DevicePool::new(pool.gpu(), PoolConfig::new(pool.buffer_bytes()))?)
}

fn holding(pool: &DevicePool, words: &[u32]) -> Outcome<DeviceBuffer> {
    let mut buffer = pool.take()?;
    buffer.upload(words)?;
    Ok(buffer)
}

fn read(buffer: DeviceBuffer) -> Vec<u32> {
    buffer.download().unwrap()
}

fn contents(_: &Worker, buffer: DeviceBuffer) -> Vec<u32> {
    read(buffer)
}

/// Serves calls for long enough that one which could run would.
fn linger(w: &Worker) -> Outcome {
    let start = Instant::now();
    Ok(w.wait_until(|| start.elapsed() > Duration::from_millis(50))?)
}

fn a_target_without_a_pool_refuses_the_call(w: &Worker) -> Outcome {
    let pool = DevicePool::new(w.nearest_gpu()?, PoolConfig::new(SMALL).most(1))?;
    let refused = w.call(far(w), contents, w.take_from(&pool)?).wait();
    assert_error(refused, ErrorKind::Usage, &["no device pool", "device_pool"]);
    let refused = w.call(w.service_of(w.rank_of(far(w))), contents, w.take_from(&pool)?).wait();
    assert_error(refused, ErrorKind::Usage, &["service thread has no pool"]);
    let refused = w.call_all(Targets::Workers, contents, w.take_from(&pool)?).wait();
    assert_error(refused, ErrorKind::Usage, &["one target"]);
    Ok(w.barrier()?)
}

/// No rank has pinned another's staging memory before the call.
fn pools_of_the_programs_own_are_reached_too(w: &Worker) -> Outcome {
    let (pool, sent) =
        (DevicePool::new(Gpu::new(0)?, PoolConfig::new(2 << 20))?, words(2, 1 << 19));
    if w.rank() != 0 {
        w.receive_into(&pool)?;
    }
    w.barrier()?;
    if w.rank() == 0 {
        assert!(w.call(far(w), contents, holding(&pool, &sent)?).wait()? == sent);
    }
    Ok(w.barrier()?)
}

fn buffers_of_any_length_go_and_come_back(w: &Worker) -> Outcome {
    let largest = scaled(9 << 20, 1 << 20) + 3;
    let (device, pinned) =
        (w.device_pool(PoolConfig::new(largest))?, w.pinned_pool(PoolConfig::new(largest))?);
    let all = words(w.id(), largest.div_ceil(4));
    for len in [0, 1, 256 << 10, (256 << 10) + 1, largest] {
        let bytes = &rankwire::bytemuck::cast_slice::<_, u8>(&all)[..len];
        let (mut on_device, mut on_host) = (w.take_from(&device)?, w.take_from(&pinned)?);
        on_device.upload(bytes)?;
        on_host.set_len(len)?;
        on_host.as_mut_slice()?.copy_from_slice(bytes);
        on_host.as_mut_slice::<u8>()?.reverse();

        type Mixed = Parcel<PinnedBuffer, Parcel<Buffer<u32>, DeviceBuffer>>;
        let sent = Parcel(on_host, Parcel(w.buffer_from(&all[..9])?, on_device));
        let turn = |_: &_, mut mixed: Mixed| {
            mixed.0.as_mut_slice::<u8>().unwrap().reverse();
            mixed
        };
        let Parcel(on_host, Parcel(plain, on_device)) = w.call(far(w), turn, sent).wait()?;
        assert!(
            on_host.as_slice::<u8>()? == bytes && on_device.download::<u8>()? == bytes,
            "{len}"
        );
        assert_eq!(*plain, all[..9]);
    }
    Ok(())
}

fn they_arrive_on_the_targets_gpu_by_every_kind_of_call(w: &Worker) -> Outcome {
    let pool = w.device_pool(PoolConfig::new(SMALL))?;
    let ordinals = w.all_gather(pool.gpu().ordinal())?;
    if StandIn::get().is_some() && !crate::common::is_in_lab() {
        // Each of two ranks gets a GPU, and the workers of one rank take both in turn.
        let expected = |id| if w.ranks() == 1 { id % 2 } else { w.rank_of(id) };
        assert_eq!(ordinals, Vec::from_iter((0..w.size()).map(expected)));
    }
    let locate = |_: &_, mut buffer: DeviceBuffer| {
        buffer.with_address(&buffer.gpu().context().default_stream(), gpu_of).unwrap()
    };
    assert_eq!(w.call(far(w), locate, pool.take()?).wait()?, ordinals[far(w)]);

    let onward = async |w: &Worker, buffer: DeviceBuffer| {
        Ok(w.call(w.caller(), |_, it: DeviceBuffer| it, buffer).await?)
    };
    assert_eq!(read(w.call_async(far(w), onward, holding(&pool, &[1, 2])?).wait()?), [1, 2]);

    // A service thread cannot receive one, but it can send one.
    let load = |word: u32| {
        holding(&DevicePool::new(Gpu::new(0).unwrap(), PoolConfig::new(4)).unwrap(), &[word])
            .unwrap()
    };
    let loaded = w.call_helper(w.rank_of(far(w)), load, 3).wait()?;
    assert_eq!((loaded.gpu(), loaded.capacity(), read(loaded)), (pool.gpu(), SMALL, vec![3]));
    Ok(())
}

fn calls_around_them_keep_their_order_and_the_barrier_waits(w: &Worker) -> Outcome {
    let (pool, rounds) = (w.device_pool(PoolConfig::new(SMALL).most(1))?, scaled(30, 3) as u32);
    let (ours, seen) = (outbound(&pool)?, w.state(vec![Vec::new(); w.size()])?);
    // Each buffer is kept until the next small call, which the next buffer must not overtake.
    let kept = w.state(None)?;
    for round in 0..rounds {
        for to in 0..w.size() {
            let keep =
                |w: &Worker,
                 seen: &mut Vec<Vec<u32>>,
                 Parcel(kept, buffer): Parcel<rankwire::State<_>, DeviceBuffer>| {
                    seen[w.caller()].extend(buffer.download::<u32>().unwrap());
                    kept.with(w, |kept| *kept = Some(buffer));
                };
            seen.send(w, to, keep, Parcel(kept, holding(&ours, &[2 * round])?));
            seen.send(w, to, |w, seen, number: u32| seen[w.caller()].push(number), 2 * round + 1);
            kept.send(w, to, |_, kept, ()| *kept = None, ());
        }
    }
    w.barrier()?;
    assert_eq!(seen.with(w, |seen| seen.clone()), vec![Vec::from_iter(0..2 * rounds); w.size()]);
    assert_eq!((ours.stats().lent, pool.stats().lent), (0, 0));
    Ok(())
}

fn a_full_pool_holds_back_one_lane_and_loses_nothing(w: &Worker) -> Outcome {
    const COUNT: u32 = 12;
    let (pool, last) = (w.device_pool(PoolConfig::new(SMALL).most(2))?, w.size() - 1);
    let (arrived, refused) = (w.state(VecDeque::new())?, w.state(false)?);
    let keep =
        |_: &Worker, arrived: &mut VecDeque<_>, buffer: DeviceBuffer| arrived.push_back(buffer);
    if w.id() == 0 {
        let ours = outbound(&pool)?;
        for nth in 0..6 {
            arrived.send(w, last, keep, holding(&ours, &[nth])?);
        }
        // Two have arrived, and four fill the lane.
        let back = arrived.try_send(w, last, keep, holding(&ours, &[6])?).unwrap_err();
        // The way round, by the service thread, is open.
        let tell = |w: &Worker, refused: rankwire::State<bool>| {
            refused.send(w, w.size() - 1, |_, it, ()| *it = true, ())
        };
        w.send(w.service_of(0), tell, refused);
        arrived.send(w, last, keep, back);
        for nth in 7..COUNT {
            arrived.send(w, last, keep, holding(&ours, &[nth])?);
        }
        let stats = ours.stats();
        // Inside a rank, a sent buffer is busy until its copy has ended. A real driver may allocate
        // without waiting for that.
        let may_overtake = w.ranks() == 1 && StandIn::get().is_none();
        let returned = if may_overtake { 0 } else { stats.free + stats.busy };
        assert!(stats.lent + returned <= 6, "the sender did not wait: {stats:?}");
    } else if w.id() == last {
        w.wait_until(|| refused.with(w, |refused| *refused) && pool.stats().waiting == 1)?;
        linger(w)?;
        assert_eq!(arrived.with(w, |arrived| arrived.len()), 2);
        for nth in 0..COUNT {
            w.wait_until(|| arrived.with(w, |arrived| !arrived.is_empty()))?;
            assert_eq!(arrived.with(w, VecDeque::pop_front).map(read), Some(vec![nth]));
        }
    }
    Ok(())
}

fn calls_with_several_buffers_do_not_starve_each_other(w: &Worker) -> Outcome {
    let pool = w.device_pool(PoolConfig::new(SMALL).most(3))?;
    let ours = outbound(&pool)?;
    for round in 0..scaled(10, 2) as u32 {
        let pair = Parcel(holding(&ours, &[round])?, holding(&ours, &[w.id() as u32])?);
        let join =
            |_: &_, Parcel(a, b): Parcel<DeviceBuffer, DeviceBuffer>| [read(a), read(b)].concat();
        assert_eq!(w.call(0, join, pair).wait()?, [round, w.id() as u32]);
    }
    Ok(())
}

fn workers_that_send_each_other_all_their_buffers_go_on(w: &Worker) -> Outcome {
    let (count, rounds) = (scaled(100_000, 100), scaled(8, 2));
    let (pool, arrived) =
        (w.device_pool(PoolConfig::new(4 * count).most(1))?, w.state(Vec::new())?);
    let mut buffer = w.take_from(&pool)?;
    w.barrier()?;
    for round in 0..rounds {
        buffer.upload(&words(w.id() + round, count))?;
        arrived.send(w, far(w), |_, arrived, it: DeviceBuffer| arrived.push(read(it)), buffer);
        buffer = w.take_from(&pool)?;
    }
    drop(buffer);
    assert!(
        arrived
            .into_inner(w)?
            .into_iter()
            .eq((0..rounds).map(|round| words(far(w) + round, count)))
    );
    Ok(())
}

fn a_buffer_leaves_only_when_its_work_has_ended(w: &Worker) -> Outcome {
    let pool = w.device_pool(PoolConfig::new(SMALL).initial(2))?;
    if w.id() == 0 {
        let (kernel, stream) = (AddOne::load(pool.gpu())?, pool.gpu().context().new_stream()?);
        // Freeing this pool would wait for the gate.
        let ours = outbound(&pool)?;
        let (mut slow, quick) = (holding(&pool, &[1, 2])?, holding(&ours, &[9])?);
        let gate = Gate::shut(&stream)?;
        slow.write_on(&stream, |words| kernel.launch(&stream, words))??;
        let reply = w.call(far(w), contents, slow);
        linger(w)?;
        // Neither this worker nor other transfers wait for that kernel.
        assert_eq!(w.call(0, contents, quick).wait()?, [9]);
        drop(gate);
        assert_eq!(reply.wait()?, [2, 3]);
    }
    Ok(())
}

fn inside_one_pool_it_moves_by_reference(w: &Worker) -> Outcome {
    let gpu = w.nearest_gpu()?;
    let pool = w.rank_state(|| DevicePool::new(gpu, PoolConfig::new(SMALL).most(1)).unwrap())?;
    pool.with(w, |pool| w.receive_into(pool))?;
    w.barrier()?;
    if w.index() == 0 {
        // A copy would need a second buffer.
        let only = holding(&pool.with(w, |pool| (**pool).clone()), &[4])?;
        let back = w.call(w.id() + w.workers() - 1, |_, it: DeviceBuffer| it, only).wait()?;
        assert_eq!(read(back), [4]);
    }
    pool.into_inner(w)?;
    Ok(())
}

fn calls_that_each_hold_a_part_of_a_shared_pool_go_on(w: &Worker) -> Outcome {
    let gpu = w.nearest_gpu()?;
    let shared = w.rank_state(|| DevicePool::new(gpu, PoolConfig::new(SMALL).most(2)).unwrap())?;
    let pool = shared.with(w, |pool| (**pool).clone());
    w.receive_into(&pool)?;
    let parcel = || Outcome::Ok(Parcel(holding(&pool, &[1])?, holding(&outbound(&pool)?, &[2])?));
    let parcel = (w.index() < 2).then(parcel).transpose()?;
    w.barrier()?;
    if let Some(parcel) = parcel {
        let both =
            |_: &Worker, Parcel(a, b): Parcel<DeviceBuffer, DeviceBuffer>| [read(a), read(b)];
        assert_eq!(w.call(w.id(), both, parcel).wait()?, [[1], [2]]);
    }
    Ok(shared.into_inner(w).map(drop)?)
}

fn between_workers_of_a_rank_it_takes_one_copy_on_the_gpus(w: &Worker) -> Outcome {
    let bytes = scaled(3 << 20, SMALL);
    let pool = w.device_pool(PoolConfig::new(bytes).initial(1))?;
    let (ours, sent) = (outbound(&pool)?, words(1, bytes / 4));
    let copied = |stand_in: StandIn| {
        let counts = stand_in.counts();
        (counts.device_bytes_copied, counts.pinned_bytes_copied)
    };
    // The sender itself is among them, and with two GPUs, workers on both.
    for to in (0..w.workers()).filter(|_| w.id() == 0) {
        let before = StandIn::get().map(copied);
        assert!(w.call(to, contents, holding(&ours, &sent)?).wait()? == sent);
        let expected = before.map(|(on_gpus, pinned)| (on_gpus + bytes, pinned));
        assert_eq!(StandIn::get().map(copied), expected, "to worker {to}");
    }
    Ok(w.barrier()?)
}

/// Each worker's GPU runs a kernel that ends only after the transfers, as one of NCCL's may.
fn a_transfer_passes_kernels_that_wait_for_it(w: &Worker) -> Outcome {
    let (bytes, blocking_calls) =
        (scaled(5 << 20, SMALL), || StandIn::get().map(|it| it.counts().blocking_calls));
    let pool = w.device_pool(PoolConfig::new(bytes).initial(2).most(2))?;
    let (stream, buffer) =
        (pool.gpu().context().new_stream()?, holding(&pool, &words(w.id(), bytes / 4))?);
    w.barrier()?;
    let (before, gate) = (blocking_calls(), Gate::shut(&stream)?);
    w.barrier()?;
    assert!(w.call(far(w), contents, buffer).wait()? == words(w.id(), bytes / 4));
    w.barrier()?;
    assert_eq!(blocking_calls(), before);
    drop(gate);
    Ok(w.barrier()?)
}

fn a_worker_runs_calls_while_its_pool_grows(w: &Worker) -> Outcome {
    let pool = w.device_pool(PoolConfig::new(SMALL))?;
    let (ours, gate) = (outbound(&pool)?, w.state(None)?);
    let (stream, buffer) = (pool.gpu().context().new_stream()?, holding(&ours, &[3])?);
    // The call comes by the service thread, since the lane of the buffer is paused.
    let open_later = || {
        let relay = |w: &Worker, gate: rankwire::State<Option<Gate>>| {
            gate.send(w, w.caller(), |_, gate, ()| *gate = None, ())
        };
        w.send(w.service_of(w.rank()), relay, gate);
    };
    w.barrier()?;
    if w.id() == 0 {
        let shut = Gate::shut(&stream)?;
        gate.with(w, |gate| *gate = Some(shut));
        let reply = w.call(0, contents, buffer);
        w.wait_until(|| pool.stats().waiting == 1 || pool.stats().free == 1)?;
        open_later();
        assert_eq!(reply.wait()?, [3]);
        w.wait_until(|| gate.with(w, |gate| gate.is_none()))?;

        let (_only, shut) = (w.take_from(&pool)?, Gate::shut(&stream)?);
        gate.with(w, |gate| *gate = Some(shut));
        open_later();
        w.take_from(&pool)?;
    }
    Ok(w.barrier()?)
}

fn a_barrier_does_not_wait_for_the_freeing_of_a_sent_buffer(w: &Worker) -> Outcome {
    let pool = w.device_pool(PoolConfig::new(SMALL).initial(1))?;
    let (stream, orphan) = (pool.gpu().context().new_stream()?, holding(&outbound(&pool)?, &[5])?);
    w.barrier()?;
    let gate = Gate::shut(&stream)?;
    w.barrier()?;
    let _kept = match w.id() {
        0 => {
            w.send(far(w), |_, _: DeviceBuffer| (), orphan);
            None
        }
        _ => Some(orphan),
    };
    w.barrier()?;
    drop(gate);
    Ok(())
}

fn staging_memory_whose_wait_failed_is_replaced(w: &Worker) -> Outcome {
    let Some(stand_in) = StandIn::get() else {
        return skip("a real driver cannot be told to fail");
    };
    let pool = w.device_pool(PoolConfig::new(SMALL).initial(2))?;
    if w.id() == 0 {
        let (first, second) = (holding(&pool, &[1])?, holding(&pool, &[2])?);
        let pins = stand_in.counts().ranges;
        stand_in.pause(true);
        stand_in.fail(c"cuEventSynchronize", 0, OPERATING_SYSTEM);
        let reply = w.call(far(w), contents, first);
        w.wait_until(|| stand_in.counts().failures_to_come == 0)?;
        stand_in.fail(c"cuEventQuery", 0, OPERATING_SYSTEM);
        assert_error(reply.wait(), ErrorKind::Gpu, &["OPERATING_SYSTEM"]);
        stand_in.pause(false);
        assert_eq!(w.call(far(w), contents, second).wait()?, [2]);
        assert_eq!(stand_in.counts().ranges, pins + 1);
    }
    Ok(w.barrier()?)
}

fn chunks_overlap_and_pass_through_pinned_memory(w: &Worker) -> Outcome {
    let Some(stand_in) = StandIn::get() else { return skip("a real driver does not count copies") };
    let bytes = scaled(8 << 20, 1 << 20);
    let pool = w.device_pool(PoolConfig::new(bytes).initial(1))?;
    let before = stand_in.counts().pinned_bytes_copied;
    let (sent, arrived) = (words(0, bytes / 4), w.state(None)?);
    if w.id() == 0 {
        let buffer = holding(&pool, &sent)?;
        stand_in.pause(true);
        arrived.send(w, far(w), |_, arrived, buffer: DeviceBuffer| *arrived = Some(buffer), buffer);
        w.wait_until(|| stand_in.counts().copies_queued == 4)?;
        stand_in.pause(false);
        // The rest needs no attention from the sender.
        compute_until(|| pool.stats().lent == 0);
    }
    let arrived = arrived.into_inner(w)?;
    let copied = if w.index() == 0 { stand_in.counts().pinned_bytes_copied - before } else { 0 };
    assert_eq!(w.all_reduce(copied, |a, b| a + b)?, 2 * bytes);
    assert!(arrived.map(read) == (far(w) == 0).then_some(sent));
    Ok(())
}

#[derive(Deserialize)]
struct Unencodable;

impl Serialize for Unencodable {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("not today"))
    }
}

fn refusals_reach_the_caller_and_free_both_ends(w: &Worker) -> Outcome {
    let pool = w.device_pool(PoolConfig::new(SMALL).most(1))?;
    let ours = DevicePool::new(pool.gpu(), PoolConfig::new(2 * SMALL))?;
    let (to, small) = (far(w), || holding(&ours, &[1]));
    assert_error(w.call(to, contents, ours.take()?).wait(), ErrorKind::Memory, &["8 KiB", "4 KiB"]);
    let two = w.call(to, |_, _: Parcel<DeviceBuffer, DeviceBuffer>| (), Parcel(small()?, small()?));
    assert_error(two.wait(), ErrorKind::Memory, &["2 buffers", "only 1"]);
    let unsent =
        w.call(to, |_, _: Parcel<Unencodable, DeviceBuffer>| (), Parcel(Unencodable, small()?));
    assert_error(unsent.wait(), ErrorKind::Codec, &["not today"]);
    let panics =
        |_: &_, _: DeviceBuffer| -> () { std::panic::resume_unwind(Box::new("on purpose")) };
    assert_error(w.call(to, panics, small()?).wait(), ErrorKind::Handler, &["on purpose"]);
    drop(w.call(to, |_, it: DeviceBuffer| it, holding(&ours, &[1])?));
    w.barrier()?;

    match StandIn::get() {
        Some(stand_in) if w.id() == 0 => {
            let buffer = small()?;
            stand_in.fail(c"cuMemcpyAsync", 0, OPERATING_SYSTEM);
            assert_error(
                w.call(to, contents, buffer).wait(),
                ErrorKind::Gpu,
                &["OPERATING_SYSTEM"],
            );
            assert_eq!(w.call(to, contents, small()?).wait()?, [1]);
        }
        None if w.id() == 0 => skip("a real driver cannot be told to fail a transfer")?,
        _ => {}
    }
    w.barrier()?;

    // The pool closes while a one-way call waits for it. Collectives would wait behind that call.
    let held = pool.take()?;
    w.barrier()?;
    let sender = w.id() < to;
    if sender {
        w.send(to, |_, _: DeviceBuffer| unreachable!(), small()?);
        assert_error(w.wait_until(|| false), ErrorKind::Closed, &["dropped", "is closed"]);
    } else {
        w.wait_until(|| pool.stats().waiting == 1)?;
        pool.close();
    }
    drop(held);
    w.barrier()?;
    assert_eq!((ours.stats().lent, pool.stats().lent), (0, 0));
    Ok(())
}
