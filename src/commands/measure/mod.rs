//! `tightknit measure`: times this machine's GPU links, or has the service find its slow nodes.

mod html;
mod machine;
pub mod rank;
mod report;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use tightknit_client::{Client, MeasureRequest, Measurement};
use tightknit_topology::Topology;
use tightknit_topology::shared::host_names;

use crate::failure::Failure;
use crate::{output, process, service};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// Simulated GPUs to stand in for this machine's: any file that `topo` reads
    #[arg(value_name = "FILE", conflicts_with_all = ["service", "nodes", "queue", "timeout"])]
    file: Option<PathBuf>,
    /// The service whose idle nodes to measure [default: $TIGHTKNIT_URL, or else only this machine]
    #[arg(long, value_name = "URL")]
    service: Option<String>,
    /// Only these nodes, as in `a,b` or `gpu[01-08]`
    #[arg(long, value_name = "NAMES")]
    nodes: Vec<String>,
    /// The queue of the tests' jobs [default: the service's --measure-queue]
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// After how long a test counts as hung [default: 240, or 60 on simulated GPUs]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// How to print the result
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    /// A page with a heat map
    Html,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let has_service = service::url(args.service.as_deref()).is_some() || !args.nodes.is_empty();
    if args.file.is_some() || !has_service {
        return machine::measure(args.file.as_deref(), args.format);
    }

    let mut request = MeasureRequest::default();
    for list in &args.nodes {
        request.nodes.extend(host_names(list).map_err(Failure::bad_input)?);
    }
    request.queue = args.queue;
    request.timeout_seconds = args.timeout;
    let measurement = follow(&service::client(args.service.as_deref())?, &request)?;
    if let Some(problem) = &measurement.problem {
        return Err(Failure::failed(format!("the measurement ended early: {problem}")));
    }
    match args.format {
        Format::Table => output::print(report::text(&measurement)),
        Format::Json => output::json(&measurement),
        Format::Html => output::print(html::cluster_page(&measurement)),
    }
}

/// Starts a measurement, and shows its progress until it ends. A signal cancels it.
fn follow(client: &Client, request: &MeasureRequest) -> Result<Measurement, Failure> {
    let is_interrupted = process::catch_signals(&[SIGINT, SIGTERM])?;
    let mut measurement = client.measure(request)?;
    let mut progress = Progress::default();
    while !measurement.ended {
        std::thread::sleep(POLL_INTERVAL);
        if is_interrupted.load(Ordering::Relaxed) {
            client.cancel_measurement(&measurement.id)?;
            return Err(Failure::failed("the measurement was cancelled"));
        }
        measurement = client.measurement(&measurement.id)?;
        progress.show(&measurement);
    }
    Ok(measurement)
}

/// Progress on standard error: a line for each round, which a terminal keeps up to date.
#[derive(Default)]
struct Progress {
    shown_round: usize,
}

impl Progress {
    fn show(&mut self, measurement: &Measurement) {
        let Measurement { rounds, tests_in_round, tests_ended, .. } = *measurement;
        let tests = output::counted(tests_in_round, "test");
        if io::stderr().is_terminal() {
            let line = format!("round {rounds}: {tests_ended} of {tests}");
            let _ = write!(io::stderr(), "\r\x1b[K{}", if measurement.ended { "" } else { &line });
        } else if rounds != self.shown_round {
            output::stderr_line(&format!("round {rounds}"), tests);
        }
        self.shown_round = rounds;
    }
}

/// KB/s as GB/s, with three digits that count.
fn gigabytes(kilobytes_per_second: u32) -> String {
    let decimals = 8usize.saturating_sub(kilobytes_per_second.max(100).ilog10() as usize);
    format!("{:.decimals$}", f64::from(kilobytes_per_second) / 1e6)
}

/// The measured GB/s between two GPUs, to the MB/s that a topology keeps.
fn pair_speed(topology: &Topology, a: usize, b: usize) -> Option<f64> {
    Some(f64::from(topology.link(a, b)?.megabytes_per_second()?) / 1e3)
}
