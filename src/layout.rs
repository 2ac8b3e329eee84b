//! Fits tables to the terminal's width.
//!
//! Only a terminal gets these layouts. In a pipe each row stays on one line, for `grep` and `awk`.
//! The first row of a table has its headings.

use console::Term;
use textwrap::{Options, WordSplitter};
use tightknit_topology::shared::aligned;

/// The spaces between two columns, as [`aligned`] writes them.
const COLUMN_GAP: usize = 2;
/// Marks a line that continues the row above it.
const INDENT: &str = "    ";

/// The width of standard output in columns, or `usize::MAX` if it is no terminal.
pub fn output_width() -> usize {
    Term::stdout().size_checked().map_or(usize::MAX, |(_, columns)| columns.into())
}

/// Lays out a list of things. The columns that do not fit go below their row, each with its heading.
pub fn list(rows: &[Vec<String>], width: usize) -> String {
    let widths = column_widths(rows);
    let fitting = columns_that_fit(&widths, width).max(1);
    if fitting >= widths.len() {
        return aligned(rows);
    }
    let starts: Vec<Vec<String>> = rows.iter().map(|row| row[..fitting].to_vec()).collect();
    let options = wrapping(width).initial_indent(INDENT).subsequent_indent(INDENT);
    let mut text = String::new();
    for (index, line) in aligned(&starts).lines().enumerate() {
        text += &format!("{line}\n");
        if index == 0 {
            continue;
        }
        let room = width.saturating_sub(INDENT.len());
        for group in labelled_cells(&rows[0][fitting..], &rows[index][fitting..], room) {
            text += &format!("{}\n", textwrap::fill(&group, &options));
        }
    }
    text
}

/// The cells that are not empty, as in `MODEL A100  NOTE a new fan`. Cells share a line only if
/// they fit into `width` whole.
fn labelled_cells(headings: &[String], cells: &[String], width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for (heading, cell) in headings.iter().zip(cells).filter(|(_, cell)| !cell.is_empty()) {
        let labelled = format!("{heading} {cell}");
        let fits_after =
            |line: &String| line.chars().count() + COLUMN_GAP + labelled.chars().count() <= width;
        match lines.last_mut() {
            Some(line) if fits_after(line) => *line += &format!("  {labelled}"),
            _ => lines.push(labelled),
        }
    }
    lines
}

/// Lays out figures that are compared down their columns. The columns that do not fit go into
/// further tables, each of which repeats the first column.
pub fn comparison(rows: &[Vec<String>], width: usize) -> String {
    let widths = column_widths(rows);
    let mut tables = Vec::new();
    let mut start = 1;
    while start < widths.len() {
        let room = width.saturating_sub(widths[0] + COLUMN_GAP);
        let end = start + columns_that_fit(&widths[start..], room).max(1);
        let part: Vec<_> = rows.iter().map(|row| [&row[..1], &row[start..end]].concat()).collect();
        tables.push(aligned(&part));
        start = end;
    }
    tables.join("\n")
}

/// Lays out rows of a heading and a value. A long value is wrapped within its own column.
pub fn pairs(rows: &[Vec<String>], width: usize) -> String {
    let heading_width = column_widths(rows).first().copied().unwrap_or(0);
    let room = width.saturating_sub(heading_width + COLUMN_GAP);
    let mut wrapped = Vec::new();
    for row in rows {
        let mut heading = row[0].clone();
        for line in textwrap::wrap(&row[1], wrapping(room)) {
            wrapped.push(vec![std::mem::take(&mut heading), line.into_owned()]);
        }
    }
    aligned(&wrapped)
}

/// Wraps a sentence at its spaces.
pub fn sentence(text: &str, width: usize) -> String {
    textwrap::fill(text, wrapping(width))
}

/// Names and paths stay whole, so that they can be copied.
fn wrapping(width: usize) -> Options<'static> {
    Options::new(width).break_words(false).word_splitter(WordSplitter::NoHyphenation)
}

fn column_widths(rows: &[Vec<String>]) -> Vec<usize> {
    let column_count = rows.first().map_or(0, Vec::len);
    let width_of = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    (0..column_count).map(|column| width_of(column).unwrap_or(0)).collect()
}

/// How many of the first columns fit. An empty column takes no room.
fn columns_that_fit(widths: &[usize], width: usize) -> usize {
    let mut used = 0;
    for (column, &column_width) in widths.iter().enumerate() {
        if column_width == 0 {
            continue;
        }
        if used + column_width > width {
            return column;
        }
        used += column_width + COLUMN_GAP;
    }
    widths.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(lines: &[&str]) -> Vec<Vec<String>> {
        lines.iter().map(|line| line.split('|').map(String::from).collect()).collect()
    }

    #[test]
    fn the_columns_of_a_list_that_do_not_fit_go_below_their_row() {
        let table = rows(&["NODE|STATE|MODEL|NOTE", "n0|open||", "n1|cordoned|A100|a new fan"]);
        let expected =
            "NODE  STATE\nn0    open\nn1    cordoned\n    MODEL A100\n    NOTE a new fan\n";
        assert_eq!(list(&table, 20), expected);
        assert_eq!(list(&table, usize::MAX), aligned(&table));
    }

    #[test]
    fn a_wide_comparison_becomes_several_tables() {
        let table = rows(&["Rule|Wait|Cost|Use", "ours|1|2|3"]);
        assert_eq!(
            comparison(&table, 16),
            "Rule  Wait  Cost\nours  1     2\n\nRule  Use\nours  3\n"
        );
        assert_eq!(comparison(&table, usize::MAX), aligned(&table));
    }

    #[test]
    fn a_long_value_wraps_within_its_column_and_keeps_names_whole() {
        let table = rows(&["Reason|node gpu-node-01 is lost", "Code|75"]);
        assert_eq!(
            pairs(&table, 17),
            "Reason  node\n        gpu-node-01\n        is lost\nCode    75\n"
        );
        assert_eq!(pairs(&table, usize::MAX), aligned(&table));
    }
}
