//! Sends the libraries' logs to standard error. `RUST_LOG` overrides the level.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

use crate::output;

#[derive(clap::Args)]
pub struct LogArgs {
    /// How to write the log [default: text on a terminal, and else json]
    #[arg(long, value_enum)]
    log_format: Option<LogFormat>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogArgs {
    /// Starts a daemon's log, at the level `info`.
    pub fn start(&self) {
        let default = if io::stderr().is_terminal() { LogFormat::Text } else { LogFormat::Json };
        start("info", self.log_format.unwrap_or(default));
    }
}

/// Starts the log of a command that prints a result: warnings and errors, as text.
pub fn start_for_warnings() {
    start("warn", LogFormat::Text);
}

fn start(level: &str, format: LogFormat) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(level));
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .with_target(false);
    match format {
        LogFormat::Json => logger.json().flatten_event(true).init(),
        LogFormat::Text => logger.with_ansi(output::supports_colour(&io::stderr())).init(),
    }
}
