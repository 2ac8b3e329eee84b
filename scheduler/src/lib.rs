//! Every decision that Tightknit makes: which GPUs, on which nodes, for whom, and until when.
//!
//! Nothing here does I/O, runs async or reads a clock, so the same input gives the same answer
//! everywhere. Storing and serving decisions is left to `tightknit-api`.
//!
//! ```
//! use tightknit_scheduler::{Request, Solver};
//! use tightknit_topology::Topology;
//!
//! let solver = Solver::new(&Topology::simulated_mesh());
//! let placement = solver.place(&Request::new(4, "1-7".parse()?))?;
//! assert_eq!(placement.gpus.to_string(), "4,5,6,7");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// These five serve the service and the command, whose routes and flags are their interface.
#[doc(hidden)]
pub mod cluster;
#[doc(hidden)]
pub mod jobs;
#[doc(hidden)]
pub mod measure;
#[doc(hidden)]
pub mod resources;
#[doc(hidden)]
pub mod simulation;

mod gpu_set;
mod solver;
mod versus_ideal;

pub use gpu_set::{GpuSet, ParseGpuSetError};
pub use solver::{
    Alternative, BadRequest, Criterion, Explanation, NoFit, PlaceError, Placement, Policy, Request,
    Require, Solver,
};

/// What the project's other crates share with this one. It is no part of the public interface.
#[doc(hidden)]
pub mod shared {
    pub use crate::cluster::{counted, listed};
    pub use crate::solver::{Forecast, Fragmentation, PlaceReport, Solvers, links_inside};
    pub use crate::versus_ideal::VersusIdeal;
}
