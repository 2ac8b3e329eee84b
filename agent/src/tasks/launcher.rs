//! The process that the agent starts for a job. It takes the job's account, and runs the node's ranks.

use std::io;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tightknit_client::Task;
use tightknit_topology::Topology;

use super::account;
use crate::error::AgentError;
use crate::launch::{Ending, GpuSource, LocalRun};

/// What a launcher reads from standard input.
#[derive(Serialize, Deserialize)]
pub(super) struct LaunchSpec {
    pub task: Task,
    pub topology: Topology,
    pub account: String,
}

/// All that a launcher does. It reads its task from standard input. `guard` is as for [`LocalRun::run`].
pub fn run_task(guard: Command) -> Result<Ending, AgentError> {
    let LaunchSpec { task, topology, account } =
        serde_json::from_reader(io::stdin().lock()).map_err(AgentError::host("read the task"))?;
    account::assume(&account).map_err(AgentError::host("change to the job's account"))?;
    let launch = task.launch.clone();
    let [program, arguments @ ..] = &launch.command[..] else {
        return Err(AgentError::BadRequest("the task has no command".into()));
    };
    match &launch.directory {
        Some(directory) => std::env::set_current_dir(directory).map_err(|error| {
            AgentError::BadRequest(format!(
                "cannot enter {directory:?}: {error}; give --directory a folder that every node has, and that account {account} may enter"
            ))
        })?,
        None => drop(std::env::home_dir().map(std::env::set_current_dir)),
    }
    let (gpus, containers) = (
        task.containers.first().map_or(0, |container| container.gpus.len()),
        task.containers.len(),
    );
    let mut job = LocalRun::new(GpuSource::Granted(Box::new(task), topology), gpus);
    (job.containers, job.grace) =
        (containers, launch.grace_seconds.map(|seconds| Duration::from_secs(seconds.into())));
    let command = || {
        let mut command = Command::new(program);
        command.args(arguments).envs(&launch.env);
        command
    };
    job.run(command, guard, |_| {})
}
