//! Checks a document and builds its topology.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use super::{Document, GpuEntry, Matrix, NicEntry};
use crate::device::{Gpu, Nic, Withheld};
use crate::error::Error;
use crate::graph::{LinkTest, Topology, check_gpu_count};
use crate::link::{Label, LinkType};
use crate::peers::{MAX_MEGABYTES_PER_SECOND, worse_cell};
use crate::syntax::Scalar;
use crate::warning::Warning;
use crate::weights::{Weights, parse_weight};

/// Drops the warnings. For input from people, use [`parse`](crate::parse).
impl<'de> Deserialize<'de> for Topology {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let document = Document::deserialize(input)?;
        document.into_topology(&mut Vec::new()).map_err(serde::de::Error::custom)
    }
}

impl Document<Scalar> {
    pub fn into_topology(self, warnings: &mut Vec<Warning>) -> Result<Topology, Error> {
        let count = self.gpus.as_ref().map_or(self.links.len(), Vec::len);
        check_gpu_count(count)?;
        let gpus = match self.gpus {
            Some(entries) => read_gpus(entries)?,
            None => vec![Gpu::default(); count],
        };
        let labels = read_matrix("links", &self.links, count, count, read_label)?;
        let nics = read_nics(self.nics, &self.nic_links, count)?;
        let label = |a: usize, b: usize| labels[a][b].expect("only the diagonal is X");
        let mut topology = Topology::from_matrix(gpus, nics, label, warnings)?;

        apply_link_tests(&mut topology, &self.p2p, &self.megabytes_per_second)?;
        if let Some(weights) = &self.weights {
            apply_weights(&mut topology, weights, warnings)?;
        }
        Ok(if self.simulated { topology.into_simulated() } else { topology })
    }
}

fn read_gpus(entries: Vec<GpuEntry>) -> Result<Vec<Gpu>, Error> {
    let mut gpus = Vec::with_capacity(entries.len());
    for (position, entry) in entries.into_iter().enumerate() {
        if let Some(index) = entry.index
            && index != position
        {
            let problem = format!(
                "is {index}, not {position}; list the GPUs in order from 0, as `links` does"
            );
            return Err(Error::invalid(format!("gpus[{position}].index"), problem));
        }
        let in_mig_mode = (!entry.mig_instances.is_empty()).then_some(Withheld::Mig);
        gpus.push(Gpu {
            uuid: entry.uuid,
            model: entry.model,
            cpu_affinity: entry.cpu_affinity,
            numa: entry.numa,
            memory_mib: entry.memory_mib,
            pci_address: entry.pci_address,
            minor: entry.minor,
            pcie_generation: entry.pcie_generation,
            pcie_width: entry.pcie_width,
            pcie_max_width: entry.pcie_max_width,
            fabric: entry.fabric,
            withheld: entry.withheld.or(in_mig_mode),
            mig_instances: entry.mig_instances,
        });
    }
    Ok(gpus)
}

fn read_nics(
    entries: Vec<NicEntry>,
    cells: &Matrix<String>,
    gpu_count: usize,
) -> Result<Vec<Nic>, Error> {
    let rows = if cells.is_empty() {
        vec![Vec::new(); entries.len()]
    } else {
        read_matrix("nic_links", cells, entries.len(), gpu_count, read_nic_link)?
    };
    let mut nics = Vec::with_capacity(entries.len());
    for (entry, links) in entries.into_iter().zip(rows) {
        nics.push(Nic { name: entry.name, device: entry.device, links });
    }
    Ok(nics)
}

/// Applies the `p2p` and `megabytes_per_second` matrices, either of which may be absent.
fn apply_link_tests(
    topology: &mut Topology,
    p2p_cells: &Matrix<String>,
    speed_cells: &Matrix<u32>,
) -> Result<(), Error> {
    let count = topology.gpu_count();
    let mut p2p = Vec::new();
    if !p2p_cells.is_empty() {
        p2p = read_matrix("p2p", p2p_cells, count, count, read_p2p)?;
    }
    let mut speeds = Vec::new();
    if !speed_cells.is_empty() {
        speeds = read_matrix("megabytes_per_second", speed_cells, count, count, read_speed)?;
    }
    topology.apply_link_tests(|a, b| LinkTest {
        p2p: worse_cell(&p2p, a, b),
        megabytes_per_second: worse_cell(&speeds, a, b),
    });
    Ok(())
}

fn apply_weights(
    topology: &mut Topology,
    cells: &Matrix<Scalar>,
    warnings: &mut Vec<Warning>,
) -> Result<(), Error> {
    let count = topology.gpu_count();
    let weights = read_matrix("weights", cells, count, count, read_weight)?;
    topology.set_weights(|a, b| weights[a][b].max(weights[b][a]));
    for (a, b, link) in topology.links() {
        if weights[a][b] != weights[b][a] {
            warnings.push(Warning::new(format!(
                "GPU{a} and GPU{b} disagree on their weight; the higher one, {}, stands",
                link.weight()
            )));
        }
    }
    // The usual cause of either fault: `links` was edited in a dump and `weights` was not.
    if let Some(fault) = uneven_weights(topology).or_else(|| inverted_weights(topology)) {
        warnings.push(Warning::new(format!(
            "{fault}; the listed weights stand, so delete `weights` to weigh the links afresh"
        )));
    }
    Ok(())
}

/// Describes the first link whose weight differs from that of a like link.
fn uneven_weights(topology: &Topology) -> Option<String> {
    let default_weights = topology.link_weights(&Weights::default());
    let mut usual_weights = BTreeMap::new();
    for ((a, b, link), default_weight) in topology.links().zip(default_weights) {
        let weight = link.weight();
        let likeness = (link.kind(), link.path(), link.megabytes_per_second(), default_weight);
        let usual = *usual_weights.entry(likeness).or_insert(weight);
        if usual != weight {
            return Some(format!(
                "{link} weighs {weight} between GPU{a} and GPU{b} but {usual} elsewhere"
            ));
        }
    }
    None
}

/// Says so if a PCIe path weighs less than an NVLink, and no measurement accounts for it.
fn inverted_weights(topology: &Topology) -> Option<String> {
    let mut highest_nvlink = u32::MIN;
    let mut lowest_pcie = u32::MAX;
    for (_, _, link) in topology.links() {
        if link.megabytes_per_second().is_some() {
            continue;
        }
        if link.path().nvlinks() > 0 {
            highest_nvlink = highest_nvlink.max(link.weight());
        } else {
            lowest_pcie = lowest_pcie.min(link.weight());
        }
    }
    (lowest_pcie < highest_nvlink).then(|| "a PCIe path weighs less than an NVLink".into())
}

/// One cell of a matrix in the document.
struct Cell<'a, T> {
    value: &'a T,
    is_diagonal: bool,
}

/// Checks that a matrix has `height` rows of `width` cells, and reads each cell.
fn read_matrix<T, U>(
    field: &str,
    rows: &Matrix<T>,
    height: usize,
    width: usize,
    read_cell: impl Fn(Cell<T>) -> Result<U, String>,
) -> Result<Matrix<U>, Error> {
    if rows.len() != height {
        let problem = format!("has {} rows but needs {height}; is it cut off?", rows.len());
        return Err(Error::invalid(field, problem));
    }
    let mut matrix = Vec::with_capacity(height);
    for (a, row) in rows.iter().enumerate() {
        if row.len() != width {
            let problem = format!("has {} cells but needs {width}, one for each GPU", row.len());
            return Err(Error::invalid(format!("{field}[{a}]"), problem));
        }
        let mut values = Vec::with_capacity(width);
        for (b, value) in row.iter().enumerate() {
            match read_cell(Cell { value, is_diagonal: a == b }) {
                Ok(value) => values.push(value),
                Err(problem) => return Err(Error::invalid(format!("{field}[{a}][{b}]"), problem)),
            }
        }
        matrix.push(values);
    }
    Ok(matrix)
}

fn read_label(cell: Cell<String>) -> Result<Option<Label>, String> {
    match Label::parse_cell(cell.value).map_err(|error| error.to_string())? {
        None if !cell.is_diagonal => Err("`X` belongs only on the diagonal".into()),
        Some(_) if cell.is_diagonal => Err("a GPU's link to itself must be `X`".into()),
        label => Ok(label),
    }
}

fn read_nic_link(cell: Cell<String>) -> Result<LinkType, String> {
    cell.value.parse().map_err(|error: Error| error.to_string())
}

fn read_p2p(cell: Cell<String>) -> Result<Option<bool>, String> {
    match cell.value.to_ascii_uppercase().as_str() {
        "OK" => Ok(Some(true)),
        "NS" => Ok(Some(false)),
        "U" | "X" => Ok(None),
        _ => Err("use `OK`, `NS` for not supported, or `U` for unknown".into()),
    }
}

fn read_speed(cell: Cell<u32>) -> Result<Option<u32>, String> {
    match *cell.value {
        0 => Ok(None),
        speed @ 1..=MAX_MEGABYTES_PER_SECOND => Ok(Some(speed)),
        _ => Err(format!("the limit is {MAX_MEGABYTES_PER_SECOND}")),
    }
}

fn read_weight(cell: Cell<Scalar>) -> Result<u32, String> {
    let weight = parse_weight(&cell.value.0)?;
    if cell.is_diagonal && weight != 0 {
        return Err("a GPU's weight to itself must be 0".into());
    }
    Ok(weight)
}
