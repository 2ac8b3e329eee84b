//! What sysfs knows and NVML does not: the NICs, how near each is to each GPU, and the GPUs' slots.

use std::fs;
use std::path::{Path, PathBuf};

use crate::device::{MAX_NICS, Nic, is_identifier};
use crate::link::LinkType;
use crate::pci::{Address, Place};
use crate::warning::Warning;

/// For a container that has the host's `/sys` mounted elsewhere.
const ROOT_VARIABLE: &str = "TIGHTKNIT_SYSFS";

struct NetworkDevice {
    name: String,
    place: Place<String>,
}

fn root() -> PathBuf {
    std::env::var_os(ROOT_VARIABLE).map_or_else(|| PathBuf::from("/sys"), PathBuf::from)
}

fn pci_device(address: Address) -> PathBuf {
    root().join("bus/pci/devices").join(address.to_string())
}

/// The most lanes that the port above a device offers. NVML gives the card's own maximum, even in
/// a narrower slot.
pub(super) fn slot_lanes(address: Address) -> Option<u32> {
    let device = fs::canonicalize(pci_device(address)).ok()?;
    let lanes = fs::read_to_string(device.parent()?.join("max_link_width")).ok()?;
    lanes.trim().parse().ok()
}

/// The RDMA devices, as `nvidia-smi` lists them, or if there are none the other PCI network cards.
pub(super) fn nics(gpus: &[Option<Address>], warnings: &mut Vec<Warning>) -> Vec<Nic> {
    let gpu_places: Vec<_> = gpus.iter().map(|&address| place(&pci_device(address?))).collect();
    if gpu_places.iter().all(Option::is_none) {
        return Vec::new();
    }
    let mut devices = network_devices("infiniband");
    if devices.is_empty() {
        devices = network_devices("net");
    }
    if devices.len() > MAX_NICS {
        warnings.push(Warning::new(format!(
            "this machine has {} NICs; only the first {MAX_NICS} are read",
            devices.len()
        )));
        devices.truncate(MAX_NICS);
    }
    let mut nics = Vec::new();
    for (index, device) in devices.into_iter().enumerate() {
        let link_to = |gpu: &Option<Place<String>>| match gpu {
            Some(gpu) => gpu.path_to(&device.place),
            None => LinkType::CrossSocket,
        };
        let links = gpu_places.iter().map(link_to).collect();
        nics.push(Nic { name: format!("NIC{index}"), device: Some(device.name), links });
    }
    nics
}

fn network_devices(class: &str) -> Vec<NetworkDevice> {
    let Ok(entries) = fs::read_dir(root().join("class").join(class)) else { return Vec::new() };
    let mut devices = Vec::new();
    for entry in entries.flatten() {
        if let Ok(name) = entry.file_name().into_string()
            && is_identifier(&name)
            && let Some(place) = place(&entry.path().join("device"))
        {
            devices.push(NetworkDevice { name, place });
        }
    }
    // Length first puts mlx5_2 before mlx5_10.
    devices.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
    devices
}

/// Reads a path like `devices/pci0000:00/<root port>/<switch>/<its port>/<device>`.
fn place(link: &Path) -> Option<Place<String>> {
    let path = fs::canonicalize(link).ok()?;
    let steps: Vec<&str> = path.iter().filter_map(|step| step.to_str()).collect();
    let root = steps.iter().rposition(|step| step.starts_with("pci") && step.contains(':'))?;
    let chain: Vec<&str> = steps[root + 1..]
        .iter()
        .copied()
        .take_while(|step| Address::parse(step).is_some())
        .collect();
    let (_device, bridges) = chain.split_last()?;
    let numa = fs::read_to_string(path.join("numa_node")).ok().map(|numa| numa.trim().to_owned());
    Some(Place {
        socket: numa.filter(|numa| numa != "-1"),
        host_bridge: steps[root].into(),
        // After the root port, each switch shows as its upstream port and one downstream port.
        switches: bridges.iter().skip(1).step_by(2).map(|&switch| switch.into()).collect(),
    })
}
