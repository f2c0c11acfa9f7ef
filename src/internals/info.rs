//! The facts that `rankwire info` shows.

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::config::{Config, Setting, Settings};
use crate::error::BoxError;
use crate::memory::scarce_locked_memory;
use crate::runtime::{Binding, Runtime};
use crate::sys::cgroup::{CpuQuota, MemoryCgroup};
use crate::sys::process::host_name;
use crate::sys::{limits, sched, topology};
use crate::transport::net::PortInUse;

/// The hardware, limits and settings that a rank finds before it starts.
#[derive(Serialize, Deserialize)]
pub struct SystemInfo {
    pub host: String,
    /// The NUMA zones with CPUs that the rank may use.
    pub zones: Vec<ZoneInfo>,
    pub ports: Vec<PortInfo>,
    /// Why devices are missing from `ports`.
    pub device_faults: Vec<String>,
    pub gpus: Vec<GpuInfo>,
    /// Why `gpus` is empty, if that is due to an error.
    pub gpu_fault: Option<String>,
    /// Why GPUs that the driver counts are missing from `gpus`.
    pub unusable_gpus: Vec<String>,
    pub limits: LimitsInfo,
    pub settings: Vec<Setting>,
}

#[derive(Serialize, Deserialize)]
pub struct ZoneInfo {
    pub id: usize,
    pub cpus: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct PortInfo {
    pub device: String,
    pub port: u8,
    pub active: bool,
    /// The link's speed in Mb/s, or 0 if it is unknown.
    pub megabits: u32,
    /// The kernel driver. Empty if it is unknown.
    pub driver: String,
    /// Why rankwire cannot use the device, if it cannot.
    pub defect: Option<String>,
    pub zone: Option<usize>,
    pub mtu_bytes: usize,
    pub gids: Vec<GidInfo>,
}

#[derive(Serialize, Deserialize)]
pub struct GidInfo {
    pub index: u8,
    pub address: String,
    pub kind: String,
}

#[derive(Serialize, Deserialize)]
pub struct GpuInfo {
    pub ordinal: usize,
    pub name: String,
    pub memory_bytes: usize,
    /// 32 hexadecimal digits.
    pub uuid: String,
    pub zone: Option<usize>,
}

/// The resource limits of the process. `None` is no limit.
#[derive(Serialize, Deserialize)]
pub struct LimitsInfo {
    pub locked_memory_bytes: Option<u64>,
    /// Whether `CAP_IPC_LOCK` lifts that limit.
    pub may_lock_more: bool,
    /// Whether that limit is low enough to slow a job over verbs.
    pub locked_memory_is_scarce: bool,
    pub host_memory_bytes: usize,
    /// What the processes of the rank's control group may use together.
    pub cgroup_memory_bytes: Option<usize>,
    pub cgroup_cpus: Option<f64>,
    pub strict_overcommit: bool,
    pub address_space_bytes: Option<u64>,
    pub open_files: Option<u64>,
    pub threads: Option<u64>,
}

/// What start-up chose for a rank.
#[derive(Serialize, Deserialize)]
pub struct StartupInfo {
    pub threads: Vec<Thread>,
    /// The transport to each rank: `shm`, `verbs` or `mpi`.
    pub transports: Vec<String>,
    /// Whether calls are batched for each host.
    pub is_routed: bool,
    pub port: Option<PortInUse>,
}

#[derive(Serialize, Deserialize)]
pub struct Thread {
    pub name: String,
    /// The thread's CPUs. Empty if it is not pinned.
    pub cpus: Vec<usize>,
    pub zone: Option<usize>,
}

/// Describes the calling process's surroundings. It loads the GPU driver only if `with_gpus` is set.
pub fn system_info(config: &Config, with_gpus: bool) -> SystemInfo {
    let mut cpus = topology::describe(&sched::allowed_cpus().unwrap_or_default());
    cpus.sort_by_key(|cpu| (cpu.zone, cpu.id));
    let zone = |cpus: &[topology::Cpu]| ZoneInfo {
        id: cpus[0].zone,
        cpus: cpus.iter().map(|cpu| cpu.id).collect(),
    };
    let (ports, device_faults) = ports();
    let (gpus, unusable_gpus, gpu_fault) = match with_gpus.then(gpus) {
        None => Default::default(),
        Some(Err(error)) => (Vec::new(), Vec::new(), Some(error.to_string())),
        Some(Ok((gpus, unusable))) => {
            let fault = unusable.first().filter(|_| gpus.is_empty()).cloned();
            (gpus, unusable, fault)
        }
    };
    let locked_memory_bytes = getrlimit(Resource::Memlock).current;
    SystemInfo {
        host: host_name(),
        zones: cpus.chunk_by(|a, b| a.zone == b.zone).map(zone).collect(),
        ports,
        device_faults,
        gpus,
        gpu_fault,
        unusable_gpus,
        limits: LimitsInfo {
            locked_memory_bytes,
            may_lock_more: locked_memory_bytes.is_some() && limits::locked_memory_limit().is_none(),
            locked_memory_is_scarce: scarce_locked_memory(),
            host_memory_bytes: limits::host_sizes().memory,
            cgroup_memory_bytes: MemoryCgroup::own().map(|cgroup| cgroup.limit),
            cgroup_cpus: CpuQuota::own().map(|quota| quota.cpus),
            strict_overcommit: limits::has_strict_overcommit(),
            address_space_bytes: getrlimit(Resource::As).current,
            open_files: getrlimit(Resource::Nofile).current,
            threads: getrlimit(Resource::Nproc).current,
        },
        settings: Settings::describe(config),
    }
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
fn ports() -> (Vec<PortInfo>, Vec<String>) {
    use crate::sys::verbs::{self, GidKind};

    let gid = |gid: &verbs::Gid| GidInfo {
        index: gid.index,
        address: std::net::Ipv6Addr::from(gid.raw).to_string(),
        kind: match gid.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        }
        .to_owned(),
    };
    let (mut ports, mut faults) = (Vec::new(), Vec::new());
    for listed in verbs::list_ports() {
        match listed {
            Ok(port) => ports.push(PortInfo {
                port: port.number,
                active: port.active,
                zone: port.zone,
                mtu_bytes: port.mtu.into(),
                gids: port.gids.iter().map(gid).collect(),
                megabits: port.megabits,
                defect: port.defect.map(str::to_owned),
                driver: port.driver,
                device: port.device,
            }),
            Err(fault) => faults.push(fault),
        }
    }
    if ports.is_empty() && faults.is_empty() {
        faults.extend(verbs::hidden_devices());
    }
    (ports, faults)
}

#[cfg(not(any(feature = "verbs", feature = "verbs-dlopen")))]
fn ports() -> (Vec<PortInfo>, Vec<String>) {
    Default::default()
}

/// Describes the usable GPUs, and says why the others are not. It makes no context.
#[cfg(feature = "cuda")]
fn gpus() -> Result<(Vec<GpuInfo>, Vec<String>), BoxError> {
    use crate::sys::cuda::{self, Properties};

    let (mut gpus, mut faults) = (Vec::new(), Vec::new());
    for ordinal in 0..crate::gpu::Gpu::count()? {
        match cuda::describe(ordinal) {
            Ok(Properties { name, total_bytes: memory_bytes, uuid, zone, .. }) => {
                gpus.push(GpuInfo {
                    ordinal,
                    name,
                    memory_bytes,
                    uuid: format!("{uuid:032x}"),
                    zone,
                });
            }
            Err(error) => faults.push(error.to_string()),
        }
    }
    Ok((gpus, faults))
}

#[cfg(not(feature = "cuda"))]
fn gpus() -> Result<(Vec<GpuInfo>, Vec<String>), BoxError> {
    Err("rankwire was built without the feature `cuda`".into())
}

/// Describes what start-up chose for this rank.
pub fn startup_info(runtime: &Runtime) -> StartupInfo {
    let (fabric, placement) = (runtime.fabric(), runtime.placement());
    let (shape, rank) = (fabric.local.shape, fabric.local.rank);
    let thread =
        |name, Binding { cpus, zone }: &Binding| Thread { name, cpus: cpus.clone(), zone: *zone };
    let workers = (placement.workers.iter().enumerate())
        .map(|(index, binding)| thread(format!("worker {}", shape.id(rank, index)), binding));
    let pollers = (placement.pollers.iter().enumerate())
        .map(|(nth, binding)| thread(format!("service {nth}"), binding));
    StartupInfo {
        threads: workers.chain(pollers).collect(),
        transports: (0..shape.ranks).map(|rank| fabric.transport_to(rank).to_owned()).collect(),
        is_routed: fabric.router.is_some(),
        port: fabric.rdma().map(|rdma| rdma.port()),
    }
}
