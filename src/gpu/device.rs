//! The GPUs of this process, and their budgets.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex};

use cudarc::driver::CudaContext;

use super::budget::{Budget, Limit};
use crate::error::{Error, ErrorKind, Result};
use crate::log::report;
use crate::memory::explain_cgroup;
use crate::platform::simulation;
use crate::sys::cgroup::{MemoryCgroup, Paging};
use crate::sys::cuda;
use crate::sys::limits::{available_host_memory, host_sizes};
use crate::sys::sync::lock;
use crate::units::Size;

/// A GPU. Its primary context, which the CUDA runtime and other libraries use too, is kept from
/// the first use until the process ends.
///
/// ```no_run
/// # use rankwire::gpu::*;
/// for ordinal in 0..Gpu::count()? {
///     let gpu = Gpu::new(ordinal)?;
///     println!("{} has {} bytes", gpu.name(), gpu.total_bytes());
/// }
/// # Ok::<(), rankwire::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Gpu(&'static GpuInner);

struct GpuInner {
    device: cuda::Device,
    budget: Budget,
}

/// The GPUs that this process has opened, by ordinal.
static OPENED: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());

impl Gpu {
    /// Counts the GPUs that the process sees. If there is none, the error says why.
    pub fn count() -> Result<usize> {
        simulation::refuse("a GPU")?;
        cuda::count()
    }

    /// Opens the GPU with this number, among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn new(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            let message = format!("there is no GPU {ordinal}: this process sees {count}");
            return Err(Error::new(ErrorKind::Gpu, message));
        }
        let mut opened = lock(&OPENED);
        if let Some(&gpu) = opened.get(&ordinal) {
            return Ok(gpu);
        }
        let device = cuda::Device::open(ordinal)?;
        let budget = Budget::new(format!("GPU {ordinal}"), device.properties.total_bytes);
        Ok(*opened.entry(ordinal).or_insert(Self(Box::leak(Box::new(GpuInner { device, budget })))))
    }

    /// The GPU's number in this process.
    pub fn ordinal(self) -> usize {
        self.0.device.ordinal()
    }

    /// The GPU's model, as the driver names it.
    pub fn name(self) -> &'static str {
        &self.0.device.properties.name
    }

    /// The size of the GPU's memory.
    pub fn total_bytes(self) -> usize {
        self.0.device.properties.total_bytes
    }

    /// The budget that the GPU's device pools draw on. The limit is all its memory, until it is set.
    pub fn budget(self) -> &'static Budget {
        &self.0.budget
    }

    /// The GPU's primary context, for streams and kernels of your own.
    pub fn context(self) -> &'static Arc<CudaContext> {
        &self.0.device.context
    }

    pub(crate) fn device(self) -> &'static cuda::Device {
        &self.0.device
    }

    /// Lets this GPU and all other open ones copy straight to each other, where they can.
    pub(crate) fn enable_peer_access(self) {
        let others: Vec<_> = lock(&OPENED).values().copied().filter(|&gpu| gpu != self).collect();
        for (from, to) in others.into_iter().flat_map(|other| [(self, other), (other, self)]) {
            if let Err(error) = from.device().enable_access_to(to.device()) {
                report!(info, "copies will pass through the host: {error}");
            }
        }
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal() == other.ordinal()
    }
}

impl Eq for Gpu {}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.ordinal(), self.name())
    }
}

/// The budget that the pinned pools of this process draw on. The limit is half the host's memory
/// until it is set, since pinned pages cannot be swapped out. Whatever the limit, a pool grows only
/// into memory that the host and the job's control group still have.
pub fn pinned_budget() -> &'static Budget {
    static BUDGET: LazyLock<Budget> = LazyLock::new(|| {
        let budget = Budget::new("pinned memory", host_sizes().memory);
        budget.set_limit(Limit::Fraction(0.5)).expect("it is a fraction");
        budget
    });
    &BUDGET
}

/// Checks that pinning `bytes` more gets no process killed. Each process has its own budget, and only
/// the kernel knows the sum.
pub(super) fn check_room_to_pin(bytes: usize) -> Result<()> {
    let of_cgroup = MemoryCgroup::own().and_then(|cgroup| {
        let left = cgroup.room(Paging::Pinned);
        (left < bytes).then(|| explain_cgroup(&cgroup, left))
    });
    let of_host = || {
        let left = available_host_memory().filter(|&left| left < bytes)?;
        Some(format!("the host has {} left. Trim a pool, here or in another rank.", Size(left)))
    };
    of_cgroup.or_else(of_host).map_or(Ok(()), |why| {
        Err(Error::new(ErrorKind::Memory, format!("cannot pin {}: {why}", Size(bytes))))
    })
}
