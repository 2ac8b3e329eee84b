//! The table for people, laid out like `nvidia-smi topo -m` so that it reads back.

use std::collections::{BTreeMap, BTreeSet};

use crate::device::{Gpu, Withheld};
use crate::graph::{Link, Topology};

pub(crate) const SIMULATED_BANNER: &str = "Simulated GPUs";
const WITHHELD: &str = "withheld: ";

impl Topology {
    /// The link matrix with a legend of weights. [`parse`](crate::parse) reads its links,
    /// affinities, NICs and withheld GPUs back; only JSON and YAML carry the rest.
    pub fn to_table(&self) -> String {
        self.table(aligned(&self.matrix_rows()))
    }

    /// The same table for a terminal, its links coloured from green for the cheapest to red.
    #[doc(hidden)]
    pub fn to_coloured_table(&self) -> String {
        const CHEAP_TO_COSTLY: [u8; 6] = [34, 70, 142, 172, 166, 160];
        let weights =
            Vec::from_iter(BTreeSet::from_iter(self.links().map(|(_, _, link)| link.weight())));
        let paint = |row: usize, column: usize, cell: &str| {
            let link = self.link(row.checked_sub(1)?, column.checked_sub(1)?)?;
            let rank = weights.partition_point(|&weight| weight < link.weight());
            let colour =
                CHEAP_TO_COSTLY[rank * (CHEAP_TO_COSTLY.len() - 1) / (weights.len() - 1).max(1)];
            Some(format!("\x1b[38;5;{colour}m{cell}\x1b[0m"))
        };
        self.table(aligned_and_painted(&self.matrix_rows(), paint))
    }

    fn table(&self, matrix: String) -> String {
        let banner =
            if self.is_simulated() { format!("{SIMULATED_BANNER}\n") } else { String::new() };
        let sections = [
            banner,
            matrix,
            titled("Weights", &self.weight_rows()),
            titled("GPUs", &self.identity_rows()),
            titled("NIC Legend", &self.nic_rows()),
        ];
        sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
    }

    fn matrix_rows(&self) -> Vec<Vec<String>> {
        let indices = 0..self.gpu_count();
        let nics = self.nics().iter().filter(|nic| !nic.links.is_empty());
        let mut header = vec![String::new()];
        header.extend(indices.clone().map(|index| format!("GPU{index}")));
        header.extend(nics.clone().map(|nic| nic.name.clone()));
        header.extend(["CPU Affinity".into(), "NUMA Affinity".into()]);
        let mut rows = vec![header];
        for (a, gpu) in self.gpus().enumerate() {
            let mut row = vec![format!("GPU{a}")];
            row.extend(indices.clone().map(|b| self.cell(a, b)));
            row.extend(nics.clone().map(|nic| nic.links[a].to_string()));
            row.extend(
                [&gpu.cpu_affinity, &gpu.numa].map(|list| list.clone().unwrap_or("N/A".into())),
            );
            rows.push(row);
        }
        rows
    }

    fn weight_rows(&self) -> Vec<Vec<String>> {
        let mut ranges = BTreeMap::new();
        for (_, _, link) in self.links() {
            let weight = link.weight();
            let (_, low, high) = ranges
                .entry((link.kind(), link.p2p() == Some(false)))
                .or_insert((link, weight, weight));
            (*low, *high) = (weight.min(*low), weight.max(*high));
        }
        let row = |(link, low, high): (Link, u32, u32)| {
            let weight = if low == high { low.to_string() } else { format!("{low} to {high}") };
            let remarks = [
                (link.p2p() == Some(false), ", P2P off"),
                (link.megabytes_per_second().is_some(), ", as measured"),
            ];
            let remarks: String =
                remarks.iter().filter(|(holds, _)| *holds).map(|(_, remark)| *remark).collect();
            vec![link.to_string(), weight, link.kind().description() + &remarks]
        };
        ranges.into_values().map(row).collect()
    }

    fn identity_rows(&self) -> Vec<Vec<String>> {
        let facts = |gpu: &Gpu| {
            [
                gpu.uuid.clone(),
                gpu.model.clone(),
                gpu.memory_mib.map(|mebibytes| format!("{mebibytes} MiB")),
                gpu.pci_address.clone(),
                gpu.pcie_generation.map(|generation| format!("PCIe Gen{generation}")),
                gpu.pcie_width.map(|lanes| format!("x{lanes}")),
                gpu.fabric
                    .as_ref()
                    .map(|fabric| format!("fabric {}/{}", fabric.cluster_uuid, fabric.clique_id)),
                gpu.withheld.map(|reason| format!("{WITHHELD}{reason}")),
            ]
        };
        let known = self
            .gpus()
            .map(facts)
            .enumerate()
            .filter(|(_, facts)| facts.iter().any(Option::is_some));
        known
            .map(|(index, facts)| {
                [index.to_string()]
                    .into_iter()
                    .chain(facts.map(Option::unwrap_or_default))
                    .collect()
            })
            .collect()
    }

    fn nic_rows(&self) -> Vec<Vec<String>> {
        let nics = self.nics().iter();
        nics.filter_map(|nic| Some(vec![format!("{}:", nic.name), nic.device.clone()?])).collect()
    }
}

/// Reads back a line of the GPU list, so that a withheld GPU is not handed out from a saved table.
pub(crate) fn withheld_in_table(line: &str) -> Option<(usize, Withheld)> {
    let (facts, reason) = line.trim().rsplit_once(WITHHELD)?;
    let reason =
        [Withheld::Mig, Withheld::Lost].into_iter().find(|known| known.to_string() == reason)?;
    Some((facts.split_whitespace().next()?.parse().ok()?, reason))
}

fn titled(title: &str, rows: &[Vec<String>]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let body: String = aligned(rows).lines().map(|line| format!("  {line}\n")).collect();
    format!("{title}:\n{body}")
}

/// Lines up the columns of rows of equal length.
pub fn aligned(rows: &[Vec<String>]) -> String {
    aligned_and_painted(rows, |_, _, _| None)
}

/// `paint` may wrap a cell in escape codes, which take no room. Empty columns are left out.
fn aligned_and_painted(
    rows: &[Vec<String>],
    paint: impl Fn(usize, usize, &str) -> Option<String>,
) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let mut text = String::new();
    for (at, row) in rows.iter().enumerate() {
        let mut padding = 0;
        for (column, cell) in row.iter().enumerate().filter(|&(column, _)| widths[column] > 0) {
            if !cell.is_empty() {
                text.extend(std::iter::repeat_n(' ', std::mem::take(&mut padding)));
                text += paint(at, column, cell).as_ref().unwrap_or(cell);
            }
            padding += widths[column] - cell.chars().count() + 2;
        }
        text.push('\n');
    }
    text
}
