//! Finds a table's header, and with it how the table's cells are separated.

use std::ops::Range;

use tightknit_topology::shared::excerpt;

use super::TraceError;

const SEPARATORS: [char; 4] = ['|', '\t', ';', ','];
/// Titles and a shell's prompt may stand above the header.
const MAX_LINES_ABOVE: usize = 50;
/// Looking for a repeated name takes quadratic time, so it stops here.
const MAX_COMPARED_COLUMNS: usize = 1000;

pub(super) struct Header {
    /// Counted from 1.
    pub line: usize,
    /// Each column's heading, fit to be quoted in a message.
    pub headings: Vec<String>,
    /// The [`key`] of each heading.
    pub keys: Vec<String>,
    pub layout: Layout,
}

pub(super) enum Layout {
    Separated(u8),
    /// Each column's characters, which a run of dashes under the header marks.
    FixedWidth(Vec<Range<usize>>),
}

/// A name in lower case, with only its letters and digits, so that `Num GPUs` matches `num_gpus`.
pub(super) fn key(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

impl Header {
    /// The header is the first line that has one of the `known` columns among others, or else the
    /// first that has only one of them: a title of one word may look like such a header.
    pub fn find(text: &str, known: &[&str]) -> Option<Self> {
        let lines: Vec<&str> = text.lines().take(MAX_LINES_ABOVE).collect();
        let mut single_column = None;
        for (index, line) in lines.iter().enumerate() {
            let is_command = line.starts_with('$') || line.contains("sacct ");
            if is_command {
                continue;
            }
            let next_line = lines.get(index + 1).copied().unwrap_or_default();
            let header = Self::parse(index + 1, line, next_line);
            if !known.iter().any(|name| header.keys.contains(&key(name))) {
                continue;
            }
            if header.keys.iter().filter(|key| !key.is_empty()).count() > 1 {
                return Some(header);
            }
            if single_column.is_none() {
                single_column = Some(header);
            }
        }
        single_column
    }

    fn parse(line_number: usize, line: &str, next_line: &str) -> Self {
        let layout = match dashed_columns(next_line.trim_end()) {
            Some(columns) => Layout::FixedWidth(columns),
            None => Layout::Separated(most_frequent_separator(line)),
        };
        let names = match &layout {
            Layout::FixedWidth(columns) => fixed_width_cells(line, columns),
            Layout::Separated(separator) => line.split(char::from(*separator)).collect(),
        };
        Self {
            line: line_number,
            headings: names.iter().map(|name| excerpt(name.trim().trim_matches('"'))).collect(),
            keys: names.iter().copied().map(key).collect(),
            layout,
        }
    }

    pub fn check_names_differ(&self) -> Result<(), TraceError> {
        for (index, key) in self.keys.iter().enumerate().take(MAX_COMPARED_COLUMNS) {
            if !key.is_empty() && self.keys[..index].contains(key) {
                let problem = format!("two columns are named `{}`; keep one", self.headings[index]);
                return Err(TraceError::at_line(self.line, problem));
            }
        }
        Ok(())
    }
}

fn most_frequent_separator(line: &str) -> u8 {
    let best = SEPARATORS.into_iter().max_by_key(|&separator| line.matches(separator).count());
    best.unwrap_or(',') as u8
}

/// The position of each run of dashes, if the line has nothing but such runs and spaces.
fn dashed_columns(line: &str) -> Option<Vec<Range<usize>>> {
    if !line.contains("--") || !line.chars().all(|c| c == '-' || c == ' ') {
        return None;
    }
    let mut columns = Vec::new();
    let mut start = 0;
    for dashes in line.split(' ') {
        if !dashes.is_empty() {
            columns.push(start..start + dashes.len());
        }
        start += dashes.len() + 1;
    }
    Some(columns)
}

/// Cuts a line into `columns`, which are in order and do not overlap.
pub(super) fn fixed_width_cells<'a>(line: &'a str, columns: &[Range<usize>]) -> Vec<&'a str> {
    let mut cells = Vec::with_capacity(columns.len());
    let mut rest = line;
    let mut position = 0;
    for column in columns {
        let (_gap, from_cell) = split_after_chars(rest, column.start - position);
        let (cell, after_cell) = split_after_chars(from_cell, column.len());
        cells.push(cell.trim());
        rest = after_cell;
        position = column.end;
    }
    cells
}

fn split_after_chars(text: &str, count: usize) -> (&str, &str) {
    let offset = text.char_indices().nth(count).map_or(text.len(), |(offset, _)| offset);
    text.split_at(offset)
}
