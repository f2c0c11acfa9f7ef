//! The simulated platform: threads that take turns in an order drawn from a seed, on a virtual clock.
//!
//! Each simulated thread is a real one, so bodies may block and thread-locals work, but only one runs
//! at a time. It gives up its turn when it blocks, and may lose it at a *switch point*. Between those
//! it takes no virtual time, and reading the clock changes nothing, so logging cannot alter a run.
//!
//! No lock of `std` may be held across a switch point: the next thread would block on it for real,
//! and keep the turn for ever.
//!
//! | File | Job |
//! | --- | --- |
//! | `delays` | How long steps take, and which threads are slow |
//! | `run_queue` | Which thread runs next, and when |
//! | `scheduler` | Passing the turn between real threads |
//! | `current` | The calling thread's simulation, if it is in one |
//! | `supervisor` | Running a simulation within a limit of real time |

mod current;
mod delays;
mod run_queue;
mod scheduler;
mod supervisor;

pub(crate) use current::{KeepsTurn, Preemption, current, is_active, refuse, switch_point};
pub(crate) use delays::rare_delay;
pub(crate) use run_queue::{Event, Process, Trace};
pub(crate) use scheduler::SimulatedThread;
pub(crate) use supervisor::{Limits, run};
