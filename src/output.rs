//! Standard output and standard error. `println!` would panic on a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use serde::Serialize;
pub use tightknit_scheduler::shared::counted;
use tracing_subscriber::EnvFilter;

use crate::failure::Failure;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

pub fn print(text: impl Display) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.to_string().as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::failed(format!("cannot write the result: {error}")))
        }
        // A reader such as `head` may leave once it has enough.
        _ => Ok(()),
    }
}

/// For output without end, which must stop when its reader has gone.
pub fn stream(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(value)?)
}

pub fn line(text: impl Display) -> Result<(), Failure> {
    print(format_args!("{text}\n"))
}

pub fn json(value: &impl Serialize) -> Result<(), Failure> {
    line(serde_json::to_string(value).map_err(Failure::failed)?)
}

/// Writes one line to standard error at once, so that the lines of several ranks stay whole.
pub fn remark(kind: &str, text: impl Display) {
    let _ = io::stderr().write_all(format!("{kind}: {text}\n").as_bytes());
}

#[derive(clap::Args)]
pub struct LogArgs {
    /// How to write the log [default: text on a terminal, and else json]
    #[arg(long, value_parser = ["text", "json"])]
    log_format: Option<String>,
}

impl LogArgs {
    pub fn start(&self) {
        log(
            "info",
            self.log_format.as_ref().map_or(!io::stderr().is_terminal(), |format| format == "json"),
        );
    }
}

/// Sends logs to standard error, at `level` unless `RUST_LOG` says otherwise.
pub fn start_logging(level: &str) {
    log(level, false);
}

fn log(level: &str, as_json: bool) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(level));
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    let logger = logger.log_internal_errors(false).with_target(false);
    match as_json {
        true => logger.json().flatten_event(true).init(),
        false => logger.with_ansi(takes_colour(&io::stderr())).init(),
    }
}

pub fn takes_colour(stream: &impl IsTerminal) -> bool {
    let unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    stream.is_terminal() && !unwanted && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Lines up rows under their headings. A column with nothing in it is left out.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter(rows.map(Vec::from));
    let heading = |column: usize| {
        if rows.iter().all(|row| row[column].is_empty()) { "" } else { headings[column] }
    };
    let headings = (0..N).map(heading).map(String::from).collect();
    tightknit_topology::shared::aligned(&[vec![headings], rows].concat())
}

/// A state by its name in JSON.
pub fn word(state: impl Serialize) -> String {
    serde_json::to_string(&state).unwrap_or_default().replace('"', "")
}

/// Indices as in `0,1,4`, or `-` for none.
pub fn gpu_list(gpus: &[usize]) -> String {
    if gpus.is_empty() {
        "-".into()
    } else {
        Vec::from_iter(gpus.iter().map(ToString::to_string)).join(",")
    }
}
