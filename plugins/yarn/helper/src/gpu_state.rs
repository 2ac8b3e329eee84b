//! The node's GPUs at one moment.

use std::collections::BTreeMap;

use tightknit_topology::Topology;

use crate::device::{Device, PciAddress};

#[derive(Debug, Clone, PartialEq)]
pub struct GpuState {
    pub topology: Topology,
    /// Each GPU's address, by index. Simulated GPUs have none, and a lost GPU may have none.
    pub addresses: Vec<Option<PciAddress>>,
    /// Why a GPU must not be handed out, by index.
    pub faults: BTreeMap<usize, String>,
}

impl GpuState {
    /// A device's present index, or `None` if the device has left the bus.
    pub fn index_of(&self, device: &Device) -> Option<usize> {
        if let Some(index) = self.addresses.iter().position(|&it| it == Some(device.address)) {
            return Some(index);
        }
        // A GPU without an address is taken to have kept its index.
        match self.addresses.get(device.id) {
            Some(None) => Some(device.id),
            _ => None,
        }
    }
}
