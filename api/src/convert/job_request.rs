//! Converts what users and agents send about jobs into the scheduler's types.

use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use tightknit_client::{self as wire, JobRequest, Launch, Per, TaskOptions};
use tightknit_scheduler::jobs::{Dependency, JobSpec, TaskExit};

use super::request::allocation_spec;
use crate::problem::Problem;
use crate::store::JobCommandRecord;

/// The arguments and variables of one job. Linux starts a program with at most 2 MiB by default.
pub(crate) const MAX_COMMAND_BYTES: usize = 512 << 10;
const MAX_PATH_BYTES: usize = 4096;
/// A name that is taken from the program's is cut to this length.
const MAX_DEFAULT_NAME_CHARS: usize = 60;
/// What an agent says of a failed task is cut to this length.
const MAX_PROBLEM_CHARS: usize = 500;

/// Who submits a job.
pub(crate) struct Submitter {
    /// The name of the caller's token.
    pub name: Option<String>,
    pub idempotency_key: Option<Arc<str>>,
    /// A new random secret.
    pub secret: String,
}

/// Splits the body of `POST /v1/jobs` into what the scheduler needs and what the agents need.
pub(crate) fn submission(
    given: JobRequest,
    submitter: Submitter,
) -> Result<(JobSpec, JobCommandRecord), Problem> {
    let json = serde_json::to_vec(&given).map_err(Problem::invalid)?;
    let spec = job_spec(&given)?;
    let options = task_options(&given, &spec)?;

    let mut launch = Launch::default();
    launch.command = given.command;
    launch.env = given.env;
    launch.directory = given.directory;
    launch.grace_seconds = given.grace_seconds;
    check_launch(&launch)?;
    check_size(&launch)?;

    let Submitter { name, idempotency_key, secret } = submitter;
    let request_digest = hex::encode(digest(&SHA256, &json));
    let command =
        JobCommandRecord { launch, options, owner: name, secret, idempotency_key, request_digest };
    Ok((spec, command))
}

fn job_spec(given: &JobRequest) -> Result<JobSpec, Problem> {
    let name = given.name.clone().filter(|name| !name.trim().is_empty());
    let name = name.unwrap_or_else(|| program_name(&given.command));
    let mut spec = JobSpec::new(name, allocation_spec(given.request.clone())?);
    spec.allocation.wait = !given.immediate;
    spec.array = given.array.as_deref().map(str::parse).transpose().map_err(Problem::invalid)?;
    for (ids, must_succeed) in [(&given.after, true), (&given.after_any, false)] {
        for id in ids {
            let job = id.trim().parse().map_err(Problem::invalid)?;
            spec.after.push(Dependency { job, must_succeed });
        }
    }
    spec.retries = given.retries.unwrap_or(0);
    spec.requeue = given.requeue.unwrap_or(true);
    spec.grace_seconds = given.grace_seconds;
    spec.check_nodes = given.check_nodes;
    if spec.check_nodes && (spec.allocation.gpus == 0 || spec.allocation.slice.is_some()) {
        return Err(Problem::invalid("`check_nodes` tests with whole GPUs; ask for some"));
    }
    Ok(spec)
}

fn program_name(command: &[String]) -> String {
    let program = command.first().and_then(|program| Path::new(program).file_name()?.to_str());
    one_line(program.unwrap_or("job"), MAX_DEFAULT_NAME_CHARS)
}

fn one_line(text: &str, max_chars: usize) -> String {
    text.chars().filter(|character| !character.is_control()).take(max_chars).collect()
}

fn task_options(given: &JobRequest, spec: &JobSpec) -> Result<TaskOptions, Problem> {
    let per = given.per.unwrap_or_default();
    let per_container = if per == Per::Container { 1 } else { spec.allocation.gpus.max(1) };
    let processes = per_container.saturating_mul(spec.allocation.containers);
    if given.terminal && (processes > 1 || spec.array.is_some()) {
        return Err(Problem::invalid(
            "a terminal is for one process; ask for one container, with `per` `container`, and no \
             array",
        ));
    }
    let is_bad_path =
        |path: &String| path.is_empty() || path.len() > MAX_PATH_BYTES || path.contains('\0');
    if given.output.iter().chain(&given.directory).any(is_bad_path) {
        return Err(Problem::invalid(format!(
            "`output` and `directory` must be paths of 1 to {MAX_PATH_BYTES} bytes, without NUL"
        )));
    }
    let mut options = TaskOptions::default();
    options.per = per;
    options.output = given.output.clone();
    options.label = given.label.unwrap_or(processes > 1) && !given.terminal;
    options.terminal = given.terminal;
    Ok(options)
}

/// Refuses a launch that no operating system could start.
pub(crate) fn check_launch(launch: &Launch) -> Result<(), Problem> {
    let has_nul = |text: &String| text.contains('\0');
    let is_bad_name = |name: &String| name.is_empty() || name.contains(['=', '\0']);
    if launch.command.is_empty()
        || launch.command.iter().any(has_nul)
        || launch.env.keys().any(is_bad_name)
        || launch.env.values().any(has_nul)
        || launch.directory.as_ref().is_some_and(has_nul)
    {
        let detail = "give a `command`, no NUL in any text, and variables' names without `=`";
        return Err(Problem::invalid(detail));
    }
    Ok(())
}

fn check_size(launch: &Launch) -> Result<(), Problem> {
    let texts = launch.command.iter().chain(launch.env.keys()).chain(launch.env.values());
    let bytes: usize = texts.map(|text| text.len() + 1).sum();
    if bytes <= MAX_COMMAND_BYTES {
        return Ok(());
    }
    Err(Problem::invalid(format!(
        "the command and its variables take {} KiB, and the limit is {} KiB; pass fewer variables, \
         or put large values in a file",
        bytes.div_ceil(1024),
        MAX_COMMAND_BYTES >> 10
    )))
}

pub(crate) fn task_exit(given: wire::TaskExit, are_gpus_idle: bool) -> TaskExit {
    TaskExit {
        code: given.code,
        rank: given.rank,
        lost_rank: given.lost_rank,
        failed_ms: given.failed_ms,
        was_stopped: given.stopped,
        is_out_of_memory: given.out_of_memory,
        is_lost: given.lost,
        problem: given.problem.map(|problem| one_line(&problem, MAX_PROBLEM_CHARS)),
        are_gpus_idle,
    }
}
