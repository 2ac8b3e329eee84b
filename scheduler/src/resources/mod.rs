//! What a node has, and what of it is free. Nothing else in the project works that out.
//!
//! `NodeGpus` has one set of GPUs for each reason why a GPU may not be free, and its methods
//! combine them. The sets overlap: a GPU can be allocated, faulty and reserved at once.
//! [`GpuUsage`] is the same knowledge without overlaps, for metrics and displays.
//!
//! `NodeParts` has what is booked in parts: cores and host memory, which are [`Amounts`], and
//! [`Slice`]s of GPUs. A GPU with any slice counts as allocated, so a search for whole GPUs never
//! looks at the parts.
//!
//! | Type | Is |
//! |---|---|
//! | `Booking` | What allocations hold of a node |
//! | `Claim` | What is kept of a node for a pending allocation |
//! | `Vacancy` | What a search may count on, as the node is or once some allocations have left |
//! | `Headroom` | A vacancy or a request in a few numbers, which an index can compare |
//! | [`SlicePacker`] | The allocator of fractions on one node |

mod amounts;
mod booking;
mod headroom;
mod node_gpus;
mod node_parts;
mod packer;
mod slice;
mod usage;
mod vacancy;

pub use amounts::Amounts;
pub(crate) use booking::{Booking, Claim, InstanceSet, Slot};
pub(crate) use headroom::Headroom;
pub(crate) use node_gpus::{Availability, Hindrance, NodeGpus};
pub(crate) use node_parts::NodeParts;
pub use packer::SlicePacker;
pub use slice::{GpuShare, MILLI, Slice};
pub use usage::GpuUsage;
pub(crate) use vacancy::Vacancy;
