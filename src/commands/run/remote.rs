//! `tightknit run --remote`: submits a job, and follows it to its end.

use std::ffi::OsString;
use std::path::Path;

use tightknit_client::Error as CallError;

use super::Args;
use crate::args::{CommandArgs, Export};
use crate::commands::jobs::attached::{self, AttachedJob};
use crate::failure::Failure;
use crate::{output, service};

#[derive(clap::Args)]
#[command(next_help_heading = "On several nodes")]
#[command(mut_group("CommandArgs", |group| group.requires("remote")))]
pub struct RemoteArgs {
    /// Let the service choose the nodes, and their agents start the ranks
    #[arg(long, conflicts_with_all = ["topology", "weights"])]
    pub remote: bool,
    #[command(flatten)]
    command: CommandArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if is_interactive_shell(&args.command) {
        output::warn("ranks get no input, so a shell exits at once; use `tightknit shell`");
    }
    let request = args.request.request()?;
    let waits = args.wait || request.wait == Some(true);
    let mut job = args.remote.command.job_request(request, &args.command, Export::Paths)?;
    job.per = Some(args.per.per());
    job.grace_seconds = args.grace_seconds;
    job.label = Some(true);
    job.immediate = !waits;
    attached::prepare(&mut job);

    let client = service::client(args.service.as_deref())?;
    let signals = attached::catch_signals()?;
    let job = client.submit(&job, None).map_err(explain_refusal)?;
    AttachedJob::new(client, job, signals).follow(|_| Ok(()))
}

/// Whether the command is a shell with no script to run, as `bash` or `bash -i` is.
fn is_interactive_shell(command: &[OsString]) -> bool {
    let Some((program, arguments)) = command.split_first() else { return false };
    let name = Path::new(program).file_name().unwrap_or_default();
    let is_shell = ["bash", "sh", "zsh", "fish"].iter().any(|&shell| name == shell);
    is_shell && arguments.iter().all(|argument| argument == "-i" || argument == "-l")
}

fn explain_refusal(error: CallError) -> Failure {
    let code = match &error {
        CallError::Refused(problem) if problem.status == 409 => problem.code.clone(),
        _ => return error.into(),
    };
    let failure = Failure::from(error).with_context("no fit");
    if code == "never_fits" {
        failure
    } else {
        failure.with_hint("add --wait to wait in the queue")
    }
}
