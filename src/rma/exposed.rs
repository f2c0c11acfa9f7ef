//! Exposing buffers, and taking them back.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::lease;
use super::region::Region;
use super::table::{region_table, region_table_if_any};
use crate::call::Reply;
use crate::error::{BoxError, Error, ErrorKind, Result};
use crate::memory::{Buffer, RegionId, RegionTable};
use crate::platform::blocking_pool::try_run_blocking;
use crate::platform::simulation;
use crate::worker::Worker;

impl Worker {
    /// Opens a buffer to one-sided access by every thread that is given its [`Region`].
    ///
    /// ```
    /// # rankwire::run(rankwire::Config::new().standalone().workers(3), |w| {
    /// let mine = w.expose(w.buffer::<u64>(w.size())?)?;
    /// for region in w.all_gather(mine.region())? {
    ///     region.put(w, w.id(), &[10 * w.id() as u64]).wait()?;
    /// }
    /// w.barrier()?;
    /// assert_eq!(*mine.release(w).wait()?, [0, 10, 20]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn expose<T: Pod>(&self, buffer: Buffer<T>) -> Result<Exposed<T>> {
        retire_abandoned_regions(self);
        let (table, len) = (region_table(self), buffer.len());
        let id = table.expose(buffer.into_block(self.allocator())?, size_of::<T>())?;
        Ok(Exposed {
            region: Region::new(self.id(), id, len),
            table: table.clone(),
            is_released: false,
        })
    }
}

/// Frees the buffers of this rank's dropped `Exposed`s. That takes calls, which a drop cannot make.
#[inline]
pub(crate) fn retire_abandoned_regions(w: &Worker) {
    if let Some(table) = region_table_if_any(w) {
        for id in table.take_abandoned() {
            drop(w.call_async(w.service_of(w.rank()), retire::<u8>, id));
        }
    }
}

/// Revokes a region's leases, waits for the copies under way, and returns its buffer. It runs on the
/// service thread, whose lanes order the revocations behind the grants.
async fn retire<T: Pod>(w: &Worker, id: RegionId) -> Result<Buffer<T>, BoxError> {
    let table = region_table(w);
    let revocations: Vec<_> =
        table.close(id).into_iter().map(|rank| lease::revoke(w, rank, id)).collect();
    for revocation in revocations {
        revocation.await?;
    }
    if table.is_in_use(id) {
        // A copy may be long, or its process stopped. If no helper is free, this thread waits.
        let table = table.clone();
        if let Some(block) = try_run_blocking(move || table.retire(id)) {
            return Ok(Buffer::new(block.await));
        }
    }
    Ok(Buffer::new(table.retire(id)))
}

/// The owner's side of an exposed buffer, made by [`Worker::expose`].
///
/// Others may write the buffer at any time, so even the owner reaches it only by copy. Dropping this
/// ends the exposure too, but other hosts may go on using the region until the next barrier, which
/// frees the buffer.
///
/// ```
/// # rankwire::run(rankwire::Config::new().standalone(), |w| {
/// let own = w.expose(w.buffer::<u8>(3)?)?;
/// own.write(1, &[7, 8])?;
/// assert_eq!(*own.release(w).wait()?, [0, 7, 8]);
/// # Ok(()) }).unwrap();
/// ```
#[must_use = "dropping it ends the exposure"]
pub struct Exposed<T> {
    region: Region<T>,
    table: Arc<RegionTable>,
    is_released: bool,
}

impl<T: Pod> Exposed<T> {
    /// Returns the handle through which other threads reach the buffer.
    pub fn region(&self) -> Region<T> {
        self.region
    }

    /// Copies items out, starting at `offset`.
    pub fn read(&self, offset: usize, into: &mut [T]) -> Result<()> {
        // A body may spin here until a put has landed.
        simulation::switch_point();
        let start = self.region.byte_offset(offset, into.len())?;
        let access = self.table.access(self.region.id);
        access
            .and_then(|access| access.read(start, bytemuck::cast_slice_mut(into)))
            .ok_or_else(|| self.region.closed_error())
    }

    /// Copies items in, starting at `offset`.
    pub fn write(&self, offset: usize, items: &[T]) -> Result<()> {
        let start = self.region.byte_offset(offset, items.len())?;
        let access = self.table.access(self.region.id);
        access
            .and_then(|access| access.write(start, bytemuck::cast_slice(items)))
            .ok_or_else(|| self.region.closed_error())
    }

    /// Ends the exposure, and gives the buffer back. Each access in flight either finishes first or
    /// fails, and every access after the reply fails. No other worker's attention is needed.
    pub fn release(mut self, w: &Worker) -> Reply<Buffer<T>> {
        if !Arc::ptr_eq(&self.table, region_table(w)) {
            return Reply::ready(
                w,
                Err(Error::new(ErrorKind::Usage, "this buffer was exposed in another job")),
            );
        }
        self.is_released = true;
        self.table.close(self.region.id);
        w.call_async(w.service_of(w.rank()), retire::<T>, self.region.id)
    }
}

impl Exposed<u8> {
    /// Lets `rank` use RDMA from its first access, if it can. Only the service thread may call this.
    pub(crate) fn lease_to(&self, w: &Worker, rank: usize) {
        lease::grant(w, self.region.id, rank);
    }

    /// Copies a range to the same offsets of `target`. All such copies must end before `release`.
    pub(crate) fn copy_to(
        &self,
        w: &Worker,
        range: std::ops::Range<usize>,
        target: Region<u8>,
    ) -> Reply<()> {
        self.region.copy_to(w, range, target)
    }
}

impl<T> Drop for Exposed<T> {
    fn drop(&mut self) {
        if !self.is_released {
            self.table.abandon(self.region.id);
        }
    }
}

impl<T> fmt::Debug for Exposed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposed").field(&self.region).finish()
    }
}
