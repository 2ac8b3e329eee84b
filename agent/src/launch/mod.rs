//! Runs a process for each GPU, from the allocation to the release.
//!
//! There are three ways in:
//! - [`LocalRun`] runs a user's command on this machine. It gets GPUs from `local_grant` or
//!   `service_grant`, and hands the ranks to a `launcher`.
//! - [`run_remotely`] has the nodes' agents run a command, each as a `LocalRun` of its own.
//! - [`run_ranks`] runs our own checks and benchmarks, and returns their output.

mod capture;
mod cleanup;
mod eligible;
mod inbox;
mod launcher;
mod local_grant;
mod local_run;
mod notice;
mod process;
mod rank_env;
mod relay;
mod remote_run;
mod remote_watch;
mod retry;
mod service_grant;
mod supervise;
mod visible;

pub use capture::{LastOutput, LaunchError, run_ranks};
pub use cleanup::run_guard;
pub use eligible::{Eligibility, Exclusion};
pub use local_grant::LocalGrant;
pub use local_run::{GpuSource, LocalRun};
pub(crate) use process::{die_with_parent, shell_exit_code};
pub(crate) use relay::PARTIAL_LINE_TIMEOUT_MS;
pub use remote_run::{RemoteFailure, run_remotely};
pub(crate) use remote_watch::EXIT_TAKEN;
pub use service_grant::request_for;
pub use supervise::Ending;
pub use visible::VisibleGpus;
