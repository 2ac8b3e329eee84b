//! What a node has, and what of it is free. Nothing else in the project works that out.
//!
//! `NodeGpus` has one set of GPUs for each reason why a GPU may not be free, and its methods
//! combine them. The sets overlap: a GPU can be allocated, faulty and reserved at once.
//! [`GpuUsage`] is the same knowledge without overlaps, for metrics and displays.

mod node_gpus;
mod usage;

pub(crate) use node_gpus::{Availability, Hindrance, NodeGpus};
pub use usage::GpuUsage;
