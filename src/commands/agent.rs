//! `tightknit agent`: runs a node's agent until it is told to stop.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tightknit_agent::{Account, Agent, TaskConfig};

use crate::args::{AccessArgs, GpuArgs, NodeNameArg};
use crate::failure::Failure;
use crate::logging::LogArgs;
use crate::process;

/// The hidden subcommand that runs the supervisor of a task.
pub const SUPERVISOR_COMMAND: &str = "task";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeNameArg,
    /// Labels that name the node's domains, such as topology.kubernetes.io/zone=west
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',')]
    labels: Vec<String>,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    gpus: GpuArgs,
    #[command(flatten)]
    log: LogArgs,
    #[command(flatten)]
    launch: LaunchArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Running jobs (off by default)")]
struct LaunchArgs {
    /// Start ranks under this account
    #[arg(long, value_name = "ACCOUNT")]
    launch_as: Option<String>,
    /// Start ranks under the account that has the name of the user's token
    #[arg(long)]
    launch_as_owner: bool,
    /// Let --launch-as be root, although whoever may allocate then has root here
    #[arg(long)]
    allow_root: bool,
    /// Where other nodes reach this node's ranks [default: our address on the route to the service]
    #[arg(long, value_name = "ADDRESS")]
    address: Option<String>,
    /// The longest time between SIGTERM and SIGKILL that a job may ask for; a preemption's notice may be longer
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    max_grace_seconds: u32,
    /// The folder for the jobs' logs, and for what the next agent must know of them
    /// [default: ~/.local/state/tightknit/NODE@SERVICE]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The size of one job's log on this node, past which its oldest output is dropped
    #[arg(long, value_name = "MIB", default_value_t = 256)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_log_mib: u32,
    /// The size of all logs of ended jobs, past which the oldest are removed; at most half of
    /// their disk is used
    #[arg(long, value_name = "MIB", default_value_t = 10_240)]
    kept_logs_mib: u32,
    /// Do not create cgroups; a job's cores, memory and GPUs are then not enforced
    #[arg(long)]
    no_cgroups: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    args.log.start();
    let gpus = args.gpus.gpus()?;
    let client = args.access.client()?;
    let task_config = args.launch.task_config(&args.access)?;
    let agent = Agent::new(client, &args.node.name(), gpus)
        .with_labels(&args.labels)
        .with_task_config(task_config);

    // SIGHUP is ignored: an operator who sends it expects a reload, not an exit.
    process::catch_signals(&[SIGHUP])?;
    let should_stop = process::catch_signals(&[SIGINT, SIGTERM])?;
    Ok(agent.run(|| should_stop.load(Relaxed))?)
}

/// Runs one node's part of a job, for its agent.
pub fn supervise() -> Result<(), Failure> {
    Ok(tightknit_agent::run_supervisor()?)
}

impl LaunchArgs {
    /// `None` if the agent is not to start ranks.
    fn task_config(self, access: &AccessArgs) -> Result<Option<TaskConfig>, Failure> {
        let Some(account) = self.account()? else { return Ok(None) };
        let mut config = TaskConfig::new(account, || process::this_program(SUPERVISOR_COMMAND));
        config.address = self.address;
        config.ca_file = access.ca_file();
        config.max_grace = Duration::from_secs(self.max_grace_seconds.into());
        config.state_folder = self.state_dir;
        config.max_log_bytes = u64::from(self.max_log_mib) << 20;
        config.kept_log_bytes = u64::from(self.kept_logs_mib) << 20;
        config.uses_cgroups = !self.no_cgroups;
        Ok(Some(config))
    }

    fn account(&self) -> Result<Option<Account>, Failure> {
        let has_both_accounts = self.launch_as.is_some() && self.launch_as_owner;
        let has_stray_allow_root = self.launch_as.is_none() && self.allow_root;
        if has_both_accounts || has_stray_allow_root {
            return Err(Failure::bad_input(
                "give --launch-as or --launch-as-owner, and --allow-root only with the first",
            ));
        }
        Ok(match self.launch_as.clone() {
            Some(name) if self.allow_root => Some(Account::NamedOrRoot(name)),
            Some(name) => Some(Account::Named(name)),
            None if self.launch_as_owner => Some(Account::Owner),
            None => None,
        })
    }
}
