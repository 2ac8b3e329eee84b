//! The GPU rows: one link for each column of the header.

use super::cell;
use super::header::Header;
use super::line::{self, Commas, Line, Word, split_numbered};
use crate::error::{Error, excerpt};
use crate::graph::MAX_GPUS;
use crate::link::Label;

pub(super) struct Row {
    pub line_number: usize,
    /// One for each GPU, then one for each NIC; `None` on the diagonal.
    links: Vec<Option<Label>>,
    /// The words that are not links, which stand under the header's other titles, in order.
    pub other_words: Vec<String>,
    /// The column of the first of `other_words`, or 1 if there is none.
    pub other_words_column: usize,
}

impl Row {
    /// The link in a column off the diagonal.
    pub fn link(&self, column: usize) -> Label {
        self.links[column].expect("only the diagonal is X")
    }

    /// Reads a row for each GPU of the header. `body` starts with the first row.
    pub fn read_all(header: &Header, body: &[Line]) -> Result<Vec<Self>, Error> {
        let lines_by_row = group_lines(header, body)?;
        let terminal_width = terminal_width(&lines_by_row);
        let mut rows = Vec::new();
        for (gpu, lines) in lines_by_row.iter().enumerate() {
            let text = line::join_wrapped(lines, terminal_width)?;
            rows.push(Self::read(header, gpu, lines[0], &text)?);
        }
        Ok(rows)
    }

    /// Reads the row of `gpu`, which starts at `line` and whose whole text is `text`.
    fn read(header: &Header, gpu: usize, line: &Line, text: &str) -> Result<Self, Error> {
        let words: Vec<Word> = line::words(text, header.commas).collect();
        let Some((label_position, label)) = find_label(&words, gpu) else {
            return Err(line.error(1, format!("cannot read the row of GPU{gpu}")));
        };
        let mut cells = Cells { glued: label.glued, words: words[label_position + 1..].iter() };
        let column_count = header.gpu_count + header.nics.len();
        let links = read_links(&mut cells, gpu, column_count, line)?;

        let trailing: Vec<Word> = cells.collect();
        if let Some(extra) = trailing.first()
            && cell::strip_link_label(extra.text).is_some()
        {
            let problem = format!(
                "the row of GPU{gpu} has more links than the header's {column_count}; \
                 paste both unedited"
            );
            return Err(line.error(extra.column, problem));
        }
        let leading_start = label_position.saturating_sub(header.leading_titles.len());
        let others = [&words[leading_start..label_position], &trailing].concat();
        Ok(Self {
            line_number: line.number,
            links,
            other_words: others.iter().map(|word| word.text.to_owned()).collect(),
            other_words_column: others.first().map_or(1, |word| word.column),
        })
    }
}

/// The words of a row that are still to be read.
struct Cells<'a> {
    /// What is left of a word whose first part has been read.
    glued: Option<Word<'a>>,
    words: std::slice::Iter<'a, Word<'a>>,
}

impl<'a> Iterator for Cells<'a> {
    type Item = Word<'a>;

    fn next(&mut self) -> Option<Word<'a>> {
        self.glued.take().or_else(|| self.words.next().copied())
    }
}

fn read_links(
    cells: &mut Cells,
    gpu: usize,
    column_count: usize,
    line: &Line,
) -> Result<Vec<Option<Label>>, Error> {
    let mut links = Vec::with_capacity(column_count);
    for column in 0..column_count {
        let Some(word) = cells.next().filter(|word| !cell::is_affinity(word.text)) else {
            let problem = format!(
                "the row of GPU{gpu} has {column} of the header's {column_count} links; \
                 if the matrix is cut off, paste all of it"
            );
            return Err(line.error(line.width(), problem));
        };
        let (text, glued) = cell::split_link_label(word);
        cells.glued = glued;
        let label =
            Label::parse_cell(text).map_err(|error| line.error(word.column, error.to_string()))?;
        let is_diagonal = column == gpu;
        if label.is_none() != is_diagonal {
            let problem = format!(
                "the row of GPU{gpu} needs `X` in its own column and only there, \
                 but cell {} is `{}`",
                column + 1,
                excerpt(text)
            );
            return Err(line.error(word.column, problem));
        }
        links.push(label);
    }
    Ok(links)
}

/// The width at which all wrapped rows break, if there is one. It shows that a terminal cut them.
fn terminal_width(lines_by_row: &[Vec<&Line>]) -> Option<usize> {
    let broken_lines = lines_by_row.iter().flat_map(|lines| &lines[..lines.len() - 1]);
    let mut widths = broken_lines.map(|line| line.width());
    let first = widths.next()?;
    widths.all(|width| width == first).then_some(first)
}

/// Groups the lines of each GPU's row, skipping whatever else was logged in between.
pub(super) fn group_lines<'a>(
    header: &Header,
    body: &'a [Line<'a>],
) -> Result<Vec<Vec<&'a Line<'a>>>, Error> {
    let mut rows: Vec<Vec<&Line>> = Vec::new();
    let mut row_may_continue = false;
    for line in body {
        let Some(gpu) = gpu_of_row(line) else {
            row_may_continue = row_may_continue && could_continue_row(line);
            if row_may_continue && let Some(row) = rows.last_mut() {
                row.push(line);
            }
            continue;
        };
        if rows.len() == header.gpu_count {
            if gpu != header.gpu_count {
                break;
            }
            let problem = format!(
                "GPU{gpu} has a row but no column; if the header is cut off, paste all of it"
            );
            return Err(line.error(1, problem));
        }
        if gpu != rows.len() {
            let problem = format!(
                "found the row of GPU{gpu} in place of GPU{}'s; paste each row once, in order",
                rows.len()
            );
            return Err(line.error(1, problem));
        }
        rows.push(vec![line]);
        row_may_continue = true;
    }
    if rows.len() < header.gpu_count {
        let last_row = rows.last().map_or(&body[0], |lines| lines[0]);
        let problem = format!(
            "the matrix is cut off: the header names {} GPUs but the row of GPU{} is missing; \
             paste all of it",
            header.gpu_count,
            rows.len()
        );
        return Err(last_row.error(1, problem));
    }
    Ok(rows)
}

/// Refuses a NIC's row that has no column. A window that is too narrow cuts off the NICs' columns
/// and leaves their rows.
pub(super) fn check_nic_rows(header: &Header, body: &[Line]) -> Result<(), Error> {
    let mut nic_rows = body.iter().filter(|line| is_nic_row(line));
    let Some(excess) = nic_rows.nth(header.nics.len()) else { return Ok(()) };
    let problem = "this NIC has a row but no column; \
                   if the lines are cut off on the right, paste them whole";
    Err(excess.error(1, problem))
}

fn is_nic_row(line: &Line) -> bool {
    let words = line::words(&line.text, Commas::Separate);
    let words: Vec<&str> = words.take(3).map(|word| word.text).collect();
    let [name, first, second] = words[..] else { return false };
    is_nic_name(name) && cell::is_link_labels(first) && cell::is_link_labels(second)
}

/// Whether a word is like `NIC0` or `mlx5_0`.
fn is_nic_name(word: &str) -> bool {
    word.len() > 3
        && word.starts_with(char::is_alphabetic)
        && line::ends_with_digit(word)
        && !cell::is_link_labels(word)
        && split_numbered(word, "GPU").is_none()
}

/// Whether this is the row of `GPU0`, which starts with the diagonal's `X`.
pub(super) fn is_first(line: &Line) -> bool {
    let Some(row) = RowOutline::find(line) else { return false };
    let Some(first_cell) = row.cells.first() else { return false };
    row.gpu == 0 && first_cell.starts_with(['X', 'x']) && cell::is_link_labels(first_cell)
}

/// The GPU whose row this is. Its cells may be misspelt, so its `X` alone is evidence enough.
fn gpu_of_row(line: &Line) -> Option<usize> {
    let row = RowOutline::find(line)?;
    let has_diagonal = row.cells.get(row.gpu).is_some_and(|cell| cell.eq_ignore_ascii_case("X"));
    let starts_with_links = row.cells.iter().take(2).any(|cell| cell::is_link_labels(cell));
    (has_diagonal || starts_with_links).then_some(row.gpu)
}

/// Whether a line could be the wrapped remainder of a row: labels and lists, or parts of them.
fn could_continue_row(line: &Line) -> bool {
    let mut words = line::words(&line.text, Commas::JoinDigits).map(|word| word.text);
    let Some(first) = words.next() else { return false };
    // The first word may be the end of a label, which is shorter than any word of prose that
    // happens to have only the letters of labels.
    let could_end_label = first.len() < 4;
    cell::could_be_part_of_cell(first)
        && (could_end_label || cell::is_cell(first))
        && words.all(cell::could_be_part_of_cell)
}

/// A first look at a line that may be a row.
pub(super) struct RowOutline<'a> {
    gpu: usize,
    /// The first words after the row's label.
    pub cells: Vec<&'a str>,
}

impl<'a> RowOutline<'a> {
    /// Starts from the last `GPUn` of the line, since a host in a prefix can be called `gpu1`.
    pub fn find(line: &'a Line) -> Option<Self> {
        let mut found: Option<Self> = None;
        for word in line::words(&line.text, Commas::Separate) {
            if let Some(label) = RowLabel::parse(word) {
                let cells = label.glued.iter().map(|word| word.text).collect();
                found = Some(Self { gpu: label.gpu, cells });
            } else if let Some(row) = &mut found
                && row.cells.len() < MAX_GPUS
            {
                row.cells.push(word.text);
            }
        }
        found
    }
}

/// A word such as `GPU3`.
struct RowLabel<'a> {
    gpu: usize,
    /// Any links that are glued to the label.
    glued: Option<Word<'a>>,
}

impl<'a> RowLabel<'a> {
    fn parse(word: Word<'a>) -> Option<Self> {
        let (gpu, rest) = split_numbered(word.text, "GPU")?;
        if !rest.is_empty() && !cell::is_link_labels(rest) {
            return None;
        }
        Some(Self { gpu, glued: word.tail(rest) })
    }
}

/// The last label of `gpu` among the words, with its position.
fn find_label<'a>(words: &[Word<'a>], gpu: usize) -> Option<(usize, RowLabel<'a>)> {
    for (position, &word) in words.iter().enumerate().rev() {
        if let Some(label) = RowLabel::parse(word)
            && label.gpu == gpu
        {
            return Some((position, label));
        }
    }
    None
}
