//! Reads the files that arguments name, and names the file in each error. `-` is standard input.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tightknit_scheduler::cluster::Queues;
use tightknit_topology::{Domains, MAX_INPUT_BYTES, Reading};

use crate::failure::Failure;
use crate::output;

/// Reads one node's topology, and prints its warnings.
pub fn read_node(path: &Path) -> Result<Reading, Failure> {
    let bytes = read(path)?;
    let reading = tightknit_topology::parse(&bytes).map_err(|error| bad_file(path, error))?;
    for warning in &reading.warnings {
        output::warn(format!("{}: {warning}", display_name(path)));
    }
    Ok(reading)
}

pub fn read_queues(path: &Path) -> Result<Queues, Failure> {
    Queues::parse(&read(path)?).map_err(|error| bad_file(path, error))
}

pub fn read_domains(path: &Path) -> Result<Domains, Failure> {
    parse_domains(path, &read(path)?)
}

/// Parses the domains that were read from `path`, and prints their warnings.
pub fn parse_domains(path: &Path, bytes: &[u8]) -> Result<Domains, Failure> {
    let (domains, warnings) = Domains::parse(bytes).map_err(|error| bad_file(path, error))?;
    output::warn_all(&warnings);
    Ok(domains)
}

pub fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    read_up_to(path, MAX_INPUT_BYTES)
}

/// Reads at most one byte past the limit, so that the parser can refuse an endless input.
pub fn read_up_to(path: &Path, limit_bytes: usize) -> Result<Vec<u8>, Failure> {
    let cannot_read =
        |error| Failure::bad_input(format!("cannot read {}: {error}", display_name(path)));
    let source: Box<dyn Read> = if is_standard_stream(path) {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(cannot_read)?)
    };
    let mut bytes = Vec::new();
    source.take(limit_bytes as u64 + 1).read_to_end(&mut bytes).map_err(cannot_read)?;
    Ok(bytes)
}

/// The failure for a file whose content is wrong.
pub fn bad_file(path: &Path, error: impl Display) -> Failure {
    Failure::bad_input(error).with_context(display_name(path))
}

/// The failure for a file that was sent to the service. A refusal names the file.
pub fn upload_failure(path: &Path, error: tightknit_client::Error) -> Failure {
    if matches!(error, tightknit_client::Error::Refused(_)) {
        return Failure::from(error).with_context(format!("{} is not loaded", display_name(path)));
    }
    error.into()
}

pub fn is_standard_stream(path: &Path) -> bool {
    path == Path::new("-")
}

fn display_name(path: &Path) -> String {
    if is_standard_stream(path) { "standard input".into() } else { path.display().to_string() }
}
