//! Blanks what a launcher or a log put before each line, such as `[rank0]:` or a time.
//!
//! The prefix is what the first row has in common with the line above it. Its numbers may change
//! from line to line, and so may the spaces that pad them.

use super::line::{BLANK, Line, starts_with_digit};
use super::row;

const MAX_PREFIX_BYTES: usize = 1024;

/// The symbol that stands for any number.
const ANY_NUMBER: char = '0';

pub(super) fn blank(lines: &mut Vec<Line>) {
    let Some(prefix) = Prefix::find(lines) else { return };
    for line in lines.iter_mut() {
        if let Some(end) = prefix.end_in(&line.text) {
            let (prefix_text, rest) = line.text.split_at(end);
            line.text = prefix_text.chars().map(|_| BLANK).chain(rest.chars()).collect();
        }
    }
    lines.retain(Line::has_content);
}

struct Prefix {
    symbols: Vec<char>,
    /// How many spaces follow the symbols in the first row.
    padding: usize,
}

impl Prefix {
    fn find(lines: &[Line]) -> Option<Self> {
        let first_row_index = lines.iter().position(row::is_first)?;
        let line_above = &lines[first_row_index.checked_sub(1)?].text;
        let first_row = &lines[first_row_index].text;
        let label_start = first_row.to_ascii_uppercase().rfind("GPU0")?;
        if label_start > MAX_PREFIX_BYTES {
            return None;
        }
        let before_label = &first_row[..label_start];

        let mut common = Vec::new();
        for (own, above) in tokens(before_label).zip(tokens(line_above)) {
            if own.symbol != above.symbol {
                break;
            }
            common.push(own);
        }
        // A quote at the end opens the first cell, and is no part of the prefix.
        let last = common.iter().rposition(|token| token.symbol != '"')?;
        let after_prefix = &before_label[common[last].end..];
        Some(Self {
            symbols: common[..=last].iter().map(|token| token.symbol).collect(),
            padding: after_prefix.chars().take_while(|c| c.is_whitespace()).count(),
        })
    }

    /// The byte offset at which the prefix and its padding end, if the line has the prefix.
    fn end_in(&self, line: &str) -> Option<usize> {
        let mut tokens = tokens(line);
        let mut end = 0;
        for &symbol in &self.symbols {
            let token = tokens.next()?;
            if token.symbol != symbol {
                return None;
            }
            end = token.end;
        }
        let padding = line[end..].bytes().take(self.padding).take_while(u8::is_ascii_whitespace);
        Some(end + padding.count())
    }
}

/// A whole number, or any other character but a space.
struct Token {
    /// The character, or [`ANY_NUMBER`].
    symbol: char,
    /// The byte offset just after the token.
    end: usize,
}

fn tokens(text: &str) -> impl Iterator<Item = Token> {
    text.char_indices().filter_map(|(offset, c)| {
        let end = offset + c.len_utf8();
        match c {
            '0'..='9' if starts_with_digit(&text[end..]) => None,
            '0'..='9' => Some(Token { symbol: ANY_NUMBER, end }),
            _ if c.is_whitespace() => None,
            _ => Some(Token { symbol: c, end }),
        }
    })
}
