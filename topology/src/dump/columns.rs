//! Lines up rows of text in columns.

const COLUMN_GAP: usize = 2;

/// Lines up the columns of rows of equal length. Empty columns are left out.
pub fn aligned(rows: &[Vec<String>]) -> String {
    aligned_and_coloured(rows, |_, _| None)
}

/// Like [`aligned`]. `colour_of` gives the terminal colour, of 256, for a row and a column.
pub(super) fn aligned_and_coloured(
    rows: &[Vec<String>],
    colour_of: impl Fn(usize, usize) -> Option<u8>,
) -> String {
    let mut widths = vec![0; rows.first().map_or(0, Vec::len)];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }

    let mut text = String::new();
    for (row_index, row) in rows.iter().enumerate() {
        // Spaces are written only before a cell, so that no line ends with any.
        let mut pending_spaces = 0;
        for (column, cell) in row.iter().enumerate() {
            if widths[column] == 0 {
                continue;
            }
            if !cell.is_empty() {
                text.extend(std::iter::repeat_n(' ', pending_spaces));
                pending_spaces = 0;
                match colour_of(row_index, column) {
                    Some(colour) => text += &format!("\x1b[38;5;{colour}m{cell}\x1b[0m"),
                    None => text += cell,
                }
            }
            pending_spaces += widths[column] - cell.chars().count() + COLUMN_GAP;
        }
        text.push('\n');
    }
    text
}
