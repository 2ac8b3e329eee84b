//! The NICs of the XML. NCCL lists every interface that it could use, the virtual ones too.

use super::builder::ElementId;
use super::gpus::XmlGpu;
use crate::device::Nic;
use crate::error::excerpt;
use crate::pci::Place;
use crate::warning::Warning;

/// How the interfaces of containers, tunnels, bridges and bonds are named. Having no PCI card does
/// not tell: Hyper-V's `eth0` has none, and neither has a NIC that NCCL fused from two cards.
const VIRTUAL_PREFIXES: [&str; 28] = [
    "azv",
    "bond",
    "br",
    "cali",
    "cbr",
    "cilium",
    "cni",
    "docker",
    "dummy",
    "eni",
    "flannel",
    "genev",
    "gke",
    "kube",
    "lo",
    "lxc",
    "lxd",
    "nodelocal",
    "ovs",
    "podman",
    "tailscale",
    "tap",
    "tun",
    "veth",
    "virbr",
    "vnet",
    "vxlan",
    "wg",
];

struct XmlNic {
    device: Option<String>,
    place: Place<ElementId>,
}

#[derive(Default)]
pub(super) struct XmlNics {
    nics: Vec<XmlNic>,
    virtual_count: usize,
    first_virtual: Option<String>,
}

impl XmlNics {
    pub fn count(&self) -> usize {
        self.nics.len()
    }

    /// Adds a network card, and returns its position.
    pub fn add_card(&mut self, place: &Place<ElementId>) -> usize {
        self.nics.push(XmlNic { device: None, place: place.clone() });
        self.nics.len() - 1
    }

    /// Adds an interface. The first one in a `card` names it, and any other is a NIC of its own.
    pub fn add_interface(
        &mut self,
        name: Option<&str>,
        card: Option<usize>,
        place: &Place<ElementId>,
    ) {
        if let Some(name) = name {
            if card.is_none() && VIRTUAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                self.virtual_count += 1;
                self.first_virtual.get_or_insert_with(|| excerpt(name));
                return;
            }
            if self.nics.iter().any(|nic| nic.device.as_deref() == Some(name)) {
                return;
            }
        }
        let device = name.map(str::to_owned);
        match card {
            Some(card) if self.nics[card].device.is_none() => self.nics[card].device = device,
            _ => self.nics.push(XmlNic { device, place: place.clone() }),
        }
    }

    pub fn into_nics(self, gpus: &[XmlGpu], warnings: &mut Vec<Warning>) -> Vec<Nic> {
        if let Some(example) = &self.first_virtual {
            warnings.push(Warning::new(format!(
                "virtual interfaces such as `{example}` do not count as NICs; the file has {}",
                self.virtual_count
            )));
        }
        let mut nics = Vec::new();
        for (index, nic) in self.nics.into_iter().enumerate() {
            let links = gpus.iter().map(|gpu| gpu.place.path_to(&nic.place)).collect();
            nics.push(Nic { name: format!("NIC{index}"), device: nic.device, links });
        }
        nics
    }
}
