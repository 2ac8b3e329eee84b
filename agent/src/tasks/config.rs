//! The operator's settings for the tasks of an agent.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use super::account::Account;

const DEFAULT_MAX_GRACE: Duration = Duration::from_secs(120);
const DEFAULT_MAX_LOG_BYTES: u64 = 256 << 20;
const DEFAULT_KEPT_LOG_BYTES: u64 = 10 << 30;

/// How an agent starts ranks.
pub struct TaskConfig {
    /// The account under which the ranks run.
    pub account: Account,
    /// Where other nodes reach the ranks. By default that is this machine's address on the route to
    /// the service.
    pub address: Option<String>,
    /// The authority of the service's certificate, for the ranks.
    pub ca_file: Option<PathBuf>,
    /// The longest grace that a task may ask for. It does not shorten a notice.
    pub max_grace: Duration,
    /// The folder for the tasks' states and logs. By default it is in the home of the agent's
    /// account, and named after the node and the service.
    pub state_folder: Option<PathBuf>,
    /// The size of one task's log, past which its oldest output is dropped.
    pub max_log_bytes: u64,
    /// The size of all logs of ended tasks, past which the oldest are removed.
    pub kept_log_bytes: u64,
    /// Whether to hold each task to its limits with a cgroup, where the agent may.
    pub uses_cgroups: bool,
    /// Makes the command that starts a supervisor.
    pub(super) supervisor_command: fn() -> Command,
}

impl TaskConfig {
    /// `supervisor_command` must make a command whose process calls
    /// [`run_supervisor`](crate::run_supervisor).
    pub fn new(account: Account, supervisor_command: fn() -> Command) -> Self {
        Self {
            account,
            address: None,
            ca_file: None,
            max_grace: DEFAULT_MAX_GRACE,
            state_folder: None,
            max_log_bytes: DEFAULT_MAX_LOG_BYTES,
            kept_log_bytes: DEFAULT_KEPT_LOG_BYTES,
            uses_cgroups: true,
            supervisor_command,
        }
    }
}
