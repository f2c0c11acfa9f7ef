//! A seeded random mix of all operations, checked against a sequential model.
//!
//! Every worker derives the program of every worker from the seed, and so knows what to expect. In a
//! phase it interleaves calls, one-sided accesses, multicasts, container operations and collectives.
//! A phase ends with a barrier, after which all its effects must be there.

mod calls;
mod collectives;
mod containers;
mod ledger;
mod multicast;
mod phase;
mod regions;

use fastrand::Rng;
use rankwire::{BoxError, Worker};

use calls::Calls;
use containers::Containers;
use ledger::Ledger;
use multicast::Multicasts;
use phase::Phase;
use regions::Regions;

#[derive(Clone, Copy)]
enum Step {
    Call,
    Access,
    Release,
    Multicast,
    Container,
    Collective,
    Progress,
}

/// Runs this worker's part of the program of `seed`. It panics where a guarantee is broken.
pub fn body(w: &Worker, seed: u64) -> Result<(), BoxError> {
    let mut rng = Rng::with_seed(seed);
    let ledger = Ledger::new(w)?;
    let mut calls = Calls::new(w, ledger)?;
    let mut regions = Regions::new(w)?;
    let mut multicasts = Multicasts::new(w)?;
    let mut containers = Containers::new(w, &mut rng)?;

    for number in 0..rng.usize(6..=10) {
        let phase = &mut Phase::new(w, ledger, number, rng.fork());
        let mut steps = vec![Step::Call; calls.plan(phase) - 1];
        // This call races with the workers that are still ending the last phase.
        calls.step(phase);
        steps.extend(vec![Step::Multicast; multicasts.plan(phase)?]);
        steps.extend(vec![Step::Access; regions.plan(phase)?]);
        steps.extend(vec![Step::Container; containers.plan(phase)]);
        steps.extend(vec![Step::Collective; phase.common.usize(0..=3)]);
        steps.extend([Step::Release, Step::Progress, Step::Progress]);
        phase.own.shuffle(&mut steps);
        for step in steps {
            match step {
                Step::Call => calls.step(phase),
                Step::Access => regions.step(phase)?,
                Step::Release => regions.release_early(phase),
                Step::Multicast => multicasts.step(phase),
                Step::Container => containers.step(phase)?,
                Step::Collective => collectives::step(phase)?,
                Step::Progress => phase.progress()?,
            }
        }

        match phase.common.u8(0..3) {
            0 => containers.barrier_and_query(phase)?,
            _ => ledger.collective(w, || w.barrier())?,
        }
        // These checks come before any wait, in which work that the barrier missed could finish.
        phase.check_quiescent();
        calls.check(phase);
        multicasts.check_quiescent();
        let contents = regions.contents(w)?;
        containers.check(w)?;

        phase.wait_for_kept()?;
        multicasts.check_subscriptions(w)?;
        // It has a collective, which keeps what follows apart from the checks above.
        regions.check(phase, contents)?;
        multicasts.close(w)?;
    }
    containers.finish(w)?;
    assert_eq!(
        ledger.take_arrivals(w, w.id(), usize::MAX),
        [0u64; 0],
        "calls ran after their phase"
    );
    Ok(())
}
