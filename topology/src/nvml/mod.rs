//! Reads this machine's GPUs through NVML, which is loaded at run time.

mod capabilities;
mod gpu;
mod mig;
pub mod probe;
mod raw;
mod sysfs;

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nvml_wrapper::enum_wrappers::device::TopologyLevel;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::error::Error;
use crate::graph::{LinkTest, Topology, check_gpu_count};
use crate::link::LinkType;
use crate::observation::Observation;
use crate::pci::NvLinks;
use crate::read::Reading;
use crate::warning::Warning;
use gpu::DiscoveredGpu;
use probe::Processes;

/// A cold driver takes a few seconds a GPU; a wedged one never answers.
const DEADLINE: Duration = Duration::from_secs(60);
/// For a container that has the host's `/dev` mounted elsewhere.
const DEV_VARIABLE: &str = "TIGHTKNIT_DEVFS";

/// Reads this machine's GPUs, or gives up after 60 seconds.
///
/// Without a driver or a GPU the error is [`Error::NoGpus`].
pub fn discover() -> Result<Reading, Error> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .name("nvml".into())
        .spawn(move || {
            // The caller may have given up by now.
            let _ = sender.send(read_machine());
        })
        .map_err(|error| Error::Nvml(error.to_string()))?;
    let silence = Error::Nvml(format!("no answer within {} s", DEADLINE.as_secs()));
    receiver.recv_timeout(DEADLINE).unwrap_or(Err(silence))
}

fn read_machine() -> Result<Reading, Error> {
    let nvml = start_nvml()?;
    let count = nvml.device_count().map_err(|error| failure("counting GPUs", error))?;
    if count == 0 {
        return Err(Error::NoGpus("the driver counts 0 GPUs".into()));
    }
    check_gpu_count(count as usize)?;

    let mut warnings = Vec::new();
    let discovered: Vec<DiscoveredGpu> =
        (0..count).map(|index| DiscoveredGpu::read(&nvml, index, &mut warnings)).collect();
    let links = read_links(&nvml, &discovered, &mut warnings);
    let addresses: Vec<_> = discovered.iter().map(|gpu| gpu.address).collect();
    let nics = sysfs::nics(&addresses, &mut warnings);
    let gpus = discovered.iter().map(|discovered| discovered.gpu.clone()).collect();
    let mut topology = Topology::from_matrix(gpus, nics, |a, b| links[a][b].into(), &mut warnings)?;
    topology.apply_link_tests(|a, b| LinkTest {
        p2p: discovered[a].p2p_with(&discovered[b]),
        megabytes_per_second: None,
    });

    let observations = observe(&discovered);
    warnings.extend(observations.iter().filter_map(Observation::warning));
    Ok(Reading { topology, warnings, observations })
}

fn start_nvml() -> Result<Nvml, Error> {
    Nvml::init().map_err(|error| match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => {
            Error::NoGpus("the driver's libnvidia-ml.so.1 does not load".into())
        }
        NvmlError::DriverNotLoaded => Error::NoGpus("the driver is not loaded".into()),
        other => failure("starting", other),
    })
}

fn failure(doing: &str, error: NvmlError) -> Error {
    Error::Nvml(format!("{doing}: {error}"))
}

/// The matrix of link types. A lost GPU is as far from the others as can be.
fn read_links(
    nvml: &Nvml,
    gpus: &[DiscoveredGpu],
    warnings: &mut Vec<Warning>,
) -> Vec<Vec<LinkType>> {
    let mut links = vec![vec![LinkType::CrossSocket; gpus.len()]; gpus.len()];
    for (a, first) in gpus.iter().enumerate() {
        for (b, second) in gpus.iter().enumerate().skip(a + 1) {
            let (Some(device), Some(_)) = (&first.device, &second.device) else { continue };
            let ends = [first, second].map(|end| (&end.nvlinks, end.address));
            let link = match NvLinks::between(ends) {
                Some(nvlink) => Ok(nvlink),
                None => pcie_path(nvml, device, b),
            };
            match link {
                Ok(link) => {
                    links[a][b] = link;
                    links[b][a] = link;
                }
                Err(error) => warnings.push(Warning::new(format!(
                    "NVML gives no path between GPU{a} and GPU{b} ({error}); assuming SYS"
                ))),
            }
        }
    }
    links
}

fn pcie_path(nvml: &Nvml, device: &Device, other_index: usize) -> Result<LinkType, NvmlError> {
    // The wrapper's call consumes the other handle, so it is fetched anew.
    let other = nvml.device_by_index(other_index as u32)?;
    Ok(match device.topology_common_ancestor(other)? {
        TopologyLevel::Internal | TopologyLevel::Single => LinkType::SingleSwitch,
        TopologyLevel::Multiple => LinkType::MultiSwitch,
        TopologyLevel::HostBridge => LinkType::HostBridge,
        TopologyLevel::Node => LinkType::SameSocket,
        TopologyLevel::System => LinkType::CrossSocket,
    })
}

fn observe(gpus: &[DiscoveredGpu]) -> Vec<Observation> {
    let mut observations = Vec::new();
    for (gpu, discovered) in gpus.iter().enumerate() {
        let Some(device) = &discovered.device else { continue };
        for fault in probe::driver_faults(device) {
            observations.push(Observation::Fault { gpu, fault });
        }
        if discovered.gpu.withheld.is_none() && probe::processes(device) == Processes::Unsupported {
            observations.push(Observation::ProcessesUnlisted { gpu });
        }
        if let Some(lanes) = discovered.address.and_then(sysfs::slot_lanes) {
            observations.push(Observation::SlotWidth { gpu, lanes });
        }
    }
    let spans_nodes = gpus.iter().any(|discovered| discovered.gpu.fabric.is_some());
    if spans_nodes && !has_imex_channel() {
        observations.push(Observation::NoImexChannel);
    }
    observations
}

fn has_imex_channel() -> bool {
    let dev = std::env::var_os(DEV_VARIABLE).map_or_else(|| PathBuf::from("/dev"), PathBuf::from);
    let Ok(entries) = fs::read_dir(dev.join("nvidia-caps-imex-channels")) else { return false };
    entries.flatten().any(|entry| entry.file_name().to_string_lossy().starts_with("channel"))
}
