//! `tightknit run --remote`: submits a job, and follows it to its end.

use tightknit_client::Error as CallError;

use super::Args;
use crate::args::{CommandArgs, Export};
use crate::commands::jobs::attached::{self, AttachedJob};
use crate::failure::Failure;
use crate::service;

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
