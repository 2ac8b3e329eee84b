//! Rows under a header: CSV with any usual separator, or the columns that `sacct` lines up.

use std::ops::Range;

use tightknit_topology::shared::{NOT_UTF8, REPLACED_BYTE, excerpt, plain_text};

use super::{MAX_TRACE_BYTES, TraceError};

const SEPARATORS: [char; 4] = ['|', '\t', ';', ','];
/// Titles and a shell's prompt may stand above the header.
const MAX_LINES_ABOVE: usize = 50;

pub(super) struct Table {
    text: String,
    headings: Vec<String>,
    /// The headings in lower case, with only their letters and digits.
    columns: Vec<String>,
    header_line: usize,
    /// Where the line after the header starts.
    body: usize,
    split: Split,
}

enum Split {
    At(u8),
    /// The characters under each run of dashes.
    Ruled(Vec<Range<usize>>),
}

pub(super) struct Row<'a> {
    table: &'a Table,
    /// Counted from 1.
    line: usize,
    cells: Vec<&'a str>,
}

/// A column's position, if the table has it.
pub(super) type Column = Option<usize>;

fn key(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

fn ruled<'a>(line: &'a str, columns: &[Range<usize>]) -> Vec<&'a str> {
    let at = |position| line.char_indices().nth(position).map_or(line.len(), |(at, _)| at);
    columns.iter().map(|column| line[at(column.start)..at(column.end)].trim()).collect()
}

fn ruler(line: &str) -> Option<Vec<Range<usize>>> {
    let run = |start: &mut usize, dashes: &str| {
        Some(std::mem::replace(start, *start + dashes.len() + 1)..*start - 1)
    };
    let runs = line.split(' ').scan(0, run).filter(|run| !run.is_empty());
    (line.contains("--") && line.chars().all(|c| c == '-' || c == ' ')).then(|| runs.collect())
}

impl Table {
    /// The header is the first line with one of the `known` columns among others.
    pub fn parse(input: &[u8], known: &[&str], expected: &str) -> Result<Self, TraceError> {
        if input.len() > MAX_TRACE_BYTES {
            return Err(TraceError::whole(format!(
                "the input is over the limit of {} MiB",
                MAX_TRACE_BYTES >> 20
            )));
        }
        let text = plain_text(input);
        let lines = Vec::from_iter(text.split_inclusive('\n').take(MAX_LINES_ABOVE));
        let header = |(at, line): (usize, &&str)| {
            let (names, split) = match lines.get(at + 1).and_then(|next| ruler(next.trim_end())) {
                Some(columns) => (ruled(line, &columns), Split::Ruled(columns)),
                None => {
                    let separator = SEPARATORS
                        .into_iter()
                        .max_by_key(|&separator| line.matches(separator).count())?;
                    (line.split(separator).collect(), Split::At(separator as u8))
                }
            };
            let columns = Vec::from_iter(names.iter().copied().map(key));
            let headings =
                Vec::from_iter(names.iter().map(|name| excerpt(name.trim().trim_matches('"'))));
            let is_header = !line.starts_with('$')
                && !line.contains("sacct ")
                && known.iter().any(|name| columns.contains(&key(name)));
            is_header.then_some((at + 1, headings, columns, split))
        };
        // A title of one word may look like a header of one column.
        let headers = lines.iter().enumerate().filter_map(header);
        let best = headers.min_by_key(|(_, _, columns, _)| {
            columns.iter().filter(|name| !name.is_empty()).count() < 2
        });
        let (header_line, headings, columns, split) =
            best.ok_or_else(|| TraceError::whole(format!("no header found; {expected}")))?;
        if let Some(twice) = (1..columns.len().min(1000))
            .find(|&at| !columns[at].is_empty() && columns[..at].contains(&columns[at]))
        {
            let problem = format!("two columns are named `{}`; keep one", headings[twice]);
            return Err(TraceError { line: Some(header_line), problem });
        }
        let body = lines[..header_line].iter().map(|line| line.len()).sum();
        Ok(Self { text, headings, columns, header_line, body, split })
    }

    /// The first of these columns that the table has.
    pub fn column(&self, names: &[&str]) -> Column {
        names.iter().find_map(|name| self.columns.iter().position(|column| *column == key(name)))
    }

    /// A note on the columns that are not among those read.
    pub fn unread(&self, read: &[Column]) -> Option<String> {
        let unread = self
            .columns
            .iter()
            .enumerate()
            .filter(|(at, name)| !name.is_empty() && !read.contains(&Some(*at)));
        let names = crate::cluster::names::listed(unread.map(|(at, _)| &self.headings[at]));
        (!names.is_empty()).then(|| format!("these columns are not used: {names}"))
    }

    pub fn refuse_header(&self, problem: impl Into<String>) -> TraceError {
        TraceError { line: Some(self.header_line), problem: problem.into() }
    }

    /// Reads each row. Empty ones, comments, code fences and repeats of the header are passed over.
    pub fn each_row(
        &self,
        mut read: impl FnMut(&Row) -> Result<(), String>,
    ) -> Result<(), TraceError> {
        let named =
            self.columns.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let mut visit = |line: usize, cells: Vec<&str>| {
            let filled = cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
            let is_decoration = cells.iter().all(|cell| cell.chars().all(|c| "-:`".contains(c)))
                || cells[0].starts_with('#');
            let outcome = if is_decoration
                || cells.iter().zip(&self.columns).all(|(cell, name)| key(cell) == *name)
            {
                Ok(())
            } else if ["total", "totals", "grandtotal"].contains(&key(cells[0]).as_str()) {
                Err("this looks like a row of totals; drop it, or give it another name".into())
            } else if filled > self.columns.len() || cells.len() < named {
                Err(format!(
                    "the row has {} fields and the header {named}; quote a value that holds the separator",
                    cells.len()
                ))
            } else {
                read(&Row { table: self, line: self.header_line + line, cells })
            };
            outcome.map_err(|problem| TraceError { line: Some(self.header_line + line), problem })
        };
        let body = &self.text[self.body..];
        let separator = match &self.split {
            Split::Ruled(columns) => {
                return (1..)
                    .zip(body.lines())
                    .try_for_each(|(line, text)| visit(line, ruled(text, columns)));
            }
            Split::At(separator) => *separator,
        };
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(separator).has_headers(false).flexible(true).quoting(separator != b'|');
        reader.from_reader(body.as_bytes()).records().try_for_each(|record| {
            let record = record.map_err(|error| TraceError::whole(error.to_string()))?;
            let (byte, line) = record
                .position()
                .map_or((0, 0), |position| (position.byte() as usize, position.line() as usize));
            // The position is that of the empty lines before the row.
            let empty_lines = body[byte..].bytes().take_while(|&byte| byte == b'\n').count();
            visit(
                line + empty_lines,
                record.iter().map(|cell| cell.trim().trim_matches('"')).collect(),
            )
        })
    }
}

impl Row<'_> {
    /// A cell that is not empty.
    pub fn text(&self, column: Column) -> Option<&str> {
        self.cells.get(column?).copied().filter(|cell| !cell.is_empty())
    }

    /// Reads a cell that is not empty. The error of `read` completes "`gpus` is `x`; …".
    pub fn get<T>(
        &self,
        column: Column,
        read: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        self.check_encoding(column).map_err(|error| error.problem)?;
        let read = |text| {
            read(text)
                .map_err(|fix| format!("`{}` is `{}`; {fix}", self.name(column), excerpt(text)))
        };
        self.text(column).map(read).transpose()
    }

    pub fn need<T>(
        &self,
        column: Column,
        read: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, String> {
        self.get(column, read)?
            .ok_or_else(|| format!("`{}` is empty; fill it in or drop the row", self.name(column)))
    }

    /// Refuses a cell in which decoding replaced a byte, since two names could then look alike.
    pub fn check_encoding(&self, column: Column) -> Result<(), TraceError> {
        if self.text(column).is_some_and(|cell| cell.contains(REPLACED_BYTE)) {
            let problem = format!("`{}` {NOT_UTF8}", self.name(column));
            return Err(TraceError { line: Some(self.line), problem });
        }
        Ok(())
    }

    fn name(&self, column: Column) -> &str {
        column.map_or("", |column| &self.table.headings[column])
    }
}
