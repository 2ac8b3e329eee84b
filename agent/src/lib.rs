//! A node's side of Tightknit: its agent, its GPUs' health, and starting and checking a grant's ranks.
//!
//! Which GPUs they get is the scheduler's decision, and what they do is `tightknit-collectives`.
//!
//! It serves the `tightknit` command; none of its items is part of the public interface.
#![doc(hidden)]

mod daemon;
mod exercise;
pub mod health;
mod launch;

pub use daemon::{Account, Agent, Gpus, Launching, run_task};
pub use exercise::{RankReport, bench, sweep, verify_allreduce};
pub use launch::{
    Eligibility, Ending, Exclusion, Job, JobError, LastOutput, LaunchError, LocalGrant,
    RemoteFailure, Venue, VisibleGpus, guard, request_for, run_ranks, run_remotely,
};

/// What the plugins and the demo need besides.
pub mod shared {
    pub use crate::daemon::{Reporter, Senses};
}
