//! Appends results to a CSV file, in the file's own dialect. A file with other columns is refused.
//!
//! The file is never decoded: rows are appended as UTF-8, so its header is compared as bytes, and
//! a file in another encoding is refused too.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder, Terminator, Trim, WriterBuilder};

use super::report::Report;
use crate::failure::Failure;
use crate::output::optional_cell;

const COLUMNS: [&str; 15] = [
    "operation",
    "ranks",
    "transport",
    "type",
    "op",
    "in_place",
    "sources",
    "targets",
    "bytes",
    "iterations",
    "warm_up",
    "median_us",
    "algbw_gb_per_s",
    "busbw_gb_per_s",
    "verified",
];
const DELIMITERS: [u8; 3] = *b",;\t";
const MAX_HEADER_BYTES: u64 = 4096;

/// How the file is written so far, which a spreadsheet may have changed.
struct Dialect {
    has_header: bool,
    delimiter: u8,
    terminator: Terminator,
    /// Whether the last row lacks its line ending.
    has_open_line: bool,
}

/// Refuses a file before the benchmark has taken its time.
pub fn check(path: &Path) -> Result<(), Failure> {
    match open(path).and_then(|file| read_dialect(&file)) {
        Ok(_) => Ok(()),
        Err(error) => Err(Failure::bad_input(cannot_append(path, error))),
    }
}

pub fn append(path: &Path, report: &Report) -> Result<(), Failure> {
    append_rows(path, report).map_err(|error| Failure::failed(cannot_append(path, error)))
}

fn cannot_append(path: &Path, error: io::Error) -> String {
    format!("cannot append to {}: {error}", path.display())
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).open(path)
}

fn append_rows(path: &Path, report: &Report) -> io::Result<()> {
    let mut file = open(path)?;
    let dialect = read_dialect(&file)?;
    let mut buffer = Vec::new();
    if dialect.has_open_line {
        buffer.push(b'\n');
    }
    let mut writer = WriterBuilder::new()
        .delimiter(dialect.delimiter)
        .terminator(dialect.terminator)
        .from_writer(buffer);
    if !dialect.has_header {
        writer.write_record(COLUMNS)?;
    }
    for result in &report.results {
        writer.write_record([
            report.operation.clone(),
            report.ranks.to_string(),
            report.transport.clone(),
            optional_cell(report.data_type.as_ref()),
            optional_cell(report.op.as_ref()),
            report.in_place.to_string(),
            optional_cell(report.sources),
            optional_cell(report.targets),
            result.bytes.to_string(),
            result.iterations.to_string(),
            result.warm_up.to_string(),
            format!("{:.3}", result.median_us),
            format!("{:.3}", result.algbw_gb_per_s),
            format!("{:.3}", result.busbw_gb_per_s),
            result.verified.to_string(),
        ])?;
    }
    // All rows go in one write, so that the rows of two benchmarks do not mix.
    let rows = writer.into_inner().map_err(|error| error.into_error())?;
    file.write_all(&rows)
}

fn read_dialect(file: &File) -> io::Result<Dialect> {
    let length = file.metadata()?.len();
    let mut head = Vec::new();
    // A pipe or a terminal has no length, and reading it would wait for input.
    if length > 0 {
        file.take(MAX_HEADER_BYTES).read_to_end(&mut head)?;
    }
    let head = head.trim_ascii_start();
    if first_row(head, b',').is_none() {
        let terminator = Terminator::Any(b'\n');
        return Ok(Dialect {
            has_header: false,
            delimiter: b',',
            terminator,
            has_open_line: false,
        });
    }

    let Some(delimiter) = DELIMITERS.into_iter().find(|&delimiter| has_our_header(head, delimiter))
    else {
        let header = COLUMNS.join(",");
        let problem = format!("its first line is not `{header}` in UTF-8; name a new file");
        return Err(io::Error::other(problem));
    };
    let mut last_byte = [0];
    file.read_exact_at(&mut last_byte, length - 1)?;
    let has_open_line = !is_line_ending(last_byte[0]);
    Ok(Dialect { has_header: true, delimiter, terminator: first_terminator(head), has_open_line })
}

/// The first row that is not blank. The CSV reader skips a UTF-8 byte order mark.
fn first_row(head: &[u8], delimiter: u8) -> Option<ByteRecord> {
    let reader = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .trim(Trim::All)
        .from_reader(head);
    let mut rows = reader.into_byte_records().map_while(Result::ok);
    rows.find(|row| row.len() > 1 || !row.as_slice().is_empty())
}

/// Whether the first row starts with our columns. The user may have added others after them.
fn has_our_header(head: &[u8], delimiter: u8) -> bool {
    let Some(row) = first_row(head, delimiter) else { return false };
    row.len() >= COLUMNS.len()
        && row.iter().zip(COLUMNS).all(|(cell, name)| cell.eq_ignore_ascii_case(name.as_bytes()))
}

fn first_terminator(head: &[u8]) -> Terminator {
    match head.iter().position(|&byte| is_line_ending(byte)) {
        Some(index) if head[index..].starts_with(b"\r\n") => Terminator::CRLF,
        Some(index) => Terminator::Any(head[index]),
        None => Terminator::Any(b'\n'),
    }
}

fn is_line_ending(byte: u8) -> bool {
    byte == b'\r' || byte == b'\n'
}
