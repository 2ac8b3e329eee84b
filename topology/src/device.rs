//! What is known about one GPU or NIC, and what such facts may look like.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, excerpt};
use crate::id_list;
use crate::link::LinkType;

pub(crate) const MAX_NICS: usize = 256;
/// The most MIG instances of one node.
pub(crate) const MAX_MIG_INSTANCES: usize = 128;
const MAX_NAME_BYTES: usize = 128;

/// What is known about one GPU. Its index is its position in
/// [`Topology::gpus`](crate::Topology::gpus).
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
    /// The PCIe lanes that it could use. It is not given where NVLink-C2C joins the GPU to its CPU.
    pub pcie_max_width: Option<u32>,
    /// Its place in a multi-node NVLink fabric.
    pub fabric: Option<Fabric>,
    /// Why no job may have it.
    pub withheld: Option<Withheld>,
    /// Its MIG instances. A GPU that has any is withheld, and only they are handed out.
    pub mig_instances: Vec<MigInstance>,
}

/// An existing MIG instance of a GPU.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MigInstance {
    /// Its profile, such as `1g.10gb`.
    pub profile: String,
    /// Its identity, such as `MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87eb3f`.
    pub uuid: String,
    /// Its memory.
    pub memory_mib: u32,
    /// The N of the `/dev/nvidia-caps/nvidia-capN` that gives access to its GPU instance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_instance_minor: Option<u32>,
    /// The same for its compute instance. A process needs both files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compute_instance_minor: Option<u32>,
}

impl MigInstance {
    /// An instance of this profile, identity and memory.
    pub fn new(profile: impl Into<String>, uuid: impl Into<String>, memory_mib: u32) -> Self {
        Self {
            profile: profile.into(),
            uuid: uuid.into(),
            memory_mib,
            gpu_instance_minor: None,
            compute_instance_minor: None,
        }
    }

    /// The minor numbers of its files in `/dev/nvidia-caps`, as far as they are known.
    #[doc(hidden)]
    pub fn capability_minors(&self) -> impl Iterator<Item = u32> + use<> {
        self.gpu_instance_minor.into_iter().chain(self.compute_instance_minor)
    }

    /// Checks the name of a profile, such as `1g.10gb+me`.
    #[doc(hidden)]
    pub fn check_profile(profile: &str) -> Result<(), String> {
        if is_identifier(&profile.replace('+', ".")) {
            return Ok(());
        }
        Err(format!("`{}` is not a MIG profile; give one such as `1g.10gb`", excerpt(profile)))
    }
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
    /// The kubelet hands it to several pods at once.
    TimeSliced,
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
            Self::TimeSliced => "time-sliced",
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

pub(crate) fn check_gpus<'a>(gpus: impl IntoIterator<Item = &'a Gpu>) -> Result<(), Error> {
    let mut uuids = HashSet::new();
    let mut mig_instances = 0;
    for (index, gpu) in gpus.into_iter().enumerate() {
        let refuse = |field, problem| Error::invalid(format!("gpus[{index}].{field}"), problem);
        if let Some(uuid) = &gpu.uuid {
            check_identifier(uuid).map_err(|problem| refuse("uuid", problem))?;
            if !uuids.insert(uuid.to_ascii_lowercase()) {
                let problem = format!("two GPUs have the UUID {uuid}; give each its own");
                return Err(refuse("uuid", problem));
            }
        }
        mig_instances += gpu.mig_instances.len();
        check_mig_instances(gpu, mig_instances, &mut uuids)
            .map_err(|problem| refuse("mig_instances", problem))?;
        if let Some(address) = &gpu.pci_address {
            check_pci_address(address).map_err(|problem| refuse("pci_address", problem))?;
        }
        if let Some(fabric) = &gpu.fabric {
            check_identifier(&fabric.cluster_uuid)
                .map_err(|problem| refuse("fabric.cluster_uuid", problem))?;
        }
        if let Some(model) = &gpu.model {
            check_model(model).map_err(|problem| refuse("model", problem))?;
        }
        if let Some(cpus) = &gpu.cpu_affinity {
            check_id_list(cpus).map_err(|problem| refuse("cpu_affinity", problem))?;
        }
        if let Some(numa) = &gpu.numa {
            check_id_list(numa).map_err(|problem| refuse("numa", problem))?;
        }
    }
    Ok(())
}

/// Checks a GPU's instances, with which its node has `count` so far, and adds them to the `uuids`.
fn check_mig_instances(gpu: &Gpu, count: usize, uuids: &mut HashSet<String>) -> Result<(), String> {
    if count > MAX_MIG_INSTANCES {
        return Err(format!("the node has over {MAX_MIG_INSTANCES}, which is the limit"));
    }
    for MigInstance { profile, uuid, memory_mib, .. } in &gpu.mig_instances {
        MigInstance::check_profile(profile)?;
        check_identifier(uuid)?;
        if !uuids.insert(uuid.to_ascii_lowercase()) {
            return Err(format!("two devices have the UUID {uuid}; give each its own"));
        }
        if *memory_mib == 0 {
            return Err(format!("the `memory_mib` of {uuid} is 0; give the instance's memory"));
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
        let refuse = |field, problem| Error::invalid(format!("nics[{index}].{field}"), problem);
        check_identifier(&nic.name).map_err(|problem| refuse("name", problem))?;
        if let Some(device) = &nic.device {
            check_identifier(device).map_err(|problem| refuse("device", problem))?;
        }
    }
    Ok(())
}

/// Whether a name is safe in tables and in comma-separated environment variables.
pub(crate) fn is_identifier(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
}

fn check_identifier(name: &str) -> Result<(), String> {
    if is_identifier(name) {
        return Ok(());
    }
    Err(format!(
        "`{}` is not a name; use 1 to {MAX_NAME_BYTES} letters, digits, `-`, `_`, `.` or `/`",
        excerpt(name)
    ))
}

fn check_pci_address(address: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_hexdigit() || c == ':' || c == '.';
    if address.len() > MAX_NAME_BYTES || !address.chars().all(is_allowed) {
        return Err("use an address such as `0000:3b:00.0`".into());
    }
    Ok(())
}

/// A model is shown in tables, and in SVG, which forbids the characters U+FFFE and U+FFFF.
fn check_model(model: &str) -> Result<(), String> {
    let is_forbidden = |c: char| c.is_control() || matches!(c, '\u{FFFE}' | '\u{FFFF}');
    if model.len() > MAX_NAME_BYTES || model.contains(is_forbidden) {
        return Err(format!("use one line of at most {MAX_NAME_BYTES} bytes"));
    }
    Ok(())
}

fn check_id_list(list: &str) -> Result<(), String> {
    if id_list::count(list).is_none() {
        return Err(format!("`{}` is not a list such as `0-15,32`", excerpt(list)));
    }
    Ok(())
}
