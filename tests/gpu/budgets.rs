//! Budgets, alone and under pools.

use std::sync::Barrier;
use std::thread;

use rankwire::ErrorKind;
use rankwire::gpu::{Budget, DevicePool, Gpu, Limit, PinnedPool, PoolConfig, pinned_budget};

use crate::common::suite::compute_until;
use crate::common::{Outcome, assert_error};
use crate::driver::with_gpu;

fn figures(budget: &Budget) -> (usize, usize, usize) {
    let usage = budget.usage();
    (usage.reserved, usage.allocated, usage.peak)
}

#[test]
fn of_two_threads_that_reserve_60_of_100_exactly_one_succeeds() {
    for _ in 0..200 {
        let (budget, start) = (Budget::new("a device", 100), Barrier::new(2));
        let reserve = || {
            start.wait();
            budget.reserve(60)
        };
        let outcomes =
            thread::scope(|scope| [scope.spawn(reserve), scope.spawn(reserve)].map(|it| it.join()));
        assert_eq!(outcomes.iter().flatten().filter(|outcome| outcome.is_ok()).count(), 1);
        assert_eq!(figures(&budget), (60, 0, 60));
    }
}

#[test]
fn reservations_return_unless_committed_and_refusals_change_nothing() -> Outcome {
    let budget = Budget::new("a device", 1000);
    budget.set_limit(Limit::Fraction(0.1))?;
    drop(budget.reserve(70)?);
    assert_eq!(figures(&budget), (0, 0, 70));

    let (kept, reserved) = (budget.reserve(30)?.commit(), budget.reserve(50)?);
    let words =
        ["21 bytes of a device", "30 bytes is allocated", "50 bytes reserved", "is 100 bytes"];
    assert_error(budget.reserve(21), ErrorKind::Memory, &words);
    assert_error(budget.reserve(usize::MAX), ErrorKind::Memory, &[]);
    for bad in
        [Limit::Bytes(1001), Limit::Fraction(1.5), Limit::Fraction(-0.1), Limit::Fraction(f64::NAN)]
    {
        assert_error(budget.set_limit(bad), ErrorKind::Config, &["1000 bytes"]);
    }
    assert_eq!((figures(&budget), budget.usage().limit), ((50, 30, 80), 100));

    budget.set_limit(Limit::Bytes(10))?;
    assert_error(budget.reserve(1), ErrorKind::Memory, &[]);
    let late = reserved.commit();
    assert_eq!(figures(&budget), (0, 80, 80));
    drop((kept, late));
    assert_eq!(figures(&budget), (0, 0, 80));
    Ok(())
}

#[test]
fn a_share_stays_with_the_thread_that_reserved() -> Outcome {
    let budget = Budget::new("a device", 100);
    let other = budget.clone();
    let loader = thread::Builder::new().name("loader".to_owned());
    let theirs = loader.spawn(move || other.reserve(40))?.join().unwrap()?.commit();
    let _ours = budget.reserve(5)?;
    let shares = budget.usage().shares;
    assert_eq!((shares[0].thread.name(), shares[0].bytes), (Some("loader"), 40));
    assert_eq!((shares[1].thread.id(), shares[1].bytes), (thread::current().id(), 5));
    drop(theirs);
    assert_eq!(budget.usage().shares.len(), 1);
    Ok(())
}

#[test]
fn snapshots_add_up_while_threads_come_and_go() {
    let budget = Budget::new("a device", 100);
    let churn = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..5000 {
            let reservation = budget.reserve(random.usize(..70));
            let _allocation = reservation.ok().filter(|_| random.bool()).map(|it| it.commit());
            let usage = budget.usage();
            let held = usage.reserved + usage.allocated;
            assert_eq!(usage.shares.iter().map(|share| share.bytes).sum::<usize>(), held);
            assert!(held <= usage.peak && usage.peak <= 100);
        }
    };
    thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || churn(seed))));
    assert!(budget.usage().shares.is_empty());
}

#[test]
fn an_unknown_gpu_is_an_error_that_changes_nothing() {
    with_gpu(|gpu| {
        let (count, before) = (Gpu::count()?, figures(gpu.budget()));
        for ordinal in [count, 1 << 32] {
            assert_error(
                Gpu::new(ordinal),
                ErrorKind::Gpu,
                &[&format!("no GPU {ordinal}"), &format!("sees {count}")],
            );
        }
        assert_eq!((Gpu::count()?, figures(gpu.budget())), (count, before));
        gpu.budget().set_limit(Limit::Fraction(0.5))?;
        assert_eq!(Gpu::new(0)?.budget().usage().limit, gpu.total_bytes() / 2);
        Ok(())
    });
}

#[test]
fn pools_share_a_budget_and_wait_for_it() {
    with_gpu(|gpu| {
        gpu.budget().set_limit(Limit::Bytes(3000))?;
        let idle = DevicePool::new(gpu, PoolConfig::new(1000).initial(2))?;
        let pool = DevicePool::new(gpu, PoolConfig::new(1000))?;
        let _pinned = PinnedPool::new(gpu, PoolConfig::new(5000).initial(1))?;
        let _first = pool.take()?;
        assert_eq!(
            (gpu.budget().usage().allocated, pinned_budget().usage().allocated),
            (3000, 5000)
        );
        assert!(pool.try_take()?.is_none());
        let empty = DevicePool::new(gpu, PoolConfig::new(1000))?;
        assert_error(empty.take(), ErrorKind::Memory, &["GPU 0", "the limit is 2.9 KiB"]);

        let taker = pool.clone();
        let waiter = thread::spawn(move || taker.take());
        compute_until(|| pool.stats().waiting == 1);
        assert_eq!(idle.trim(1), 1);
        let _second = waiter.join().unwrap()?;
        assert_eq!((pool.stats().lent, gpu.budget().usage().allocated), (2, 3000));
        Ok(())
    });
}

/// The budget knows only this process, and other ranks pin memory too.
#[test]
fn a_pinned_pool_grows_only_into_memory_that_the_host_has_left() {
    with_gpu(|gpu| {
        pinned_budget().set_limit(Limit::Fraction(1.0))?;
        let config = PoolConfig::new(pinned_budget().usage().limit - (1 << 20));
        let buffer = PinnedPool::new(gpu, config).and_then(|pool| pool.take());
        assert_error(buffer, ErrorKind::Memory, &["cannot pin", " left"]);
        Ok(())
    });
}
