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

/// Reads a tree of queues, and prints its notes.
pub fn read_queues(path: &Path) -> Result<Queues, Failure> {
    let (queues, notes) =
        Queues::parse_with_notes(&read(path)?).map_err(|error| bad_file(path, error))?;
    output::warn_all(&notes);
    Ok(queues)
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

/// Reads a file whose limit may be more than this machine's memory. A file that says it is past the
/// limit is refused unread. `fix` says what to do about that.
pub fn read_large(path: &Path, limit_bytes: usize, fix: &str) -> Result<Vec<u8>, Failure> {
    let too_large = || {
        bad_file(path, format!("the input is over the limit of {} MiB; {fix}", limit_bytes >> 20))
    };
    if stated_bytes(path) > limit_bytes {
        return Err(too_large());
    }
    let bytes = read_up_to(path, limit_bytes)?;
    if bytes.len() > limit_bytes {
        return Err(too_large());
    }
    Ok(bytes)
}

/// The size that the file system gives for a file. It is 0 for a pipe or standard input.
fn stated_bytes(path: &Path) -> usize {
    match path.metadata() {
        Ok(file) if !is_standard_stream(path) => file.len() as usize,
        _ => 0,
    }
}

/// Reads at most one byte past the limit, so that an endless input can be refused.
fn read_up_to(path: &Path, limit_bytes: usize) -> Result<Vec<u8>, Failure> {
    let cannot_read =
        |error| Failure::bad_input(format!("cannot read {}: {error}", display_name(path)));
    let source: Box<dyn Read> = if is_standard_stream(path) {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(cannot_read)?)
    };
    // A buffer that grew by doubling would for a moment take up to three times the file's size.
    let mut bytes = Vec::new();
    let reserved = bytes.try_reserve_exact(stated_bytes(path).min(limit_bytes) + 1);
    reserved.map_err(|error| cannot_read(io::Error::from(error)))?;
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
