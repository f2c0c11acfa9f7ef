//! Which core and NUMA zone each CPU belongs to.

use hwlocality::Topology;
use hwlocality::object::types::ObjectType;

use crate::log::report;

/// A hardware thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cpu {
    /// The kernel's number for the CPU.
    pub id: usize,
    /// A number that is equal for the CPUs of one core.
    pub core: usize,
    /// The kernel's number for the CPU's NUMA node.
    pub zone: usize,
}

/// Describes the CPUs with these ids, in an order that puts neighbours next to each other.
pub(crate) fn describe(ids: &[usize]) -> Vec<Cpu> {
    let mut cpus = read().unwrap_or_else(|error| {
        report!(warn, "hwloc cannot read this host's topology ({error}): assuming one zone");
        Vec::new()
    });
    cpus.retain(|cpu| ids.contains(&cpu.id));
    for &id in ids {
        if !cpus.iter().any(|cpu| cpu.id == id) {
            cpus.push(Cpu { id, core: id, zone: 0 });
        }
    }
    cpus
}

fn read() -> Result<Vec<Cpu>, hwlocality::errors::RawHwlocError> {
    let topology = Topology::new()?;
    let cpus = topology.objects_with_type(ObjectType::PU).filter_map(|unit| {
        let id = unit.os_index()?;
        let core = unit.ancestors().find(|object| object.object_type() == ObjectType::Core);
        let first_sibling = core.and_then(|core| core.cpuset()?.first_set());
        let zone = unit.nodeset().and_then(|nodes| nodes.first_set());
        Some(Cpu {
            id,
            core: first_sibling.map_or(id, usize::from),
            zone: zone.map_or(0, usize::from),
        })
    });
    Ok(cpus.collect())
}

/// The relative cost of reaching each NUMA zone's memory from each other, as the firmware gives it.
#[cfg(any(feature = "verbs", feature = "verbs-dlopen", feature = "cuda"))]
pub(crate) struct ZoneDistances(std::collections::BTreeMap<(usize, usize), u32>);

#[cfg(any(feature = "verbs", feature = "verbs-dlopen", feature = "cuda"))]
impl ZoneDistances {
    pub fn read() -> Self {
        let mut rows = std::collections::BTreeMap::new();
        for entry in std::fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten() {
            let zone =
                entry.file_name().to_str().and_then(|it| it.strip_prefix("node")?.parse().ok());
            rows.extend(zone.zip(std::fs::read_to_string(entry.path().join("distance")).ok()));
        }
        // A row has an entry for each zone, in order.
        let entries = rows.iter().flat_map(|(&from, row)| {
            let row = rows.keys().zip(row.split_whitespace());
            row.filter_map(move |(&to, distance)| Some(((from, to), distance.parse().ok()?)))
        });
        Self(entries.collect())
    }

    /// Where the firmware is silent, it gives Linux's values for the same zone and for another.
    pub fn between(&self, a: usize, b: usize) -> u32 {
        self.0.get(&(a, b)).copied().unwrap_or(if a == b { 10 } else { 20 })
    }
}

/// Returns the NUMA node of the PCI device with this address, if the kernel knows it.
#[cfg(feature = "cuda")]
pub(crate) fn zone_of_device(address: &str) -> Option<usize> {
    let text = std::fs::read_to_string(format!("/sys/bus/pci/devices/{address}/numa_node")).ok()?;
    text.trim().parse().ok()
}
