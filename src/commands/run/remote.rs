//! `tightknit run --remote`: the ranks start on whichever nodes are granted.

use std::ffi::OsString;

use tightknit_client::{Allocation, AllocationRequest, Client, Launch};

use crate::failure::Failure;
use crate::output::{self, counted, gpu_noun, node_and_gpus};

#[derive(clap::Args)]
#[command(next_help_heading = "On several nodes")]
pub struct RemoteArgs {
    /// Let the service choose the nodes, and their agents start the ranks
    #[arg(long, conflicts_with_all = ["topology", "weights"])]
    pub remote: bool,
    /// The folder to run in [default: this one, which the nodes must have too]
    #[arg(long, value_name = "DIR", requires = "remote")]
    directory: Option<String>,
    /// A variable for the ranks; without VALUE, it takes the value that it has here
    #[arg(long, value_name = "NAME[=VALUE]", requires = "remote", value_parser = parse_variable)]
    env: Vec<Variable>,
}

#[derive(Clone)]
struct Variable {
    name: String,
    value: String,
}

impl RemoteArgs {
    /// What the nodes' agents are to start.
    pub fn launch(self, command: Vec<OsString>) -> Result<Launch, Failure> {
        let mut launch = Launch::default();
        for word in command {
            let word = word.into_string().map_err(|word| {
                let problem = format!("{word:?} is not UTF-8, so it cannot be sent to the nodes");
                Failure::bad_input(problem)
            })?;
            launch.command.push(word);
        }
        if let Ok(directory) = std::path::absolute(self.directory.as_deref().unwrap_or(".")) {
            launch.directory = directory.to_str().map(String::from);
        }
        for variable in self.env {
            launch.env.insert(variable.name, variable.value);
        }
        Ok(launch)
    }
}

pub fn run(client: &Client, request: AllocationRequest, launch: &Launch) -> Result<(), Failure> {
    match tightknit_agent::run_remotely(client, request, launch, announce)? {
        None => Ok(()),
        Some(failure) => Err(Failure::with_code(failure.code, failure.cause)),
    }
}

fn announce(allocation: &Allocation) {
    let ranks = counted(allocation.total_gpus, "rank");
    let noun = gpu_noun(allocation.containers.iter().any(|container| container.simulated));
    let mut message = format!("starting {ranks} of allocation {} on {noun}s", allocation.id);
    for container in &allocation.containers {
        message += &format!(" {}", node_and_gpus(&container.node, &container.gpus));
    }
    for remark in allocation.versus_ideal.iter().chain(&allocation.limited_by) {
        message += &format!("; {remark}");
    }
    output::stderr_line("tightknit", message);
}

fn parse_variable(text: &str) -> Result<Variable, &'static str> {
    if let Some((name, value)) = text.split_once('=') {
        return Ok(Variable { name: name.into(), value: value.into() });
    }
    match std::env::var(text) {
        Ok(value) => Ok(Variable { name: text.into(), value }),
        Err(_) => Err("it is not set here; give NAME=VALUE"),
    }
}
