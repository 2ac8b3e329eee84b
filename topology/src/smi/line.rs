//! Lines and words, free of whatever a terminal, a log or a table drew around them.

use std::borrow::Cow;

use crate::error::Error;
use crate::text::REPLACED_BYTE;

/// Several times what 128 GPUs and 256 NICs take.
const MAX_ROW_BYTES: usize = 32 << 10;
/// A line takes 32 bytes besides its text. A full input has this many if they average 8 bytes.
const MAX_LINES: usize = 1_000_000;
/// As many as fit in [`MAX_ROW_BYTES`].
const MAX_ROW_WORDS: usize = MAX_ROW_BYTES / 2;

/// Stands for each character of a line's prefix, so that columns keep their numbers.
pub(super) const BLANK: char = '\0';

/// The escape character, and what terminals, logs and copying make of it.
const ESCAPE_SPELLINGS: [&str; 11] = [
    "\x1b", "\u{FFFD}", "\u{241B}", "^[", "\\x1b", "\\u001b", "\\033", "\\e", "ESC", "\\ufffd",
    "#033",
];

/// A line that has something on it.
pub(super) struct Line<'a> {
    /// Counted from 1.
    pub number: usize,
    pub text: Cow<'a, str>,
}

impl Line<'_> {
    pub fn error(&self, column: usize, problem: impl Into<String>) -> Error {
        Error::Matrix { line: self.number, column, problem: problem.into() }
    }

    pub fn has_content(&self) -> bool {
        self.text.contains(char::is_alphanumeric)
    }

    pub fn width(&self) -> usize {
        self.text.chars().count()
    }

    pub fn without_prefix(&self) -> &str {
        self.text.trim_start_matches(BLANK)
    }
}

/// The lines around the first row of one matrix.
#[derive(Clone, Copy)]
pub(super) struct Section<'a> {
    /// The lines since the first row of the matrix before. The header is among them.
    pub above: &'a [Line<'a>],
    /// The first row and the lines after it, up to the first row of the next matrix.
    pub body: &'a [Line<'a>],
}

impl<'a> Section<'a> {
    pub fn first_row(self) -> &'a Line<'a> {
        &self.body[0]
    }

    /// The lines that may have the command which printed the matrix, nearest first.
    pub fn command_lines(self) -> impl Iterator<Item = &'a Line<'a>> {
        const MAX_COMMAND_DISTANCE: usize = 3;
        self.above.iter().rev().take(MAX_COMMAND_DISTANCE)
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Word<'a> {
    /// Counted in characters, from 1.
    pub column: usize,
    pub text: &'a str,
}

impl<'a> Word<'a> {
    /// The word that is left when an ASCII head is taken off and `rest` remains, if any does.
    pub fn tail(&self, rest: &'a str) -> Option<Self> {
        if rest.is_empty() {
            return None;
        }
        Some(Self { column: self.column + self.text.len() - rest.len(), text: rest })
    }
}

/// What a comma between two digits means outside quotes. Inside them it is part of a CPU list.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Commas {
    /// The comma is part of a CPU list such as `0-15,32-47`.
    #[default]
    JoinDigits,
    /// The comma separates cells, as in CSV.
    Separate,
}

/// Splits a text into the lines that have a letter or a digit.
pub(super) fn split(text: &str) -> Result<Vec<Line<'_>>, Error> {
    let mut lines = Vec::new();
    for (text, number) in text.lines().zip(1..) {
        // A matrix inside a quoted string has `\n` spelt out.
        for piece in text.split("\\n") {
            let line = Line { number, text: plain(piece) };
            if !line.has_content() {
                continue;
            }
            if lines.len() == MAX_LINES {
                let problem = format!(
                    "there are over {MAX_LINES} lines, which is the limit; pass only the matrix"
                );
                return Err(line.error(1, problem));
            }
            lines.push(line);
        }
    }
    Ok(lines)
}

/// Removes escape codes, and makes a space of each byte that was not UTF-8. Cells are ASCII, so
/// such a byte is in prose or between cells, as a code page's no-break space is.
fn plain(line: &str) -> Cow<'_, str> {
    if !line.contains(['[', '\\', '#', REPLACED_BYTE]) {
        return Cow::Borrowed(line);
    }
    let plain = without_colour_codes(line)
        .replace("\\t", "\t")
        .replace("#011", "\t")
        .replace("\\r", "")
        .replace("\\_", "_")
        .replace(REPLACED_BYTE, " ");
    Cow::Owned(plain)
}

/// Removes codes such as `ESC[4m`, whichever way their escape character was mangled or lost.
fn without_colour_codes(line: &str) -> String {
    let mut plain = String::with_capacity(line.len());
    let mut rest = line;
    while let Some((before, after_bracket)) = rest.split_once('[') {
        plain.push_str(before);
        let after_parameters =
            after_bracket.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        let has_parameters = after_parameters.len() < after_bracket.len();
        if let Some(after_code) = after_parameters.strip_prefix(['m', 'K'])
            && (has_parameters || plain.ends_with('\x1b'))
        {
            if let Some(escape) = ESCAPE_SPELLINGS.iter().find(|escape| plain.ends_with(*escape)) {
                plain.truncate(plain.len() - escape.len());
            }
            rest = after_code;
        } else {
            plain.push('[');
            rest = after_bracket;
        }
    }
    plain.push_str(rest);
    plain
}

/// Splits a line into words at spaces, punctuation and the rules of a table.
pub(super) fn words(line: &str, commas: Commas) -> impl Iterator<Item = Word<'_>> {
    let mut chars = line.char_indices().zip(1..);
    let mut in_quotes = false;
    std::iter::from_fn(move || {
        let mut word: Option<Word> = None;
        let mut word_start = 0;
        for ((offset, c), column) in chars.by_ref() {
            if c == '"' {
                in_quotes = !in_quotes;
            }
            let is_in_word = if c == ',' {
                (in_quotes || commas == Commas::JoinDigits) && is_between_digits(line, offset)
            } else {
                !is_separator(c)
            };
            match &mut word {
                // Until its end is found, a word runs to the end of the line.
                None if is_in_word => {
                    word_start = offset;
                    word = Some(Word { column, text: &line[offset..] });
                }
                Some(word) if !is_in_word => {
                    word.text = &line[word_start..offset];
                    break;
                }
                _ => {}
            }
        }
        word
    })
}

fn is_separator(c: char) -> bool {
    let is_box_drawing = matches!(c, '\u{2500}'..='\u{257F}');
    is_box_drawing || c.is_whitespace() || c.is_control() || "|;:\"'`*+#[]<>(){}\\".contains(c)
}

/// Whether the one-byte character at `offset` has a digit on each side.
fn is_between_digits(line: &str, offset: usize) -> bool {
    ends_with_digit(&line[..offset]) && starts_with_digit(&line[offset + 1..])
}

pub(super) fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

pub(super) fn ends_with_digit(text: &str) -> bool {
    text.ends_with(|c: char| c.is_ascii_digit())
}

/// The rest of `text` after `prefix`, in any case.
pub(super) fn strip_prefix_any_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// Splits `GPU12…` into 12 and the rest, given the prefix `GPU`.
pub(super) fn split_numbered<'a>(text: &'a str, prefix: &str) -> Option<(usize, &'a str)> {
    let after_prefix = strip_prefix_any_case(text, prefix)?;
    let rest = after_prefix.trim_start_matches(|c: char| c.is_ascii_digit());
    let digits = &after_prefix[..after_prefix.len() - rest.len()];
    Some((digits.parse().ok()?, rest))
}

/// Joins the pieces of a line that wrapped. A terminal cuts at its width, even inside a word; an
/// editor or a mail program breaks at a space and drops it.
pub(super) fn join_wrapped(
    pieces: &[&Line],
    terminal_width: Option<usize>,
) -> Result<String, Error> {
    let mut text = String::new();
    for (index, piece) in pieces.iter().enumerate() {
        // The first piece keeps its blanked prefix, so that its columns keep their numbers.
        text.push_str(if index == 0 { &piece.text } else { piece.without_prefix() });
        if terminal_width != Some(piece.width()) {
            text.push(' ');
        }
        check_row_length(&text, pieces[0])?;
    }
    Ok(text)
}

/// The words of a row that stands on one line.
pub(super) fn row_words<'a>(line: &'a Line, commas: Commas) -> Result<Vec<Word<'a>>, Error> {
    // Counting words, not bytes, leaves room for a prefix or padding of any length.
    let words: Vec<Word> = words(&line.text, commas).take(MAX_ROW_WORDS + 1).collect();
    if words.len() > MAX_ROW_WORDS {
        let problem = format!("a row may have at most {MAX_ROW_WORDS} words; paste it unedited");
        return Err(line.error(1, problem));
    }
    Ok(words)
}

fn check_row_length(text: &str, first_line: &Line) -> Result<(), Error> {
    if text.len() > MAX_ROW_BYTES {
        let limit_kib = MAX_ROW_BYTES >> 10;
        let problem =
            format!("a row or header may have at most {limit_kib} KiB; paste it unedited");
        return Err(first_line.error(1, problem));
    }
    Ok(())
}
