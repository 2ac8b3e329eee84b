//! `tightknit cancel`: cancels jobs. One that cannot be cancelled does not spare the others.

use serde_json::json;
use tightknit_client::{Client, Error as CallError, JobState};

use crate::args::ServiceArgs;
use crate::failure::Failure;
use crate::output::{self, Format, json_name};

#[derive(clap::Args)]
pub struct Args {
    /// Jobs such as 17, whole arrays, or jobs of an array such as 17_3
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let client = args.service.client()?;
    let mut cancelled = Vec::new();
    let mut last_failure: Option<Failure> = None;
    for id in &args.ids {
        match cancel(&client, id) {
            Ok(message) => {
                cancelled.push(id);
                if let Format::Table = args.service.format {
                    output::line(message)?;
                }
            }
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => {
                if let Some(earlier) = last_failure.replace(Failure::from(error).with_context(id)) {
                    output::stderr_line("error", earlier.message);
                }
            }
        }
    }
    if let Format::Json = args.service.format {
        output::json(&json!({"cancelled": cancelled}))?;
    }
    last_failure.map_or(Ok(()), Err)
}

/// Cancels a job, and says what came of it.
fn cancel(client: &Client, id: &str) -> Result<String, CallError> {
    client.cancel(id)?;
    Ok(match client.job(id)?.state {
        JobState::Cancelled => format!("Cancelled {id}."),
        JobState::Queued | JobState::Running => format!("Cancelled {id}; it is still stopping."),
        ended => format!("Job {id} had {} already.", json_name(ended)),
    })
}
