//! Rows under a header: CSV with any usual separator, or the columns that `sacct` lines up.

use std::borrow::Cow;

use tightknit_topology::shared::{NOT_UTF8, REPLACED_BYTE, excerpt, plain_text};

use super::header::{Header, Layout, fixed_width_cells, key};
use super::{MAX_TRACE_BYTES, TraceError};
use crate::cluster::{counted, listed};

/// Bounds the cells of a header or a row, each of which takes many times its bytes.
const MAX_LINE_BYTES: usize = 1 << 20;

pub(super) struct Table<'a> {
    text: Cow<'a, str>,
    line_count: usize,
    header: Header,
}

/// A column's position, if the table has the column.
pub(super) type Column = Option<usize>;

impl<'a> Table<'a> {
    /// Finds the header by one of the `known` columns. `expected` is the advice if there is none.
    pub fn parse(input: &'a [u8], known: &[&str], expected: &str) -> Result<Self, TraceError> {
        if input.len() > MAX_TRACE_BYTES {
            let problem = format!("the input is over the limit of {} MiB", MAX_TRACE_BYTES >> 20);
            return Err(TraceError::whole(problem));
        }
        let text = plain_text(input);
        let line_count = count_lines(&text)?;
        let Some(header) = Header::find(&text, known) else {
            return Err(TraceError::whole(format!("no header found; {expected}")));
        };
        header.check_names_differ()?;
        Ok(Self { text, line_count, header })
    }

    pub fn line_count(&self) -> usize {
        self.line_count
    }

    /// The first of these columns that the table has.
    pub fn column(&self, names: &[&str]) -> Column {
        let position = |name: &&str| self.header.keys.iter().position(|own| *own == key(name));
        names.iter().find_map(position)
    }

    /// A column's heading; empty if the table lacks the column.
    pub fn heading(&self, column: Column) -> &str {
        column.map_or("", |column| &self.header.headings[column])
    }

    pub fn header_error(&self, problem: impl Into<String>) -> TraceError {
        TraceError::at_line(self.header.line, problem)
    }

    /// Passes each row to `read`, whose error gets the row's line. Empty rows, comments, code
    /// fences and repeats of the header are passed over.
    pub fn read_rows(
        &self,
        mut read: impl FnMut(&Row) -> Result<(), String>,
    ) -> Result<CommentedRows, TraceError> {
        let mut commented = CommentedRows::default();
        self.split_rows(|row| {
            if row.is_decoration() || row.repeats_header() {
                return Ok(());
            }
            if row.is_comment() {
                if row.cells.len() > 1 && row.check_shape().is_ok() {
                    commented.count += 1;
                    commented.first_line.get_or_insert(row.line);
                }
                return Ok(());
            }
            let at_line = |problem| TraceError::at_line(row.line, problem);
            row.check_shape().map_err(at_line)?;
            read(&row).map_err(at_line)
        })?;
        Ok(commented)
    }

    fn split_rows(
        &self,
        mut visit: impl FnMut(Row) -> Result<(), TraceError>,
    ) -> Result<(), TraceError> {
        let header = &self.header;
        let body = self.text.splitn(header.line + 1, '\n').nth(header.line).unwrap_or_default();
        match &header.layout {
            Layout::FixedWidth(columns) => {
                for (text, line) in body.lines().zip(header.line + 1..) {
                    visit(Row { header, line, cells: fixed_width_cells(text, columns) })?;
                }
            }
            &Layout::Separated(separator) => {
                let mut reader = csv::ReaderBuilder::new()
                    .delimiter(separator)
                    .has_headers(false)
                    .flexible(true)
                    // `sacct` does not quote, and a job's name may have a lone quotation mark.
                    .quoting(separator != b'|')
                    .from_reader(body.as_bytes());
                let unreadable = |error: csv::Error| TraceError::whole(error.to_string());
                let mut record = csv::StringRecord::new();
                while reader.read_record(&mut record).map_err(unreadable)? {
                    let line = header.line + line_in_body(&record, body);
                    // Quoted line breaks let a row go on past the limit of a line.
                    if record.len() > MAX_LINE_BYTES {
                        return Err(too_long(line));
                    }
                    let cells = record.iter().map(|cell| cell.trim().trim_matches('"')).collect();
                    visit(Row { header, line, cells })?;
                }
            }
        }
        Ok(())
    }
}

/// The comments that have as many cells as a row. One may be a job whose name starts with `#`.
#[derive(Default)]
pub(super) struct CommentedRows {
    count: usize,
    first_line: Option<usize>,
}

impl CommentedRows {
    /// `subject` is what the table lists, such as "jobs".
    pub fn note(&self, subject: &str) -> Option<String> {
        let line = self.first_line?;
        let rows = counted(self.count, "row");
        Some(format!("left out of the {subject}: {rows} with `#` in front, from line {line} on"))
    }
}

/// Whether a cell is like `#N/A` or `#DIV/0!`, in any language.
fn is_spreadsheet_error(cell: &str) -> bool {
    const WITHOUT_MARK: [&str; 7] = ["N/A", "NV", "N/D", "N/B", "Н/Д", "NA", "SAKNAS"];
    let Some(name) = cell.strip_prefix('#') else { return false };
    let is_marked = name.ends_with(['!', '?'])
        && !name.contains(|c: char| c.is_lowercase() || c.is_whitespace());
    is_marked || WITHOUT_MARK.contains(&name)
}

/// Counts the lines, and refuses one that is too long.
fn count_lines(text: &str) -> Result<usize, TraceError> {
    let mut count = 0;
    for line in text.lines() {
        count += 1;
        if line.len() > MAX_LINE_BYTES {
            return Err(too_long(count));
        }
    }
    Ok(count)
}

fn too_long(line: usize) -> TraceError {
    let limit_mib = MAX_LINE_BYTES >> 20;
    let problem = format!("the row is over the limit of {limit_mib} MiB; drop the unused columns");
    TraceError::at_line(line, problem)
}

/// The line of a record, counted from 1.
fn line_in_body(record: &csv::StringRecord, body: &str) -> usize {
    let Some(position) = record.position() else { return 0 };
    // The position is that of the empty lines before the record.
    let from_position = body[position.byte() as usize..].bytes();
    let empty_lines = from_position.take_while(|&byte| byte == b'\n').count();
    position.line() as usize + empty_lines
}

/// Looks up columns, and keeps track of those that nobody asked for.
pub(super) struct ColumnFinder<'a> {
    table: &'a Table<'a>,
    found: Vec<usize>,
}

impl<'a> ColumnFinder<'a> {
    pub fn new(table: &'a Table) -> Self {
        Self { table, found: Vec::new() }
    }

    pub fn table(&self) -> &'a Table<'a> {
        self.table
    }

    /// Like [`Table::column`].
    pub fn find(&mut self, names: &[&str]) -> Column {
        let column = self.table.column(names);
        self.found.extend(column);
        column
    }

    pub fn note_on_unused(&self) -> Option<String> {
        let Header { keys, headings, .. } = &self.table.header;
        let is_unused = |index: &usize| !keys[*index].is_empty() && !self.found.contains(index);
        let names = listed((0..keys.len()).filter(is_unused).map(|index| &headings[index]));
        if names.is_empty() {
            return None;
        }
        Some(format!("these columns are not used: {names}"))
    }
}

pub(super) struct Row<'a> {
    header: &'a Header,
    /// Counted from 1.
    line: usize,
    cells: Vec<&'a str>,
}

impl Row<'_> {
    /// A cell's text, unless it is empty.
    pub fn text(&self, column: Column) -> Option<&str> {
        self.cells.get(column?).copied().filter(|cell| !cell.is_empty())
    }

    /// Like [`Self::text`], for a cell that must pass [`Self::check_encoding`] and be no error.
    pub fn checked_text(&self, column: Column) -> Result<Option<&str>, String> {
        self.check_encoding(column).map_err(|error| error.problem)?;
        let text = self.text(column);
        if let Some(error) = text.filter(|text| is_spreadsheet_error(text)) {
            return Err(format!(
                "`{}` is `{}`, a spreadsheet's error; fill it in or drop the row",
                self.heading(column),
                excerpt(error)
            ));
        }
        Ok(text)
    }

    /// Refuses a cell in which decoding replaced a byte, since two names could then look alike.
    pub fn check_encoding(&self, column: Column) -> Result<(), TraceError> {
        if self.text(column).is_some_and(|cell| cell.contains(REPLACED_BYTE)) {
            let problem = format!("`{}` {NOT_UTF8}", self.heading(column));
            return Err(TraceError::at_line(self.line, problem));
        }
        Ok(())
    }

    /// Reads a cell that may be empty. The error of `parse` completes "`gpus` is `x`; …".
    pub fn optional<T>(
        &self,
        column: Column,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let Some(text) = self.checked_text(column)? else { return Ok(None) };
        match parse(text) {
            Ok(value) => Ok(Some(value)),
            Err(fix) => Err(format!("`{}` is `{}`; {fix}", self.heading(column), excerpt(text))),
        }
    }

    /// Like [`Self::optional`], but an empty cell is an error.
    pub fn required<T>(
        &self,
        column: Column,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, String> {
        self.optional(column, parse)?.ok_or_else(|| {
            format!("`{}` is empty; fill it in or drop the row", self.heading(column))
        })
    }

    fn heading(&self, column: Column) -> &str {
        column.map_or("", |column| &self.header.headings[column])
    }

    /// Whether the row is empty, a rule or a code fence.
    fn is_decoration(&self) -> bool {
        let is_rule = |cell: &&str| cell.chars().all(|c| "-:`".contains(c));
        self.cells.iter().all(is_rule)
    }

    fn is_comment(&self) -> bool {
        let first = self.cells[0];
        // A spreadsheet shows `####` for a value that is too wide for its column.
        let is_overflow = first.bytes().all(|byte| byte == b'#')
            && self.cells[1..].iter().any(|cell| !cell.is_empty())
            && first.len() > 1;
        first.starts_with('#') && !is_spreadsheet_error(first) && !is_overflow
    }

    fn repeats_header(&self) -> bool {
        self.cells.iter().zip(&self.header.keys).all(|(cell, heading)| key(cell) == *heading)
    }

    /// Refuses a row of totals, and a row whose cells do not line up with the header.
    fn check_shape(&self) -> Result<(), String> {
        if ["total", "totals", "grandtotal"].contains(&key(self.cells[0]).as_str()) {
            return Err("this looks like a row of totals; drop it, or give it another name".into());
        }
        let named_columns = count_without_trailing_blanks(&self.header.keys);
        let has_too_many = count_without_trailing_blanks(&self.cells) > self.header.keys.len();
        if has_too_many || self.cells.len() < named_columns {
            return Err(format!(
                "the row has {} fields and the header {named_columns}; \
                 quote a value that holds the separator",
                self.cells.len()
            ));
        }
        Ok(())
    }
}

fn count_without_trailing_blanks(cells: &[impl AsRef<str>]) -> usize {
    cells.iter().rposition(|cell| !cell.as_ref().is_empty()).map_or(0, |last| last + 1)
}
