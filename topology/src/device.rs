//! What is known about one GPU or NIC, and what such facts may look like.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, excerpt};
use crate::id_list;
use crate::link::LinkType;

pub(crate) const MAX_NICS: usize = 256;
const MAX_NAME_BYTES: usize = 128;

/// What is known about one GPU. Its index is its place in [`Topology::gpus`](crate::Topology::gpus).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// The GPU's identity, where the source gives it.
    pub uuid: Option<String>,
    /// The product name.
    pub model: Option<String>,
    /// The CPUs near it, such as `0-15,32-47`.
    pub cpu_affinity: Option<String>,
    /// The NUMA nodes near it, such as `0`.
    pub numa: Option<String>,
    /// Its memory.
    pub memory_mib: Option<u32>,
    /// Its PCI address, such as `0000:3b:00.0`.
    pub pci_address: Option<String>,
    /// The N of `/dev/nvidiaN`, which need not be its index.
    pub minor: Option<u32>,
    /// The highest PCIe generation that it and its slot allow. An idle link runs lower.
    pub pcie_generation: Option<u32>,
    /// The PCIe lanes in use.
    pub pcie_width: Option<u32>,
    /// The PCIe lanes that it could use.
    pub pcie_max_width: Option<u32>,
    /// Its place in a multi-node NVLink fabric.
    pub fabric: Option<Fabric>,
    /// Why no job may have it.
    pub withheld: Option<Withheld>,
}

/// GPUs on different nodes can use NVLink if they agree on both of these.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Fabric {
    /// The fabric's UUID.
    pub cluster_uuid: String,
    /// The partition within it. NVIDIA calls it a clique; it is not a Tightknit clique.
    pub clique_id: u32,
}

/// Why a GPU is shown but never allocated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Withheld {
    /// It is split into MIG instances.
    Mig,
    /// The driver counts it but cannot reach it.
    Lost,
}

impl Gpu {
    /// Whether `cpu` is in its [`cpu_affinity`](Self::cpu_affinity).
    #[doc(hidden)]
    pub fn is_near_cpu(&self, cpu: usize) -> bool {
        self.cpu_affinity.as_ref().is_some_and(|list| id_list::contains(list, cpu))
    }
}

/// Completes "the GPU is …".
impl fmt::Display for Withheld {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mig => "in MIG mode",
            Self::Lost => "lost to the driver",
        })
    }
}

/// A network card.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Nic {
    /// Its label in the matrix, such as `NIC0`.
    pub name: String,
    /// Its name in the legend, such as `mlx5_0`.
    pub device: Option<String>,
    /// Its path to each GPU, by index; empty where the source gives none.
    pub links: Vec<LinkType>,
}

pub(crate) fn check_gpus(gpus: &[Gpu]) -> Result<(), Error> {
    let mut uuids = HashSet::new();
    for (index, gpu) in gpus.iter().enumerate() {
        let field = |name| format!("gpus[{index}].{name}");
        if let Some(uuid) = &gpu.uuid {
            check_identifier(field("uuid"), uuid)?;
            if !uuids.insert(uuid.to_ascii_lowercase()) {
                let problem = format!("two GPUs have the UUID {uuid}; give each its own");
                return Err(Error::invalid(field("uuid"), problem));
            }
        }
        if let Some(address) = &gpu.pci_address
            && (address.len() > MAX_NAME_BYTES
                || !address.bytes().all(|byte| byte.is_ascii_hexdigit() || b":.".contains(&byte)))
        {
            return Err(Error::invalid(
                field("pci_address"),
                "use an address such as `0000:3b:00.0`",
            ));
        }
        if let Some(fabric) = &gpu.fabric {
            check_identifier(field("fabric.cluster_uuid"), &fabric.cluster_uuid)?;
        }
        if let Some(model) = &gpu.model
            && (model.len() > MAX_NAME_BYTES
                || model.contains(|c: char| c.is_control() || matches!(c, '\u{FFFE}' | '\u{FFFF}')))
        {
            let problem = format!("use one line of at most {MAX_NAME_BYTES} bytes");
            return Err(Error::invalid(field("model"), problem));
        }
        for (name, list) in [("cpu_affinity", &gpu.cpu_affinity), ("numa", &gpu.numa)] {
            if let Some(list) = list.as_ref().filter(|list| id_list::count(list).is_none()) {
                let problem = format!("`{}` is not a list such as `0-15,32`", excerpt(list));
                return Err(Error::invalid(field(name), problem));
            }
        }
    }
    Ok(())
}

pub(crate) fn check_nics(nics: &[Nic]) -> Result<(), Error> {
    if nics.len() > MAX_NICS {
        let problem = format!("the node has {} NICs; the limit is {MAX_NICS}", nics.len());
        return Err(Error::invalid("nics", problem));
    }
    for (index, nic) in nics.iter().enumerate() {
        check_identifier(format!("nics[{index}].name"), &nic.name)?;
        if let Some(device) = &nic.device {
            check_identifier(format!("nics[{index}].device"), device)?;
        }
    }
    Ok(())
}

/// Identifiers end up in tables and in comma-separated environment variables.
pub(crate) fn is_identifier(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
}

fn check_identifier(field: String, name: &str) -> Result<(), Error> {
    if is_identifier(name) {
        return Ok(());
    }
    let problem = format!(
        "`{}` is not a name; use 1 to {MAX_NAME_BYTES} letters, digits, `-`, `_`, `.` or `/`",
        excerpt(name)
    );
    Err(Error::invalid(field, problem))
}
