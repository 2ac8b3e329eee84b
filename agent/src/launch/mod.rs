//! Runs a process for each GPU, from the allocation to the release.
//!
//! There are two ways in:
//! - [`LocalRun`] runs a user's command on this machine. It gets GPUs from `local_grant` or
//!   `service_grant`, and hands the ranks to a `launcher`.
//! - [`run_ranks`] runs our own checks and benchmarks, and returns their output.
//!
//! The supervisor of an agent's task starts and watches its ranks with the same parts.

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
mod retry;
mod service_grant;
mod supervise;
mod visible;

pub use capture::{LastOutput, LaunchError, run_ranks};
pub use cleanup::run_guard;
pub(crate) use cleanup::{ancestors, kill_descendants, kill_marked};
pub use eligible::{Eligibility, Exclusion};
pub use inbox::is_hangup_ignored;
pub(crate) use inbox::{Inbox, KILL_SIGNAL};
pub use local_grant::LocalGrant;
pub(crate) use local_grant::lock_granted;
pub use local_run::{GpuSource, LocalRun};
pub(crate) use process::{Process, explain_start_failure, set_grant_env, signal_exit_code};
pub(crate) use rank_env::{Master, RankLayout, RankSpec};
pub(crate) use relay::Relays;
pub use supervise::Ending;
pub(crate) use supervise::{RunningRank, StopRule, Verdict, supervise};
pub use visible::VisibleGpus;
