//! One GPU as NVML describes it. A call that fails costs only its own fact.

use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings as sys;

use super::{mig, raw};
use crate::device::{Fabric, Gpu, Withheld};
use crate::id_list;
use crate::pci::{Address, NvLinks};
use crate::warning::Warning;

/// Above any GPU's count of NVLinks. NVML refuses the numbers that a GPU lacks.
const NVLINKS_PROBED: u32 = 72;
/// Room for 8,192 CPUs, the most that Linux supports.
const MASK_WORDS: usize = 128;
/// Device and vendor ids of the NVSwitch generations whose drivers may not name a link's far end.
const NVSWITCH_PCI_IDS: [u32; 2] = [0x1AC2_10DE, 0x1AF1_10DE];

#[derive(Default)]
pub(super) struct DiscoveredGpu<'a> {
    /// `None` if the GPU is lost.
    pub device: Option<Device<'a>>,
    pub gpu: Gpu,
    pub address: Option<Address>,
    pub nvlinks: NvLinks,
}

impl<'a> DiscoveredGpu<'a> {
    pub fn read(nvml: &'a Nvml, index: u32, warnings: &mut Vec<Warning>) -> Self {
        let mut discovered = Self::default();
        if let Err(error) = discovered.fill(nvml, index, warnings) {
            let text = format!("GPU{index} is withheld, because NVML cannot reach it: {error}");
            warnings.push(Warning::new(text));
            discovered.gpu.withheld = Some(Withheld::Lost);
        }
        discovered
    }

    fn fill(
        &mut self,
        nvml: &'a Nvml,
        index: u32,
        warnings: &mut Vec<Warning>,
    ) -> Result<(), NvmlError> {
        let device = nvml.device_by_index(index)?;
        self.address = device.pci_info().ok().map(|pci| address(&pci));
        self.gpu = describe(&device, self.address);
        self.nvlinks = count_nvlinks(&device);
        // The UUID is asked for once more, to catch a GPU that went while it was being read.
        if let Err(error @ (NvmlError::GpuLost | NvmlError::Unknown | NvmlError::ResetRequired)) =
            device.uuid()
        {
            return Err(error);
        }
        if self.gpu.withheld == Some(Withheld::Mig) {
            match mig::read_instances(&device, self.gpu.minor) {
                Ok(instances) => self.gpu.mig_instances = instances,
                Err(problem) => warnings.push(Warning::new(format!(
                    "no job gets a MIG instance of GPU{index}, because NVML cannot list them: \
                     {problem}"
                ))),
            }
        }
        self.device = Some(device);
        Ok(())
    }

    /// Whether P2P works with `other`, if NVML knows. NCCL needs both reads and writes.
    pub fn p2p_with(&self, other: &Self) -> Option<bool> {
        let device = self.device.as_ref()?;
        let peer = other.device.as_ref()?;
        let mut works = None;
        for access in [P2pCapabilitiesIndex::Read, P2pCapabilitiesIndex::Write] {
            match device.p2p_status(peer, access) {
                Ok(P2pStatus::Ok) => works = Some(true),
                Ok(P2pStatus::Unknown) | Err(_) => {}
                Ok(_) => return Some(false),
            }
        }
        works
    }
}

fn describe(device: &Device, address: Option<Address>) -> Gpu {
    let list = |mask: Result<Vec<_>, _>| id_list::from_mask(&mask.ok()?);
    let memory_bytes = match device.memory_info() {
        Ok(memory) => Some(memory.total),
        Err(_) => raw::memory_bytes(device),
    };
    let in_mig_mode =
        device.mig_mode().is_ok_and(|mode| mode.current == sys::NVML_DEVICE_MIG_ENABLE);
    // NVLink-C2C carries a Grace GPU's traffic to its CPU, so a narrow PCIe link is by design.
    let c2c_links = raw::field(device, sys::field_id::NVML_FI_DEV_C2C_LINK_COUNT, 0);
    let has_c2c = c2c_links.is_some_and(|count| count > 0);
    Gpu {
        uuid: device.uuid().ok(),
        model: device.name().ok(),
        cpu_affinity: list(device.cpu_affinity(MASK_WORDS)),
        numa: list(device.memory_affinity(MASK_WORDS, sys::NVML_AFFINITY_SCOPE_NODE)),
        memory_mib: memory_bytes.and_then(|bytes| (bytes >> 20).try_into().ok()),
        pci_address: address.map(|address| address.to_string()),
        minor: device.minor_number().ok(),
        pcie_generation: device.max_pcie_link_gen().ok(),
        pcie_width: device.current_pcie_link_width().ok(),
        pcie_max_width: device.max_pcie_link_width().ok().filter(|_| !has_c2c),
        fabric: multi_node_fabric(device),
        withheld: in_mig_mode.then_some(Withheld::Mig),
        mig_instances: Vec::new(),
    }
}

/// `None` unless the GPU has joined a fabric that spans nodes.
fn multi_node_fabric(device: &Device) -> Option<Fabric> {
    let info = raw::fabric_info(device)?;
    let has_joined = info.state == sys::NVML_GPU_FABRIC_STATE_COMPLETED
        && info.status == sys::nvmlReturn_enum_NVML_SUCCESS;
    // A board with only its own switches reports a UUID of zeros.
    if !has_joined || info.cluster_uuid == [0; 16] {
        return None;
    }
    let hex = format!("{:032x}", u128::from_be_bytes(info.cluster_uuid));
    let cluster_uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    Some(Fabric { cluster_uuid, clique_id: info.clique_id })
}

fn address(pci: &PciInfo) -> Address {
    Address { domain: pci.domain, bus: pci.bus, device: pci.device }
}

fn count_nvlinks(device: &Device) -> NvLinks {
    let mut links = NvLinks::default();
    for number in (0..NVLINKS_PROBED).filter(|&number| is_nvlink_up(device, number)) {
        let far_end = device.link_wrapper_for(number).remote_pci_info().ok();
        let is_known_switch =
            far_end.as_ref().is_some_and(|pci| NVSWITCH_PCI_IDS.contains(&pci.pci_device_id));
        if is_known_switch || raw::leads_to_switch(device, number) {
            links.to_switch += 1;
        } else if let Some(pci) = far_end {
            links.direct.push((address(&pci), 1));
        }
    }
    links
}

/// A link that sleeps to save power wakes for traffic, so it counts as up.
fn is_nvlink_up(device: &Device, number: u32) -> bool {
    match device.link_wrapper_for(number).is_active() {
        Ok(true) => true,
        Ok(false) => {
            let state = raw::field(device, sys::field_id::NVML_FI_DEV_NVLINK_GET_STATE, number);
            state == Some(sys::NVML_NVLINK_STATE_SLEEP)
        }
        Err(_) => false,
    }
}
