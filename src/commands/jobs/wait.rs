//! `tightknit wait`: waits until jobs have ended, and exits as the first that did not succeed.

use std::time::{Duration, Instant};

use tightknit_client::{Client, Job};

use super::ending;
use crate::args::{ServiceArgs, parse_seconds};
use crate::failure::Failure;
use crate::output::{self, Format, json_name};
use crate::service::through_outage;

const POLL_TIME: Duration = Duration::from_secs(30);
/// As for `timeout`.
const TIMED_OUT_CODE: u8 = 124;

#[derive(clap::Args)]
#[command(
    after_help = "The exit code is the job's own. A job that has none gives 75 if a node was \
                        lost, 143 if it was stopped, and 1 if it never ran."
)]
pub struct Args {
    /// Jobs, or whole arrays
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    /// Give up after this long, such as 2h, and exit with 124; the jobs go on
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    timeout: Option<u32>,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let client = args.service.client()?;
    let deadline = args.timeout.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
    // A wrong id, or a wrong address of the service, is reported before any waiting.
    let jobs: Vec<Job> = args.ids.iter().map(|id| client.job(id)).collect::<Result<_, _>>()?;
    let mut outcome = Ok(());
    for job in jobs {
        let job = wait_for(&client, job, deadline)?;
        match args.service.format {
            Format::Table => output::line(format!("Job {} {}.", job.id, past_tense(&job)))?,
            Format::Json => output::json(&job)?,
        }
        outcome = outcome.and(ending::outcome(&job));
    }
    outcome
}

fn wait_for(client: &Client, mut job: Job, deadline: Option<Instant>) -> Result<Job, Failure> {
    while job.ended_ms.is_none() {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left.is_some_and(|left| left.is_zero()) {
            let message = format!("job {} is still {}", job.id, json_name(job.state));
            return Err(Failure::with_code(TIMED_OUT_CODE, message));
        }
        let wait = left.unwrap_or(POLL_TIME).clamp(Duration::from_secs(1), POLL_TIME);
        job = through_outage(|| client.await_job_end(&job.id, wait))?;
    }
    Ok(job)
}

fn past_tense(job: &Job) -> String {
    match job.state {
        tightknit_client::JobState::Cancelled => "was cancelled".into(),
        state => json_name(state),
    }
}
