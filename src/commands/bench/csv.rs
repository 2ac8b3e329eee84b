//! Appends results to a CSV file, and never to one that is something else.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::Report;
use crate::failure::Failure;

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
const MAX_HEADER_BYTES: u64 = 4096;

/// How the file is written so far, which a spreadsheet may have changed.
struct Style {
    has_header: bool,
    delimiter: u8,
    terminator: csv::Terminator,
    ends_a_line: bool,
}

/// Refuses a file before the benchmark has taken its time.
pub fn check(path: &Path) -> Result<(), Failure> {
    open(path).map(drop).map_err(|error| Failure::bad_input(refusal(path, error)))
}

pub fn append(path: &Path, report: &Report) -> Result<(), Failure> {
    let write = || -> io::Result<()> {
        let (mut file, style) = open(path)?;
        let start = if style.ends_a_line { Vec::new() } else { b"\n".to_vec() };
        let mut rows = csv::WriterBuilder::new()
            .delimiter(style.delimiter)
            .terminator(style.terminator)
            .from_writer(start);
        if !style.has_header {
            rows.write_record(COLUMNS)?;
        }
        let Report {
            operation,
            ranks,
            transport,
            data_type,
            op,
            in_place,
            sources,
            targets,
            results,
        } = report;
        for result in results {
            let settings = (operation, ranks, transport, data_type, op, in_place, sources, targets);
            let figures = [result.median_us, result.algbw_gb_per_s, result.busbw_gb_per_s]
                .map(|figure| format!("{figure:.3}"));
            rows.serialize((
                settings,
                result.bytes,
                result.iterations,
                result.warm_up,
                figures,
                result.verified,
            ))?;
        }
        // In one write, so that the rows of two benchmarks do not mix.
        file.write_all(&rows.into_inner().map_err(|error| error.into_error())?)
    };
    write().map_err(|error| Failure::failed(refusal(path, error)))
}

fn open(path: &Path) -> io::Result<(File, Style)> {
    let file = File::options().read(true).append(true).create(true).open(path)?;
    let (len, mut start, mut last) = (file.metadata()?.len(), Vec::new(), [b'\n']);
    if len > 0 {
        (&file).take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
        file.read_exact_at(&mut last, len - 1)?;
    }
    let text = start.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&start).trim_ascii_start();
    let is_header = |&delimiter: &u8| {
        let mut reader =
            csv::ReaderBuilder::new().delimiter(delimiter).trim(csv::Trim::All).from_reader(text);
        reader.byte_headers().is_ok_and(|header| {
            header.len() >= COLUMNS.len()
                && header
                    .iter()
                    .zip(COLUMNS)
                    .all(|(found, name)| found.eq_ignore_ascii_case(name.as_bytes()))
        })
    };
    let foreign = || {
        io::Error::other(format!(
            "its first line is not `{}` in UTF-8; name a new file",
            COLUMNS.join(",")
        ))
    };
    let delimiter = if text.is_empty() {
        b','
    } else {
        b",;\t".iter().copied().find(is_header).ok_or_else(foreign)?
    };
    let terminator = match text.iter().position(|byte| b"\r\n".contains(byte)).map(|at| &text[at..])
    {
        Some([b'\r', b'\n', ..]) => csv::Terminator::CRLF,
        end => csv::Terminator::Any(end.map_or(b'\n', |end| end[0])),
    };
    let ends_a_line = text.is_empty() || b"\r\n".contains(&last[0]);
    Ok((file, Style { has_header: !text.is_empty(), delimiter, terminator, ends_a_line }))
}

fn refusal(path: &Path, error: io::Error) -> String {
    format!("cannot append to {}: {error}", path.display())
}
