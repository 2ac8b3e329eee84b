//! Our own JSON and YAML for a node: the one layout that is both written and read.
//!
//! The layout denies unknown fields, because people write it too. Between our own programs it is
//! read through `tolerant`. Leave a new field out when it is unused, so that older versions can
//! still read most documents.

mod limits;
mod read;
mod write;

pub(crate) use limits::LIMITS;

use serde::{Deserialize, Deserializer, Serialize};

use crate::device::{Fabric, MigInstance, Withheld};
use crate::syntax::Scalar;

type Matrix<T> = Vec<Vec<T>>;

/// The layout, over the type of a weight: a number when written, any scalar when read.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "W: Deserialize<'de>"))]
pub(crate) struct Document<W> {
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    simulated: bool,
    gpus: Option<Vec<GpuEntry>>,
    #[serde(default)]
    nics: Vec<NicEntry>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    links: Matrix<String>,
    /// A row for each NIC, a column for each GPU.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    nic_links: Matrix<String>,
    /// `OK`, `NS` for not supported, or `U` for unknown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    p2p: Matrix<String>,
    /// The measured bandwidths, with 0 where there is no measurement.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    megabytes_per_second: Matrix<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    weights: Option<Matrix<W>>,
}

/// A [`Gpu`](crate::Gpu) with its index.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct GpuEntry {
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uuid: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
    #[serde(default, deserialize_with = "affinity")]
    cpu_affinity: Option<String>,
    #[serde(default, deserialize_with = "affinity")]
    numa: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_mib: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pci_address: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    minor: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pcie_generation: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pcie_width: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pcie_max_width: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fabric: Option<Fabric>,
    #[serde(skip_serializing_if = "Option::is_none")]
    withheld: Option<Withheld>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    mig_instances: Vec<MigInstance>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NicEntry {
    name: String,
    device: Option<String>,
}

/// Reads a list of CPUs or NUMA nodes, which may be a bare number. Empty and `N/A` mean unknown.
fn affinity<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let Some(Scalar(text)) = Option::deserialize(input)? else { return Ok(None) };
    let list = text.replace(' ', "");
    if list.is_empty() || list.eq_ignore_ascii_case("N/A") {
        return Ok(None);
    }
    Ok(Some(list))
}
