//! The GPUs of the XML: their links, and what the file leaves in doubt.

use super::builder::ElementId;
use crate::device::Gpu;
use crate::link::LinkType;
use crate::pci::{Address, NvLinks, Place};
use crate::warning::Warning;

pub(super) struct XmlGpu {
    pub gpu: Gpu,
    pub address: Address,
    pub place: Place<ElementId>,
    /// The PCI device id, which is all that the file says of the model.
    pub device_id: Option<u16>,
    /// The lanes of the card's own PCIe link, whatever lies above it.
    pub own_pcie_width: Option<u32>,
    pub nvlinks: NvLinks,
    /// Whether an `nvlink` names no target at all.
    pub has_nvlink_without_target: bool,
    /// Whether the card has a `gpu` element, which only the GPUs that NCCL used have.
    pub was_used: bool,
    /// The index that the `gpu` element gives.
    pub dev: Option<usize>,
}

/// The link as `from` describes it. A GPU that NCCL did not use has no NVLinks in the file.
pub(super) fn link(from: &XmlGpu, to: &XmlGpu) -> LinkType {
    let nvlink = from.nvlinks.towards(&to.nvlinks, Some(to.address)).filter(|_| to.was_used);
    nvlink.unwrap_or_else(|| from.place.path_to(&to.place))
}

/// Names each GPU's model by its device id if the ids differ, so that unlike cards are not
/// compared with each other.
pub(super) fn name_mixed_models(cards: &mut [XmlGpu]) {
    let mut ids = cards.iter().filter_map(|card| card.device_id);
    let first = ids.next();
    if ids.all(|id| Some(id) == first) {
        return;
    }
    for card in cards {
        card.gpu.model = card.device_id.map(|id| format!("PCI device {id:#06x}"));
    }
}

pub(super) fn warnings(cards: &[XmlGpu]) -> impl Iterator<Item = Warning> {
    let checks = [warn_of_unused_gpus, warn_of_renumbering, warn_of_loose_nvlinks];
    checks.into_iter().filter_map(move |check| check(cards))
}

/// As in `GPU0, GPU3`; `None` if no card is picked.
fn named(cards: &[XmlGpu], is_picked: impl Fn(&XmlGpu) -> bool) -> Option<String> {
    let picked = (0..cards.len()).filter(|&index| is_picked(&cards[index]));
    let names: Vec<String> = picked.map(|index| format!("GPU{index}")).collect();
    if names.is_empty() { None } else { Some(names.join(", ")) }
}

fn warn_of_unused_gpus(cards: &[XmlGpu]) -> Option<Warning> {
    let unused = named(cards, |card| !card.was_used)?;
    if cards.iter().all(|card| !card.was_used) {
        return Some(Warning::new(
            "this file has only the PCI tree, so any NVLinks are missing; \
             NCCL_TOPO_DUMP_FILE gives one with them",
        ));
    }
    Some(Warning::new(format!(
        "NCCL did not use {unused}, so the file shows neither that they work nor their NVLinks"
    )))
}

fn warn_of_renumbering(cards: &[XmlGpu]) -> Option<Warning> {
    for (index, card) in cards.iter().enumerate() {
        if let Some(dev) = card.dev
            && dev != index
        {
            return Some(Warning::new(format!(
                "GPUs are numbered from 0 by PCI address, so the file's dev {dev} is GPU{index} \
                 here; dump from a job that has all of the node's GPUs"
            )));
        }
    }
    None
}

/// Warns of NVLinks that lead to no other GPU of the file. Some vendors' files point them at their
/// own GPU, and the dump of a small job points them at GPUs that it leaves out.
fn warn_of_loose_nvlinks(cards: &[XmlGpu]) -> Option<Warning> {
    let has_loose_nvlinks = |card: &XmlGpu| {
        let is_other_gpu = |target: Address| {
            target != card.address && cards.iter().any(|other| other.address == target)
        };
        card.has_nvlink_without_target
            || card.nvlinks.direct.iter().any(|&(target, _)| !is_other_gpu(target))
    };
    let gpus = named(cards, has_loose_nvlinks)?;
    Some(Warning::new(format!(
        "NVLinks of {gpus} have no usable target and are left out: they lead to their own GPU, or \
         to none in the file; `nvidia-smi topo -m` shows which GPUs they join"
    )))
}
