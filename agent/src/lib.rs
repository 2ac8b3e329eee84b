//! A node's side of Tightknit: its agent, its GPUs' health, and starting and checking ranks.
//!
//! The scheduler decides which GPUs the ranks get, and `tightknit-collectives` carries their data.
//!
//! | Module | Its job | Uses |
//! |---|---|---|
//! | `agent` | The main loop of `tightknit agent` | `gpu_monitor`, `reporter`, `tasks` |
//! | `reporter` | Registers the node and reports on it | |
//! | `tasks` | Starts and stops what the service gives this node | `launch` |
//! | `launch` | Runs a process for each GPU: `tightknit run` | `gpu_monitor`, `gpu_locks` |
//! | `gpu_monitor` | Finds the GPUs that are faulty or busy | `gpu_locks` |
//! | `gpu_locks` | Keeps two runs on one machine off each other's GPUs | |
//! | `bench` | Times a clique's operations | `verify` |
//! | `measure` | Times links for a measurement, and checks a job's nodes | |
//! | `verify` | Checks a clique's operations on known values | |
//!
//! A *run* is one `tightknit run`: a command that is started once for each GPU, as a *rank*. Its
//! *launcher* is the process that starts and watches the ranks, and its *guard* is the process that
//! cleans up if the launcher is killed. A *task* is one node's part of a job's attempt, and its
//! *supervisor* is the process that runs it apart from the agent.
//!
//! The crate serves the `tightknit` command; none of its items is part of the public interface.
#![doc(hidden)]

mod agent;
mod backoff;
pub mod bench;
mod error;
mod gpu_locks;
mod gpu_monitor;
mod launch;
pub mod measure;
mod reporter;
mod tasks;
mod verify;

pub use agent::Agent;
pub use error::AgentError;
pub use gpu_monitor::{Gpus, health};
pub use launch::{
    Eligibility, Ending, Exclusion, GpuSource, LastOutput, LaunchError, LocalGrant, LocalRun,
    VisibleGpus, run_guard, run_ranks,
};
pub use tasks::{Account, TaskConfig, run_supervisor};
pub use verify::{RankReport, SweepReport, verify_all_operations, verify_allreduce};

/// The parts of the agent that the plugins and the command use.
pub mod shared {
    pub use crate::gpu_monitor::{GpuMonitor, GpuStatus, UtilizationMeter};
    pub use crate::launch::is_hangup_ignored;
    pub use crate::reporter::Reporter;
}
