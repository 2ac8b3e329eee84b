//! `tightknit submit`: queues a job, and prints its id.

use std::ffi::OsString;

use tightknit_client::JobRequest;

use crate::args::{CONDITION_HELP, CommandArgs, Export, PerArg, RequestArgs, ServiceArgs};
use crate::commands::allocations::text;
use crate::failure::Failure;
use crate::output::{self, Format};

#[derive(clap::Args)]
#[command(after_help = CONDITION_HELP)]
pub struct Args {
    #[command(flatten)]
    request: RequestArgs,
    /// The name under which `jobs` shows it [default: the program's]
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    #[command(flatten)]
    per: PerArg,
    /// Submit a job for each index, as in 0-19 or 1,3,5; add %4 to run at most 4 at once
    #[arg(long, value_name = "INDICES")]
    array: Option<String>,
    /// Start after this job or array has succeeded; if it fails, the new job is cancelled
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<String>,
    /// Start only when this job or array has ended, in any way
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after_any: Vec<String>,
    /// How many times to retry if the command itself fails
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// Do not requeue the job after a preemption, a GPU fault or a lost node
    #[arg(long)]
    no_requeue: bool,
    /// Check the job's nodes before it starts, and place it again if one is slow
    #[arg(long)]
    check_nodes: bool,
    /// Also append the output to this file on the nodes; %j is the id, %a the index, %N the node
    #[arg(long, value_name = "FILE")]
    output: Option<String>,
    /// The time between SIGTERM and SIGKILL, unless a notice sets it
    /// [default: 30, or 5 after a failure]
    #[arg(long, value_name = "SECONDS")]
    grace_seconds: Option<u32>,
    #[command(flatten)]
    on_node: CommandArgs,
    /// An idempotency key: repeating the command with it gives the same job
    #[arg(long, value_name = "TEXT", conflicts_with = "dry_run")]
    key: Option<String>,
    /// Say where the job would run or why it would wait, and submit nothing
    #[arg(long)]
    dry_run: bool,
    /// As for `allocate`. A job always waits in the queue
    #[arg(long, hide = true)]
    wait: bool,
    #[command(flatten)]
    service: ServiceArgs,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let client = args.service.client()?;
    let mut job = job_request(&args)?;
    if args.dry_run {
        job.request.wait = Some(true);
        job.request.require.get_or_insert_default().launcher = true;
        return text::print(&client.dry_run(&job.request)?, args.service.format);
    }
    let job = client.submit(&job, args.key.as_deref())?;
    match args.service.format {
        Format::Table => output::line(job.id),
        Format::Json => output::json(&job),
    }
}

fn job_request(args: &Args) -> Result<JobRequest, Failure> {
    let mut job = args.on_node.job_request(args.request.request()?, &args.command, Export::All)?;
    job.name = args.name.clone();
    job.per = Some(args.per.per());
    job.array = args.array.clone();
    job.after = args.after.clone();
    job.after_any = args.after_any.clone();
    job.retries = Some(args.retries);
    job.requeue = Some(!args.no_requeue);
    job.check_nodes = args.check_nodes;
    job.output = args.output.clone();
    job.grace_seconds = args.grace_seconds;
    Ok(job)
}
