//! The checks of the PCIe side: P2P, narrowed links, and the distance to the NICs.

use std::collections::HashSet;

use super::finding::{Check, Finding, Severity, distinct, listed, named};
use super::twins::{twins, usable};
use crate::device::Gpu;
use crate::graph::{Link, Topology};
use crate::host_path::has_no_p2p_over_pcie;
use crate::link::LinkType;
use crate::observation::Observation;
use crate::read::Reading;

type Pair = (usize, usize, Link);

pub(super) fn p2p_off(reading: &Reading) -> Option<Finding> {
    let node = &reading.topology;
    let is_usable = |index| node.gpu(index).is_some_and(|gpu| gpu.withheld.is_none());
    let pairs: Vec<Pair> = node.links().filter(|&(a, b, _)| is_usable(a) && is_usable(b)).collect();
    let off: Vec<Pair> =
        pairs.iter().copied().filter(|(_, _, link)| link.is_through_host()).collect();
    if off.is_empty() {
        return None;
    }
    let driver_blames_cards = driver_blames_cards(reading, &off);
    let cards_lack_it = driver_blames_cards || cards_lack_p2p(node, &off, pairs.len());
    let is_as_built = cards_lack_it || board_lacks_p2p_through_cpu(node, &off, pairs.len());
    let fix = if driver_blames_cards {
        "The status GNS means that the card has no P2P, so no setting turns it on."
    } else if cards_lack_it {
        "Consumer cards and many virtual machines have no P2P. If these should, check the BIOS's \
         ACS and IOMMU settings."
    } else {
        "Check the BIOS's ACS and IOMMU settings, and on an NVSwitch board that the fabric \
         manager runs."
    };
    let described = off.iter().map(|(a, b, link)| format!("GPU{a} and GPU{b} ({link})"));
    Some(Finding {
        check: Check::P2pOff,
        severity: Severity::unless_as_built(is_as_built),
        gpus: distinct(off.iter().flat_map(|&(a, b, _)| [a, b])),
        summary: format!("P2P is off for {} of {} pairs", off.len(), pairs.len()),
        evidence: listed(described, ", ") + ".",
        cost: "Their data goes through host memory, and is weighed so. On an NVLink pair NCCL \
               refuses to start."
            .into(),
        fix: fix.into(),
    })
}

/// Whether every pair without P2P has the status `GNS`. Cards with NVLink do support P2P.
fn driver_blames_cards(reading: &Reading, off: &[Pair]) -> bool {
    let mut blamed = HashSet::new();
    for observation in &reading.observations {
        if let Observation::CardLacksP2p { gpus } = *observation {
            blamed.insert(gpus);
        }
    }
    off.iter().all(|&(a, b, link)| link.kind().nvlinks() == 0 && blamed.contains(&[a, b]))
}

pub(super) fn p2p_slower_than_off(reading: &Reading) -> Option<Finding> {
    let mut gpus = Vec::new();
    let mut evidence = Vec::new();
    for observation in &reading.observations {
        if let Observation::SlowerWithP2p { gpus: [a, b], with_p2p, without_p2p } = *observation {
            let factor = f64::from(without_p2p) / f64::from(with_p2p);
            gpus.extend([a, b]);
            evidence.push(format!(
                "GPU{a} and GPU{b} are {factor:.0} times slower with P2P on ({with_p2p} MB/s) than \
                 off ({without_p2p} MB/s)"
            ));
        }
    }
    if gpus.is_empty() {
        return None;
    }
    Some(Finding {
        check: Check::P2pSlowerThanOff,
        severity: Severity::Fault,
        gpus: distinct(gpus),
        summary: "P2P is slower than going through host memory".into(),
        evidence: listed(evidence, "; ") + ".",
        cost: "A job that uses P2P on such a pair runs at that pace, and can hang.".into(),
        fix: "Turn off ACS in the BIOS, and turn off the IOMMU or set `iommu=pt`. Until then, \
              NCCL_P2P_DISABLE=1 sends a job's data through host memory."
            .into(),
    })
}

pub(super) fn p2p_unknown(node: &Topology) -> Option<Finding> {
    let gpus = node.gpus_with_unknown_p2p();
    if gpus.is_empty() {
        return None;
    }
    Some(Finding {
        check: Check::P2pUnknown,
        severity: Severity::Advice,
        summary: "It is not known whether the GPUs have P2P".into(),
        evidence: format!(
            "{} share PCIe switches, and the source has no P2P status and no model.",
            named(&gpus)
        ),
        cost: "P2P is assumed, so jobs are kept under one switch. Without it, as on GeForce RTX \
               cards, those GPUs compete for the switch's uplink and make the slowest sets."
            .into(),
        fix: "Run `nvidia-smi topo -p2p r` on the machine, and pass its output with --p2p.".into(),
        gpus,
    })
}

/// Whether the cards, or the virtual machine around them, have no P2P at all. NVLinks, and a PCIe
/// switch that joins every GPU, are there for P2P, so with those its absence is a fault.
fn cards_lack_p2p(node: &Topology, off: &[Pair], pair_count: usize) -> bool {
    if off.iter().any(|(_, _, link)| link.kind().nvlinks() > 0) {
        return false;
    }
    let is_geforce = |model: &str| model.contains("GeForce") || has_no_p2p_over_pcie(model);
    let is_known_by_model = off.iter().all(|(_, _, link)| link.p2p().is_none());
    if is_known_by_model
        || usable(node).all(|(_, gpu)| gpu.model.as_deref().is_some_and(is_geforce))
    {
        return true;
    }
    off.len() == pair_count && off.iter().any(goes_through_cpu)
}

/// Many boards have no P2P through the CPU, which then costs every GPU as many peers.
fn board_lacks_p2p_through_cpu(node: &Topology, off: &[Pair], pair_count: usize) -> bool {
    let peers_lost = |gpu| off.iter().filter(|&&(a, b, _)| a == gpu || b == gpu).count();
    let (first_gpu, ..) = off[0];
    off.len() < pair_count
        && off.iter().all(goes_through_cpu)
        && usable(node).all(|(gpu, _)| peers_lost(gpu) == peers_lost(first_gpu))
}

fn goes_through_cpu((_, _, link): &Pair) -> bool {
    link.kind() >= LinkType::HostBridge
}

/// A GPU whose PCIe link is below what it or its twins can do.
struct NarrowLink {
    gpu: usize,
    evidence: String,
    is_as_built: bool,
}

/// At most two findings: links that have lost lanes or speed, and slots that are built narrow.
pub(super) fn narrow_links(reading: &Reading) -> Vec<Finding> {
    let narrow = usable(&reading.topology).filter_map(|(index, _)| narrow_link(reading, index));
    let (as_built, degraded): (Vec<_>, Vec<_>) = narrow.partition(|link| link.is_as_built);
    [degraded, as_built].into_iter().filter_map(narrow_link_finding).collect()
}

fn narrow_link(reading: &Reading, index: usize) -> Option<NarrowLink> {
    let node = &reading.topology;
    let gpu = node.gpu(index)?;
    let widest = twins(node, gpu).filter_map(|(_, twin)| twin.pcie_width).max();
    let newest = twins(node, gpu).filter_map(|(_, twin)| twin.pcie_generation).max();

    let mut shortfalls = Vec::new();
    let mut is_as_built = true;
    if let (Some(lanes), Some(due)) = (gpu.pcie_width, widest.max(gpu.pcie_max_width))
        && lanes < due
    {
        shortfalls.push(format!("x{lanes} in place of x{due}"));
        is_as_built = is_slot_built_narrow(reading, index, gpu, lanes);
    }
    if let (Some(generation), Some(due)) = (gpu.pcie_generation, newest)
        && generation < due
    {
        shortfalls.push(format!("Gen{generation} in place of Gen{due}"));
        is_as_built = false;
    }
    if shortfalls.is_empty() {
        return None;
    }
    let evidence = format!("GPU{index} runs at {}", shortfalls.join(" and "));
    Some(NarrowLink { gpu: index, evidence, is_as_built })
}

/// Whether the slot has no more than the `lanes` in use. Not every board shows that in sysfs, so
/// several twins that all run equally narrow, as on an x8/x8 board, are taken to be built so too.
fn is_slot_built_narrow(reading: &Reading, index: usize, gpu: &Gpu, lanes: u32) -> bool {
    let slot_says_so = reading.observations.contains(&Observation::SlotWidth { gpu: index, lanes });
    let driver_says_so = gpu.pcie_max_width == Some(lanes);
    let widths: Vec<_> = twins(&reading.topology, gpu).map(|(_, twin)| twin.pcie_width).collect();
    let twins_are_alike = widths.len() > 1 && widths.iter().all(|&width| width == Some(lanes));
    slot_says_so || driver_says_so || twins_are_alike
}

/// All `links` are as built, or none is.
fn narrow_link_finding(links: Vec<NarrowLink>) -> Option<Finding> {
    let is_as_built = links.first()?.is_as_built;
    let gpus: Vec<usize> = links.iter().map(|link| link.gpu).collect();
    let subject = if is_as_built { "a narrow PCIe slot" } else { "a narrowed PCIe link" };
    let fix = if is_as_built {
        "Many boards share their lanes among the slots, as x8/x8. If this one should not, check \
         the slots' BIOS settings."
    } else {
        "Look again under load. If it stays, reseat the card and its riser, and check the slot's \
         BIOS settings."
    };
    Some(Finding {
        check: Check::NarrowPcie,
        severity: Severity::unless_as_built(is_as_built),
        summary: format!("{}: {subject}", named(&gpus)),
        evidence: listed(links.into_iter().map(|link| link.evidence), "; ") + ".",
        cost: "Half the lanes, or one generation less, halves the bandwidth to the host, to NICs \
               and to PCIe peers."
            .into(),
        fix: fix.into(),
        gpus,
    })
}

pub(super) fn far_from_nics(node: &Topology) -> Option<Finding> {
    let is_far = |&gpu: &usize| node.nearest_nic(gpu) == Some(LinkType::CrossSocket);
    let gpus: Vec<usize> = usable(node).map(|(index, _)| index).filter(is_far).collect();
    if gpus.is_empty() {
        return None;
    }
    let nics = listed(node.nics().iter().map(|nic| nic.name.clone()), ", ");
    Some(Finding {
        check: Check::FarFromNics,
        severity: Severity::Advice,
        summary: format!("{}: far from every NIC", named(&gpus)),
        evidence: format!("Their path to {nics} is SYS."),
        cost: "Their traffic to other nodes crosses CPU sockets, without GPUDirect RDMA. Jobs \
               within the node are not affected."
            .into(),
        fix: "For jobs that span nodes, put a NIC on their socket.".into(),
        gpus,
    })
}
