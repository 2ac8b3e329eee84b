//! The operator's settings for the tasks of an agent.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use super::account::Account;

const DEFAULT_MAX_GRACE: Duration = Duration::from_secs(120);

/// How an agent starts ranks.
pub struct TaskConfig {
    /// The account under which the ranks run.
    pub account: Account,
    /// Where other nodes reach the ranks. By default that is this machine's address on the route to
    /// the service.
    pub address: Option<String>,
    /// The authority of the service's certificate, for the ranks.
    pub ca_file: Option<PathBuf>,
    /// The longest that ranks may take once they are told to stop, whatever their task asks for.
    pub max_grace: Duration,
    /// Makes the command that starts a launcher.
    pub(super) launcher_command: fn() -> Command,
}

impl TaskConfig {
    /// `launcher_command` must make a command whose process calls [`run_task`](crate::run_task).
    pub fn new(account: Account, launcher_command: fn() -> Command) -> Self {
        Self {
            account,
            address: None,
            ca_file: None,
            max_grace: DEFAULT_MAX_GRACE,
            launcher_command,
        }
    }
}
