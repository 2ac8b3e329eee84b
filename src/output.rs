//! Prints results on standard output, and warnings on standard error.
//!
//! Commands print through this module, since `println!` panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use serde::Serialize;
pub use tightknit_scheduler::shared::counted;

use crate::failure::Failure;
use crate::layout;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

pub fn print(text: impl Display) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.to_string().as_bytes()).and_then(|()| stdout.flush());
    match written {
        Ok(()) => Ok(()),
        // A reader such as `head` may leave once it has enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(error) => Err(Failure::failed(format!("cannot write the result: {error}"))),
    }
}

pub fn line(text: impl Display) -> Result<(), Failure> {
    print(format_args!("{text}\n"))
}

pub fn json(value: &impl Serialize) -> Result<(), Failure> {
    line(serde_json::to_string(value).map_err(Failure::failed)?)
}

/// Prints one line of an endless stream. Unlike [`line`], it fails on a closed pipe, so that the
/// stream can stop when its reader has gone.
pub fn stream_line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Like [`stream_line`], for a line of JSON.
pub fn stream_json(value: &impl Serialize) -> io::Result<()> {
    stream_line(serde_json::to_string(value)?)
}

/// Prints `label: text` on standard error in one write, so that several ranks' lines do not mix.
pub fn stderr_line(label: &str, text: impl Display) {
    let _ = io::stderr().write_all(format!("{label}: {text}\n").as_bytes());
}

pub fn warn(text: impl Display) {
    stderr_line("warning", text);
}

pub fn warn_all(warnings: &[impl Display]) {
    for warning in warnings {
        warn(warning);
    }
}

pub fn supports_colour(stream: &impl IsTerminal) -> bool {
    let is_turned_off = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let is_dumb_terminal = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    stream.is_terminal() && !is_turned_off && !is_dumb_terminal
}

/// Lines up rows under their headings. A column with nothing in it is left out.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut rows: Vec<Vec<String>> = rows.into_iter().map(Vec::from).collect();
    let mut heading_row = Vec::new();
    for (column, heading) in headings.into_iter().enumerate() {
        let is_empty = rows.iter().all(|row| row[column].is_empty());
        heading_row.push(if is_empty { String::new() } else { heading.into() });
    }
    rows.insert(0, heading_row);
    layout::list(&rows, layout::output_width())
}

/// A table's cell, which is empty for `None`.
pub fn optional_cell(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// The name that an enum's variant has in JSON, such as `granted`.
pub fn json_name(variant: impl Serialize) -> String {
    serde_json::to_string(&variant).unwrap_or_default().replace('"', "")
}

/// Seconds as hours, to two decimals.
pub fn hours(seconds: f64) -> String {
    let hours = seconds / 3600.0;
    if hours > 0.0 && hours < 0.005 { "<0.01".into() } else { format!("{hours:.2}") }
}

/// Indices as in `0,1,4`, or `-` for none.
pub fn gpu_list(gpus: &[usize]) -> String {
    if gpus.is_empty() {
        return "-".into();
    }
    let indices: Vec<String> = gpus.iter().map(ToString::to_string).collect();
    indices.join(",")
}

/// A node and some of its GPUs, as in `gpu07:0,1`.
pub fn node_and_gpus(node: &str, gpus: &[usize]) -> String {
    format!("{node}:{}", gpu_list(gpus))
}

/// "GPU", or "simulated GPU".
pub fn gpu_noun(is_simulated: bool) -> &'static str {
    if is_simulated { "simulated GPU" } else { "GPU" }
}
