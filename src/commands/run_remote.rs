//! `run --remote`: the ranks start on whichever nodes are granted.

use std::ffi::OsString;

use tightknit_client::{Allocation, AllocationRequest, Launch};

use crate::failure::Failure;
use crate::output::{self, counted, gpu_list};
use crate::service;

#[derive(clap::Args)]
#[command(next_help_heading = "On several nodes")]
pub struct RemoteArgs {
    /// Let the service choose the nodes, and their agents start the ranks
    #[arg(long, conflicts_with_all = ["topology", "weights"])]
    pub remote: bool,
    /// The folder to run in [default: this one, which the nodes must have too]
    #[arg(long, value_name = "DIR", requires = "remote")]
    directory: Option<String>,
    /// A variable for the ranks; with no value, this shell's
    #[arg(long, value_name = "NAME[=VALUE]", requires = "remote", value_parser = variable)]
    env: Vec<(String, String)>,
}

impl RemoteArgs {
    pub fn run(
        self,
        url: Option<&str>,
        request: AllocationRequest,
        command: Vec<OsString>,
        grace_seconds: Option<u64>,
    ) -> Result<(), Failure> {
        let mut launch = Launch::default();
        let not_text = |word| {
            Failure::bad_input(format!("{word:?} is not UTF-8, so it cannot be sent to the nodes"))
        };
        launch.command = command
            .into_iter()
            .map(OsString::into_string)
            .collect::<Result<_, _>>()
            .map_err(not_text)?;
        let directory = std::path::absolute(self.directory.as_deref().unwrap_or("."));
        launch.directory = directory.ok().and_then(|path| path.to_str().map(Into::into));
        (launch.env, launch.grace_seconds) =
            (self.env.into_iter().collect(), grace_seconds.map(|seconds| seconds as u32));
        let announce = |allocation: &Allocation| {
            let places = allocation
                .containers
                .iter()
                .map(|container| format!("{}:{}", container.node, gpu_list(&container.gpus)));
            let kind = if allocation.containers.iter().any(|container| container.simulated) {
                "simulated GPUs"
            } else {
                "GPUs"
            };
            let (ranks, places) =
                (counted(allocation.total_gpus, "rank"), Vec::from_iter(places).join(" "));
            output::remark(
                "tightknit",
                format!("starting {ranks} of allocation {} on {kind} {places}", allocation.id),
            );
        };
        let failure =
            tightknit_agent::run_remotely(&service::client(url)?, request, &launch, announce)?;
        failure.map_or(Ok(()), |failure| Err(Failure::with_code(failure.code, failure.cause)))
    }
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => std::env::var(text)
            .map(|value| (text.into(), value))
            .map_err(|_| "it is not set here; give NAME=VALUE".into()),
    }
}
