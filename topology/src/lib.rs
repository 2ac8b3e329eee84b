//! The weighted link graph of one node's GPUs, with its readers, its dumps and its doctor.
//!
//! This crate says what a machine is and what each link costs. Choosing GPUs is left to
//! `tightknit-scheduler`.
//!
//! ```
//! let matrix = "      GPU0  GPU1\nGPU0   X    NV2\nGPU1  NV2    X\n";
//! let topology = tightknit_topology::parse(matrix.as_bytes())?.topology;
//! let link = topology.link(0, 1).expect("both GPUs exist");
//! assert_eq!(link.kind().nvlinks(), 2);
//! # Ok::<(), tightknit_topology::Error>(())
//! ```

mod device;
mod doctor;
mod document;
mod domains;
mod driver_fault;
mod dump;
mod error;
mod graph;
mod host_path;
mod id_list;
mod limits;
mod link;
mod measured;
mod nccl_xml;
mod nvml;
mod observation;
mod other_output;
mod pci;
mod peers;
mod read;
mod sample;
#[doc(hidden)]
pub mod shared;
mod size_limits;
mod smi;
mod syntax;
mod text;
mod tolerant;
mod warning;
mod weights;

pub use device::{Fabric, Gpu, MigInstance, Nic, Withheld};
pub use doctor::{Check, Finding, Severity};
pub use domains::{Domain, Domains, Level};
pub use error::Error;
pub use graph::{Link, MAX_GPUS, Topology};
pub use limits::MAX_INPUT_BYTES;
pub use link::LinkType;
pub use nvml::discover;
#[doc(hidden)]
pub use nvml::probe;
pub use read::{Reading, parse};
pub use warning::Warning;
pub use weights::Weights;
