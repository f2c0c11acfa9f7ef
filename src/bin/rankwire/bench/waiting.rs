//! What waiting costs, and what not waiting costs.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::{Bench, Measurement, Outcome};

/// The busiest rank counts. All but the first wait in a barrier, while the first waits for a slow
/// handler.
pub fn idle(bench: &Bench<'_>) -> Outcome {
    const WAIT: Duration = Duration::from_secs(2);
    let w = bench.w;
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    w.barrier()?;
    let (start, used) = (Instant::now(), cpu_time()?);
    if bench.is_first() {
        w.call_helper(bench.last(), |()| std::thread::sleep(WAIT), ()).wait()?;
    }
    w.barrier()?;
    let share = w.all_reduce((cpu_time()? - used).div_duration_f64(start.elapsed()), f64::max)?;
    bench.record(Measurement::alone("idle", "% of a core", vec![100.0 * share]));
    Ok(())
}

/// The target reports to the sender's service thread, so that one clock times it all.
pub fn linger(bench: &Bench<'_>) -> Outcome {
    const COMPUTATION: Duration = Duration::from_millis(50);
    let w = bench.w;
    let heard = w.rank_state(|| Mutex::new(None))?;
    let mut delays = Vec::new();
    for _ in 0..bench.rounds {
        let start = Instant::now();
        if bench.is_first() {
            w.send(
                bench.last(),
                |w, heard: rankwire::State<std::sync::Arc<Mutex<Option<Instant>>>>| {
                    heard.send(
                        w,
                        w.service_of(0),
                        |_, heard, ()| *heard.lock().unwrap() = Some(Instant::now()),
                        (),
                    );
                },
                heard,
            );
            while start.elapsed() < COMPUTATION {}
        }
        w.barrier()?;
        delays.extend(
            heard
                .with(w, |heard| heard.lock().unwrap().take())
                .map(|at| 1e3 * (at - start).as_secs_f64()),
        );
    }
    if bench.is_first() {
        bench.record(Measurement::alone("linger", "ms", delays));
    }
    Ok(())
}
