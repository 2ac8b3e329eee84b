//! `tightknit jobs`: lists jobs, shows one, or changes its priority.

use serde_json::json;
use tightknit_client::{Client, Job, JobChange, JobQuery, JobState};

use super::text;
use crate::args::ServiceArgs;
use crate::failure::Failure;
use crate::output::{self, Format};

/// How many ended jobs, or jobs of an array, are listed without `--all`.
const DEFAULT_LIMIT: usize = 50;
const PAGE_ITEMS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// Show this job with its attempts, or this array with its jobs
    id: Option<String>,
    /// List all jobs that are kept, and not only the latest 50 of those that have ended
    #[arg(long)]
    all: bool,
    /// Only jobs of this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only jobs of this queue
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Only jobs whose name contains this text
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only jobs in this state
    #[arg(long, value_parser = ["queued", "running", "succeeded", "failed", "cancelled"])]
    state: Option<String>,
    /// Give the job, or the whole array, this priority
    #[arg(long, value_name = "P", requires = "id", allow_negative_numbers = true)]
    priority: Option<i32>,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let client = args.service.client()?;
    let mut query = JobQuery::default();
    query.user = args.user.clone();
    query.queue = args.queue.clone();
    query.name = args.name.clone();
    query.state = serde_json::from_value::<Option<JobState>>(json!(args.state))
        .map_err(Failure::bad_input)?;
    let limit = if args.all { usize::MAX } else { DEFAULT_LIMIT };
    match &args.id {
        Some(id) => show(&client, id, query, limit, &args),
        None => list(&client, query, limit, args.service.format),
    }
}

fn list(client: &Client, mut query: JobQuery, limit: usize, format: Format) -> Result<(), Failure> {
    // In this order, a job that ends meanwhile is listed twice, and not missed.
    query.ended = Some(false);
    let unfinished = fetch(client, query.clone(), usize::MAX)?;
    query.ended = Some(true);
    let mut listing = fetch(client, query, limit)?;
    listing.jobs.extend(unfinished.jobs);
    listing.jobs.sort_by_key(|job| job.id.parse::<u64>().unwrap_or(0));
    listing.jobs.dedup_by(|later, earlier| later.id == earlier.id);
    match format {
        Format::Json => output::json(&json!({"items": listing.jobs})),
        Format::Table if listing.jobs.is_empty() => output::line("No jobs."),
        Format::Table => listing.print("Older jobs are left out; --all lists them."),
    }
}

fn show(
    client: &Client,
    id: &str,
    mut query: JobQuery,
    limit: usize,
    args: &Args,
) -> Result<(), Failure> {
    let job = if args.priority.is_some() {
        let mut change = JobChange::default();
        change.priority = args.priority;
        client.change_job(id, &change)?
    } else {
        client.job(id)?
    };
    let listing = if job.array.is_some() {
        query.array = Some(job.id.clone());
        Some(fetch(client, query, limit)?)
    } else {
        None
    };
    if let Format::Json = args.service.format {
        let mut document = json!(job);
        if let Some(listing) = listing {
            document["items"] = json!(listing.jobs);
        }
        return output::json(&document);
    }
    output::print(text::story(&job))?;
    match listing {
        Some(listing) if !listing.jobs.is_empty() => {
            output::line("")?;
            listing.print("More jobs follow; --all lists them, and --state failed narrows them.")
        }
        _ => Ok(()),
    }
}

struct Listing {
    jobs: Vec<Job>,
    is_cut_short: bool,
}

impl Listing {
    fn print(&self, if_cut_short: &str) -> Result<(), Failure> {
        output::print(text::table(&self.jobs))?;
        if self.is_cut_short { output::line(if_cut_short) } else { Ok(()) }
    }
}

/// The first `limit` jobs that match a query.
fn fetch(client: &Client, mut query: JobQuery, limit: usize) -> Result<Listing, Failure> {
    let mut jobs = Vec::new();
    loop {
        query.limit = Some(PAGE_ITEMS.min(limit - jobs.len()));
        let page = client.jobs(&query)?;
        jobs.extend(page.items);
        if page.next.is_none() || jobs.len() >= limit {
            return Ok(Listing { jobs, is_cut_short: page.next.is_some() });
        }
        query.cursor = page.next;
    }
}
