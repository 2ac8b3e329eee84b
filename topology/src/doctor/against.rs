//! Where a node falls short of a known-good one. A fact that either lacks is not compared.

use super::finding::{Check, Finding, Severity, distinct, listed};
use crate::graph::{Link, Topology};

/// Runs of a bandwidth test differ by less than this.
const SLOWER_PERCENT: u64 = 20;

/// One way in which the node is worse than the reference.
struct Shortfall {
    gpus: Vec<usize>,
    evidence: String,
}

/// The wording of one kind of shortfall.
struct Subject {
    summary: &'static str,
    cost: &'static str,
    fix: &'static str,
}

const GPU_COUNT: Subject = Subject {
    summary: "The number of GPUs differs from the reference's",
    cost: "Indices no longer match, so nothing else was compared.",
    fix: "Look for a missing GPU with `lspci -d 10de:`, or pick a reference of the same build.",
};
const LINKS: Subject = Subject {
    summary: "Links are worse than the reference's",
    cost: "Jobs that span these pairs communicate more slowly.",
    fix: "Check `nvidia-smi nvlink --status`, the bridges, and that each card is in the same slot.",
};
const GPUS: Subject = Subject {
    summary: "GPUs fall short of the reference's",
    cost: "Jobs on them may run slower or out of memory.",
    fix: "Check the cards, their seating and the BIOS settings.",
};
const NICS: Subject = Subject {
    summary: "NICs are fewer or farther than the reference's",
    cost: "Jobs that span nodes get less network bandwidth.",
    fix: "Check with `ibstat` that each NIC is there, and that it is in the same slot.",
};

pub(super) fn compare(node: &Topology, good: &Topology) -> Vec<Finding> {
    let mut findings = Vec::new();
    if node.gpu_count() != good.gpu_count() {
        let evidence =
            format!("it has {} GPUs and the reference has {}", node.gpu_count(), good.gpu_count());
        findings.extend(finding(&GPU_COUNT, vec![Shortfall { gpus: Vec::new(), evidence }]));
        return findings;
    }
    findings.extend(finding(&LINKS, worse_links(node, good)));
    findings.extend(finding(&GPUS, worse_gpus(node, good)));
    findings.extend(finding(&NICS, worse_nics(node, good)));
    findings
}

fn finding(subject: &Subject, shortfalls: Vec<Shortfall>) -> Option<Finding> {
    if shortfalls.is_empty() {
        return None;
    }
    Some(Finding {
        check: Check::WorseThanReference,
        severity: Severity::Fault,
        gpus: distinct(shortfalls.iter().flat_map(|shortfall| shortfall.gpus.iter().copied())),
        summary: subject.summary.into(),
        evidence: listed(shortfalls.into_iter().map(|shortfall| shortfall.evidence), "; ") + ".",
        cost: subject.cost.into(),
        fix: subject.fix.into(),
    })
}

fn worse_links(node: &Topology, good: &Topology) -> Vec<Shortfall> {
    let mut shortfalls = Vec::new();
    for ((a, b, own), (_, _, due)) in node.links().zip(good.links()) {
        if let Some(difference) = how_link_is_worse(own, due) {
            let evidence = format!("GPU{a} and GPU{b} {difference}");
            shortfalls.push(Shortfall { gpus: vec![a, b], evidence });
        }
    }
    shortfalls
}

fn how_link_is_worse(own: Link, due: Link) -> Option<String> {
    if own.kind() > due.kind() {
        return Some(format!("have {own} in place of {due}"));
    }
    if own.p2p() == Some(false) && due.p2p() == Some(true) {
        return Some("lack P2P".into());
    }
    let own_speed = u64::from(own.megabytes_per_second()?);
    let due_speed = u64::from(due.megabytes_per_second()?);
    let is_slower = 100 * own_speed < (100 - SLOWER_PERCENT) * due_speed;
    is_slower.then(|| format!("reach {own_speed} MB/s in place of {due_speed}"))
}

fn worse_gpus(node: &Topology, good: &Topology) -> Vec<Shortfall> {
    let mut shortfalls = Vec::new();
    for (index, (own, due)) in node.gpus().zip(good.gpus()).enumerate() {
        if let (Some(own), Some(due)) = (&own.model, &due.model)
            && own != due
        {
            let evidence = format!("GPU{index} is a {own} in place of a {due}");
            shortfalls.push(Shortfall { gpus: vec![index], evidence });
        }
        let amounts = [
            ("MiB of memory", own.memory_mib, due.memory_mib),
            ("PCIe lanes", own.pcie_width, due.pcie_width),
            ("as its PCIe generation", own.pcie_generation, due.pcie_generation),
        ];
        for (unit, own, due) in amounts {
            if let (Some(own), Some(due)) = (own, due)
                && own < due
            {
                let evidence = format!("GPU{index} has {own} {unit} in place of {due}");
                shortfalls.push(Shortfall { gpus: vec![index], evidence });
            }
        }
    }
    shortfalls
}

fn worse_nics(node: &Topology, good: &Topology) -> Vec<Shortfall> {
    let mut shortfalls = Vec::new();
    let own_count = node.nics().len();
    let due_count = good.nics().len();
    if own_count < due_count {
        let evidence = format!("it has {own_count} NICs in place of {due_count}");
        shortfalls.push(Shortfall { gpus: Vec::new(), evidence });
    }
    for gpu in 0..node.gpu_count() {
        if let (Some(own), Some(due)) = (node.nearest_nic(gpu), good.nearest_nic(gpu))
            && own > due
        {
            let evidence = format!("the nearest NIC of GPU{gpu} is {own} in place of {due}");
            shortfalls.push(Shortfall { gpus: vec![gpu], evidence });
        }
    }
    shortfalls
}
