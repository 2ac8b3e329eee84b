//! Places in a PCI tree, and the NVLinks that bypass it. NVML, sysfs and NCCL's XML share these.

use std::fmt;

use crate::link::LinkType;

/// A PCI address without its function.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
}

impl Address {
    /// Reads `0000:3B:00.0`, with a domain of any length.
    pub fn parse(text: &str) -> Option<Self> {
        let (slot, _function) = text.trim().split_once('.')?;
        let mut fields = slot.split(':');
        let domain = u32::from_str_radix(fields.next()?, 16).ok()?;
        let bus = u32::from_str_radix(fields.next()?, 16).ok()?;
        let device = u32::from_str_radix(fields.next()?, 16).ok()?;
        Some(Self { domain, bus, device })
    }
}

/// Prints the address as sysfs spells it.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.0", self.domain, self.bus, self.device)
    }
}

/// A device's position in the PCI tree. `Id` is whatever the source tells the tree's parts by.
#[derive(Debug, Clone, Default)]
pub(crate) struct Place<Id> {
    pub socket: Option<Id>,
    pub host_bridge: Id,
    /// The switches above the device, from the top.
    pub switches: Vec<Id>,
}

impl<Id: PartialEq> Place<Id> {
    /// The PCIe path between two devices.
    pub fn path_to(&self, other: &Self) -> LinkType {
        if self.host_bridge != other.host_bridge {
            let sockets_differ =
                self.socket.is_some() && other.socket.is_some() && self.socket != other.socket;
            if sockets_differ { LinkType::CrossSocket } else { LinkType::SameSocket }
        } else if self.switches.is_empty() || self.switches.first() != other.switches.first() {
            LinkType::HostBridge
        } else if self.switches == other.switches {
            LinkType::SingleSwitch
        } else {
            LinkType::MultiSwitch
        }
    }
}

/// Where one GPU's active NVLinks lead.
#[derive(Debug, Clone, Default)]
pub(crate) struct NvLinks {
    /// The addresses of other GPUs, each with a number of NVLinks. An address may repeat.
    pub direct: Vec<(Address, u8)>,
    /// The number of NVLinks to NVSwitches.
    pub to_switch: u8,
}

impl NvLinks {
    /// The link between two GPUs, each given with its address, if NVLinks join them.
    pub fn between(ends: [(&Self, Option<Address>); 2]) -> Option<LinkType> {
        let [(first, first_address), (second, second_address)] = ends;
        let direct = first.count_to(second_address).min(second.count_to(first_address));
        let switched = first.to_switch.min(second.to_switch);
        LinkType::nvlink(direct.saturating_add(switched))
    }

    /// Like [`Self::between`], but by this GPU's own count of its direct NVLinks to the other.
    pub fn towards(&self, other: &Self, other_address: Option<Address>) -> Option<LinkType> {
        let switched = self.to_switch.min(other.to_switch);
        LinkType::nvlink(self.count_to(other_address).saturating_add(switched))
    }

    fn count_to(&self, address: Option<Address>) -> u8 {
        let mut total = 0u8;
        for &(target, count) in &self.direct {
            if Some(target) == address {
                total = total.saturating_add(count);
            }
        }
        total
    }
}
