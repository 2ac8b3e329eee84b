//! A task's launcher: the child process of the agent that switches to the task's account and then
//! runs the node's ranks as `tightknit run` does.
//!
//! [`spawn`] is the agent's side, and [`run_task`] is the child's.

use std::io::{self, Write};
use std::net::IpAddr;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use nix::unistd::User;
use serde::{Deserialize, Serialize};
use tightknit_client::{Task, env};
use tightknit_topology::Topology;

use super::account;
use super::config::TaskConfig;
use crate::error::AgentError;
use crate::launch::{Ending, GpuSource, LocalRun, die_with_parent};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The only variables of the agent that a launcher gets. The agent's token is not among them.
const INHERITED_VARIABLES: [&str; 3] = ["PATH", "LANG", "LD_LIBRARY_PATH"];

/// What the agent writes to a launcher's standard input, as JSON.
#[derive(Serialize, Deserialize)]
struct LaunchSpec {
    task: Task,
    topology: Topology,
    account: String,
}

/// Starts the launcher of a task, with pipes for its output. It dies with the calling thread.
pub(super) fn spawn(
    config: &TaskConfig,
    task: &Task,
    topology: &Topology,
    service_url: &str,
) -> Result<Child, String> {
    let user = config.account.user(task.owner.as_deref())?;
    let mut command = launcher_command(config, &user);
    let mut launcher = die_with_parent(&mut command, None)
        .spawn()
        .map_err(|error| format!("cannot start the ranks: {error}"))?;
    tracing::info!(allocation = task.allocation, account = user.name, "started");

    let spec = LaunchSpec {
        task: with_addresses(task, service_url, config.address.as_deref()),
        topology: topology.clone(),
        account: user.name,
    };
    let json = serde_json::to_vec(&spec).unwrap_or_default();
    if let Some(mut stdin) = launcher.stdin.take() {
        // A thread writes the spec, which may be more than a pipe holds. A launcher that does not
        // get the spec fails, and says so in its output.
        let _ = thread::Builder::new().spawn(move || stdin.write_all(&json));
    }
    Ok(launcher)
}

fn launcher_command(config: &TaskConfig, user: &User) -> Command {
    let mut command = (config.launcher_command)();
    command
        .env_clear()
        .env("PATH", DEFAULT_PATH)
        .env("HOME", &user.dir)
        .env("USER", &user.name)
        .env("LOGNAME", &user.name);
    for name in INHERITED_VARIABLES {
        if let Some(value) = std::env::var_os(name) {
            command.env(name, value);
        }
    }
    if let Some(ca_file) = &config.ca_file {
        command.env(env::CA_FILE, ca_file);
    }
    command.current_dir("/").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Gives the task's ranks the agent's URL of the service, which is known to work from this node,
/// and the node's own address if that is an IP address.
fn with_addresses(task: &Task, service_url: &str, own_address: Option<&str>) -> Task {
    let own_ip_address = own_address.filter(|address| address.parse::<IpAddr>().is_ok());
    let mut task = task.clone();
    for container in &mut task.containers {
        container.env.insert(env::URL.into(), service_url.into());
        if let Some(address) = own_ip_address {
            container.env.insert(env::ADDRESS.into(), address.into());
        }
    }
    task
}

/// The main function of a launcher, which reads its task from standard input. `guard_command` is as
/// for [`LocalRun::run`].
pub fn run_task(guard_command: Command) -> Result<Ending, AgentError> {
    let LaunchSpec { task, topology, account } =
        serde_json::from_reader(io::stdin().lock()).map_err(AgentError::host("read the task"))?;
    account::switch_to(&account).map_err(AgentError::host("change to the job's account"))?;
    let launch = task.launch.clone();
    let Some((program, arguments)) = launch.command.split_first() else {
        return Err(AgentError::BadRequest("the task has no command".into()));
    };
    enter_directory(launch.directory.as_deref(), &account)?;

    let containers = task.containers.len();
    let gpus_per_container = task.containers.first().map_or(0, |container| container.gpus.len());
    let source = GpuSource::Task { task: Box::new(task), topology };
    let mut run = LocalRun::new(source, gpus_per_container);
    run.containers = containers;
    run.grace = launch.grace_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    let rank_command = || {
        let mut command = Command::new(program);
        command.args(arguments).envs(&launch.env);
        command
    };
    run.run(rank_command, guard_command, |_| {})
}

/// Enters the task's directory. A task without one runs in the account's home, or else in `/`.
fn enter_directory(directory: Option<&str>, account: &str) -> Result<(), AgentError> {
    let Some(directory) = directory else {
        if let Some(home) = std::env::home_dir() {
            let _ = std::env::set_current_dir(home);
        }
        return Ok(());
    };
    std::env::set_current_dir(directory).map_err(|error| {
        AgentError::BadRequest(format!(
            "cannot enter {directory:?}: {error}; give --directory a folder that every node has, \
             and that account {account} may enter"
        ))
    })
}
