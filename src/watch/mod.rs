//! The watcher: a thread in each rank that runs none of the program's code, and so can always
//! answer. It checks the links, spreads the news of a broken one, finds and reports stalls,
//! and trims idle memory.
//!
//! Watchers call only each other. No barrier counts their calls, and their epoch never changes.
//!
//! Each file uses only those before it in this order:
//!
//! | File | Job |
//! | --- | --- |
//! | `observer` | Sampling the rank's threads, to find what has lasted |
//! | `snapshot` | Describing the rank's threads to another watcher |
//! | `stall_report` | The words of a report |
//! | `stall_query` | Gathering the ranks' snapshots |
//! | `watcher` | The main loop |

mod observer;
mod snapshot;
mod stall_query;
mod stall_report;
mod watcher;

pub(crate) use watcher::{GRACE_AFTER_FAILURE, run_watcher};
