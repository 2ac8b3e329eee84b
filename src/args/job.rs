//! The flags that say how a job's command runs on the nodes: its folder, variables and processes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use tightknit_client::{AllocationRequest, JobRequest, Per};

use crate::failure::Failure;
use crate::output;

/// What makes a virtual environment, or a loaded module, find its programs and libraries.
const PATH_VARIABLES: [&str; 5] =
    ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
/// These describe this machine or this account, and would be wrong on the node.
const LOCAL_VARIABLES: [&str; 9] = [
    "HOME",
    "USER",
    "LOGNAME",
    "HOSTNAME",
    "PWD",
    "OLDPWD",
    "DISPLAY",
    "SSH_AUTH_SOCK",
    "XDG_RUNTIME_DIR",
];
/// The grant sets these, whatever a job asks for.
const GRANTED_VARIABLES: [&str; 5] =
    ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "RANK", "LOCAL_RANK", "WORLD_SIZE"];
/// Our own variables hold the user's token, or belong to the job from which this one is submitted.
const OWN_PREFIX: &str = "TIGHTKNIT_";
/// The settings of a clique that a user may have made.
const CLIQUE_SETTINGS: [&str; 2] =
    [tightknit_client::env::TRANSPORT, tightknit_client::env::TIMEOUT_SECONDS];

#[derive(clap::Args)]
pub struct PerArg {
    /// What to start a process for
    #[arg(long, value_enum, ignore_case = true, default_value_t = Unit::Gpu)]
    per: Unit,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Unit {
    /// Each GPU, as torchrun would
    Gpu,
    /// Each container, for torchrun itself or a server that uses several GPUs
    Container,
}

impl PerArg {
    pub fn per(&self) -> Per {
        match self.per {
            Unit::Gpu => Per::Gpu,
            Unit::Container => Per::Container,
        }
    }
}

#[derive(clap::Args)]
pub struct CommandArgs {
    /// The folder to run in [default: this one, which the nodes must have too]
    #[arg(long, value_name = "DIR")]
    directory: Option<String>,
    /// A variable for the job; without VALUE, it takes the value that it has here
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = parse_variable)]
    env: Vec<Variable>,
    /// Which other variables the job gets from here [default: all; for `run`, paths]
    #[arg(long, value_enum, ignore_case = true)]
    export: Option<Export>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Export {
    /// All but your token, and those that describe this machine
    All,
    /// PATH, LD_LIBRARY_PATH, PYTHONPATH, VIRTUAL_ENV and CONDA_PREFIX
    Paths,
    /// None
    None,
}

#[derive(Clone)]
struct Variable {
    name: String,
    value: String,
}

impl CommandArgs {
    /// The request for a job that runs `command` in this folder, with these variables.
    pub fn job_request(
        &self,
        request: AllocationRequest,
        command: &[OsString],
        default_export: Export,
    ) -> Result<JobRequest, Failure> {
        let words = command.iter().map(|word| word.to_str().ok_or_else(|| not_utf8(word)));
        let mut job = JobRequest::new(request, words.collect::<Result<Vec<_>, _>>()?);
        job.directory = Some(self.directory()?);
        job.env = exported(self.export.unwrap_or(default_export));
        for Variable { name, value } in &self.env {
            if GRANTED_VARIABLES.contains(&name.as_str()) {
                output::warn(format!("the grant sets {name}, so --env does not"));
            }
            job.env.insert(name.clone(), value.clone());
        }
        Ok(job)
    }

    fn directory(&self) -> Result<String, Failure> {
        let given = Path::new(self.directory.as_deref().unwrap_or("."));
        let path = std::path::absolute(given).map_err(|error| {
            Failure::bad_input(format!(
                "cannot find the folder {given:?}: {error}; give --directory"
            ))
        })?;
        path.into_os_string().into_string().map_err(|path| not_utf8(&path))
    }
}

fn exported(export: Export) -> BTreeMap<String, String> {
    // A job that is submitted from another must not meet at that one's address.
    let is_in_job = std::env::var_os(tightknit_client::env::RUN_ID).is_some();
    let is_of_outer_job =
        |name: &str| is_in_job && (name.starts_with("MASTER_") || name.starts_with("PET_"));
    let is_exported = |name: &str| match export {
        Export::All if name.starts_with(OWN_PREFIX) => CLIQUE_SETTINGS.contains(&name),
        Export::All => {
            !LOCAL_VARIABLES.contains(&name)
                && !GRANTED_VARIABLES.contains(&name)
                && !is_of_outer_job(name)
        }
        Export::Paths => PATH_VARIABLES.contains(&name),
        Export::None => false,
    };
    let mut variables = BTreeMap::new();
    for (name, value) in std::env::vars_os() {
        if !is_exported(&name.to_string_lossy()) {
            continue;
        }
        match name.to_str().zip(value.to_str()) {
            Some((name, value)) => {
                variables.insert(name.into(), value.into());
            }
            None => output::warn(format!("the variable {name:?} is not UTF-8, so it is left out")),
        }
    }
    variables
}

fn not_utf8(text: &OsString) -> Failure {
    Failure::bad_input(format!("{text:?} is not UTF-8, so it cannot be sent to the nodes"))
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
