//! The table for people, laid out like `nvidia-smi topo -m` so that it reads back.

use std::collections::BTreeMap;

use super::columns::{aligned, aligned_and_coloured};
use crate::device::{Gpu, MigInstance, Nic, Withheld};
use crate::graph::{Link, Topology};

pub(crate) const SIMULATED_BANNER: &str = "Simulated GPUs";
const WITHHELD_PREFIX: &str = "withheld: ";
/// Terminal colours from green to red.
const CHEAP_TO_COSTLY: [u8; 6] = [34, 70, 142, 172, 166, 160];

impl Topology {
    /// The link matrix with a legend of weights. [`parse`](crate::parse) reads its links,
    /// affinities, NICs and withheld GPUs back; only JSON and YAML carry the rest.
    pub fn to_table(&self) -> String {
        self.with_legends(aligned(&self.matrix_rows()))
    }

    /// The same table for a terminal, its links coloured from green for the cheapest to red.
    #[doc(hidden)]
    pub fn to_coloured_table(&self) -> String {
        let mut weights: Vec<u32> = self.links().map(|(_, _, link)| link.weight()).collect();
        weights.sort_unstable();
        weights.dedup();
        let highest_rank = weights.len().saturating_sub(1).max(1);
        // The first row and the first column hold the labels.
        let colour_of = |row: usize, column: usize| {
            let link = self.link(row.checked_sub(1)?, column.checked_sub(1)?)?;
            let rank = weights.partition_point(|&weight| weight < link.weight());
            Some(CHEAP_TO_COSTLY[rank * (CHEAP_TO_COSTLY.len() - 1) / highest_rank])
        };
        self.with_legends(aligned_and_coloured(&self.matrix_rows(), colour_of))
    }

    fn with_legends(&self, matrix: String) -> String {
        let mut sections = Vec::new();
        if self.is_simulated() {
            sections.push(format!("{SIMULATED_BANNER}\n"));
        }
        sections.push(matrix);
        sections.extend(legend("Weights", &self.weight_rows()));
        sections.extend(legend("GPUs", &self.gpu_rows()));
        sections.extend(legend("MIG instances", &self.mig_rows()));
        sections.extend(legend("NIC Legend", &self.nic_rows()));
        sections.join("\n")
    }

    fn matrix_rows(&self) -> Vec<Vec<String>> {
        let count = self.gpu_count();
        let nics: Vec<&Nic> = self.nics().iter().filter(|nic| !nic.links.is_empty()).collect();

        let mut header = vec![String::new()];
        header.extend((0..count).map(|index| format!("GPU{index}")));
        header.extend(nics.iter().map(|nic| nic.name.clone()));
        header.extend(["CPU Affinity".into(), "NUMA Affinity".into()]);

        let mut rows = vec![header];
        for (index, gpu) in self.gpus().enumerate() {
            let mut row = vec![format!("GPU{index}")];
            row.extend((0..count).map(|other| self.cell(index, other)));
            row.extend(nics.iter().map(|nic| nic.links[index].to_string()));
            row.push(gpu.cpu_affinity.as_deref().unwrap_or("N/A").to_owned());
            row.push(gpu.numa.as_deref().unwrap_or("N/A").to_owned());
            rows.push(row);
        }
        rows
    }

    /// A row for each type of link, and another for those of a type that have no P2P.
    fn weight_rows(&self) -> Vec<Vec<String>> {
        let mut like_links = BTreeMap::<_, Vec<Link>>::new();
        for (_, _, link) in self.links() {
            like_links.entry((link.kind(), link.is_through_host())).or_default().push(link);
        }
        like_links.values().map(|links| weight_row(links)).collect()
    }

    /// A row for each GPU of which anything is known beyond the matrix.
    fn gpu_rows(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        for (index, gpu) in self.gpus().enumerate() {
            let facts = facts(gpu);
            if facts.iter().any(Option::is_some) {
                let mut row = vec![index.to_string()];
                row.extend(facts.map(Option::unwrap_or_default));
                rows.push(row);
            }
        }
        rows
    }

    fn mig_rows(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        for (index, gpu) in self.gpus().enumerate() {
            for MigInstance { profile, uuid, memory_mib, .. } in &gpu.mig_instances {
                let memory = format!("{memory_mib} MiB");
                rows.push(vec![index.to_string(), uuid.clone(), profile.clone(), memory]);
            }
        }
        rows
    }

    fn nic_rows(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        for nic in self.nics() {
            if let Some(device) = &nic.device {
                rows.push(vec![format!("{}:", nic.name), device.clone()]);
            }
        }
        rows
    }
}

/// The label, the weights and the description of like links, of which there is at least one.
fn weight_row(links: &[Link]) -> Vec<String> {
    let example = links[0];
    let weights = range_text(links.iter().map(|link| link.weight()), |weight| weight.to_string());
    let mut description = example.kind().description();
    if example.p2p() == Some(false) {
        description += ", P2P off";
    } else if example.is_through_host() {
        description += ", no P2P on this model";
    }
    let speeds = links.iter().filter_map(|link| link.megabytes_per_second());
    if let Some(speeds) = range_text(speeds, |speed| (f64::from(speed) / 1000.0).to_string()) {
        description += &format!(", measured at {speeds} GB/s");
    }
    vec![example.to_string(), weights.unwrap_or_default(), description]
}

/// As in `3` or `3 to 5`; `None` without values.
fn range_text(values: impl Iterator<Item = u32>, show: impl Fn(u32) -> String) -> Option<String> {
    let values: Vec<u32> = values.collect();
    let lowest = *values.iter().min()?;
    let highest = *values.iter().max()?;
    if lowest == highest {
        return Some(show(lowest));
    }
    Some(format!("{} to {}", show(lowest), show(highest)))
}

/// The columns of the list of GPUs.
fn facts(gpu: &Gpu) -> [Option<String>; 8] {
    let fabric = gpu.fabric.as_ref();
    [
        gpu.uuid.clone(),
        gpu.model.clone(),
        gpu.memory_mib.map(|mebibytes| format!("{mebibytes} MiB")),
        gpu.pci_address.clone(),
        gpu.pcie_generation.map(|generation| format!("PCIe Gen{generation}")),
        gpu.pcie_width.map(|lanes| format!("x{lanes}")),
        fabric.map(|fabric| format!("fabric {}/{}", fabric.cluster_uuid, fabric.clique_id)),
        gpu.withheld.map(|reason| format!("{WITHHELD_PREFIX}{reason}")),
    ]
}

/// Reads a withheld GPU's index and reason back from a line of the list of GPUs, so that such a GPU
/// is not handed out from a saved table.
pub(crate) fn withheld_in_table(line: &str) -> Option<(usize, Withheld)> {
    let (facts, reason) = line.trim().rsplit_once(WITHHELD_PREFIX)?;
    let reasons = [Withheld::Mig, Withheld::Lost, Withheld::TimeSliced];
    let reason = reasons.into_iter().find(|known| known.to_string() == reason)?;
    let index = facts.split_whitespace().next()?.parse().ok()?;
    Some((index, reason))
}

/// Indented rows under a title; `None` without rows.
fn legend(title: &str, rows: &[Vec<String>]) -> Option<String> {
    if rows.is_empty() {
        return None;
    }
    let body: String = aligned(rows).lines().map(|line| format!("  {line}\n")).collect();
    Some(format!("{title}:\n{body}"))
}
