//! Writes a topology as a document.

use std::mem;

use serde::{Serialize, Serializer};

use super::{Document, GpuEntry, Matrix, NicEntry};
use crate::device::Gpu;
use crate::graph::{Link, Topology};
use crate::link::LinkType;

impl Serialize for Topology {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        self.to_document().serialize(output)
    }
}

impl Topology {
    /// The whole topology as one line of JSON, which [`parse`](crate::parse) reads back.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("the layout has only string keys") + "\n"
    }

    /// The whole topology as YAML, which [`parse`](crate::parse) reads back.
    pub fn to_yaml(&self) -> String {
        // serde_yaml would put each cell on a line of its own, so the matrices are taken out of
        // the document and written as rows.
        let mut document = self.to_document();
        let matrices = [
            yaml_matrix("links", mem::take(&mut document.links)),
            yaml_matrix("nic_links", mem::take(&mut document.nic_links)),
            yaml_matrix("p2p", mem::take(&mut document.p2p)),
            yaml_matrix("megabytes_per_second", mem::take(&mut document.megabytes_per_second)),
            yaml_matrix("weights", document.weights.take().unwrap_or_default()),
        ];
        let devices = serde_yaml::to_string(&document).expect("the layout has only string keys");
        devices + &matrices.concat()
    }

    fn to_document(&self) -> Document<u32> {
        let mut nics = Vec::new();
        let mut nic_links = Vec::new();
        for nic in self.nics() {
            nics.push(NicEntry { name: nic.name.clone(), device: nic.device.clone() });
            if !nic.links.is_empty() {
                nic_links.push(nic.links.iter().map(LinkType::to_string).collect());
            }
        }
        Document {
            simulated: self.is_simulated(),
            gpus: Some(self.gpus().enumerate().map(|(index, gpu)| gpu_entry(index, gpu)).collect()),
            nics,
            links: self.matrix(|a, b| self.cell(a, b)),
            nic_links,
            p2p: self.matrix_if_known(Link::p2p, p2p_cell),
            megabytes_per_second: self
                .matrix_if_known(Link::megabytes_per_second, Option::unwrap_or_default),
            weights: Some(self.matrix(|a, b| self.link(a, b).map_or(0, Link::weight))),
        }
    }

    /// The matrix of one fact about links; empty if the fact is known of no link.
    fn matrix_if_known<F, T>(
        &self,
        fact: fn(Link) -> Option<F>,
        cell: impl Fn(Option<F>) -> T,
    ) -> Matrix<T> {
        if self.links().all(|(_, _, link)| fact(link).is_none()) {
            return Vec::new();
        }
        self.matrix(|a, b| cell(self.link(a, b).and_then(fact)))
    }

    fn matrix<T>(&self, cell: impl Fn(usize, usize) -> T) -> Matrix<T> {
        let count = self.gpu_count();
        let row = |a| (0..count).map(|b| cell(a, b)).collect();
        (0..count).map(row).collect()
    }
}

fn gpu_entry(index: usize, gpu: &Gpu) -> GpuEntry {
    GpuEntry {
        index: Some(index),
        uuid: gpu.uuid.clone(),
        model: gpu.model.clone(),
        cpu_affinity: gpu.cpu_affinity.clone(),
        numa: gpu.numa.clone(),
        memory_mib: gpu.memory_mib,
        pci_address: gpu.pci_address.clone(),
        minor: gpu.minor,
        pcie_generation: gpu.pcie_generation,
        pcie_width: gpu.pcie_width,
        pcie_max_width: gpu.pcie_max_width,
        fabric: gpu.fabric.clone(),
        withheld: gpu.withheld,
        mig_instances: gpu.mig_instances.clone(),
    }
}

fn p2p_cell(p2p: Option<bool>) -> String {
    match p2p {
        Some(true) => "OK".into(),
        Some(false) => "NS".into(),
        None => "U".into(),
    }
}

/// A field with one line for each row; nothing if the matrix is empty.
fn yaml_matrix<T: ToString>(field: &str, matrix: Matrix<T>) -> String {
    if matrix.is_empty() {
        return String::new();
    }
    let mut yaml = format!("{field}:\n");
    for row in matrix {
        let cells: Vec<String> = row.iter().map(T::to_string).collect();
        yaml += &format!("- [{}]\n", cells.join(", "));
    }
    yaml
}
