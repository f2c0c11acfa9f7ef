//! Awaiting GPU work.

use crate::error::Result;
use crate::platform::blocking_pool::run_blocking;
use crate::sys::cuda::{Event, Memory};

/// Completes when `event` has happened. A helper thread does the waiting, since the driver's
/// callbacks would not come after a failure.
pub(crate) async fn wait_for(event: Event) -> Result<()> {
    if event.is_complete() { Ok(()) } else { run_blocking(move || event.wait()).await? }
}

/// Completes when the work that is pending on `memory` has ended.
pub(crate) async fn wait_for_work(memory: &Memory) -> Result<()> {
    for work in memory.pending()? {
        wait_for(work).await?;
    }
    Ok(())
}
