//! Lines and words, free of whatever a terminal, a log or a table drew around them.

use std::borrow::Cow;

use crate::error::Error;
use crate::text::REPLACED_BYTE;

/// Several times what 128 GPUs and 256 NICs take.
const MAX_ROW_BYTES: usize = 32 << 10;

/// Stands where a prefix stood, so that columns keep their numbers.
pub(super) const BLANK: char = '\0';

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
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Word<'a> {
    /// Counted in characters, from 1.
    pub column: usize,
    pub text: &'a str,
}

pub(super) fn split(text: &str) -> Vec<Line<'_>> {
    let lines = text.lines().zip(1..).flat_map(|(line, number)| {
        // A matrix inside a quoted string has `\n` spelt out.
        line.split("\\n").map(move |text| Line { number, text: plain(text) })
    });
    lines.filter(Line::has_content).collect()
}

/// Removes escape codes, and makes a space of each byte that was not UTF-8. Cells are ASCII, so
/// such a byte is in prose or between cells, as a code page's no-break space is.
fn plain(line: &str) -> Cow<'_, str> {
    let line = without_escapes(line);
    if line.contains(REPLACED_BYTE) { line.replace(REPLACED_BYTE, " ").into() } else { line }
}

/// Removes colour and underline codes, whichever way their escape character was mangled.
fn without_escapes(line: &str) -> Cow<'_, str> {
    const ESCAPES: [&str; 11] = [
        "\x1b", "\u{FFFD}", "\u{241B}", "^[", "\\x1b", "\\u001b", "\\033", "\\e", "ESC", "\\ufffd",
        "#033",
    ];
    if !line.contains(['[', '\\', '#']) {
        return Cow::Borrowed(line);
    }
    let mut plain = String::with_capacity(line.len());
    let mut rest = line;
    while let Some((before, after)) = rest.split_once('[') {
        plain.push_str(before);
        let parameters = after.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        match parameters.strip_prefix(['m', 'K']) {
            Some(tail) if parameters.len() < after.len() || plain.ends_with('\x1b') => {
                let escape = ESCAPES.iter().find(|escape| plain.ends_with(*escape));
                plain.truncate(plain.len() - escape.map_or(0, |escape| escape.len()));
                rest = tail;
            }
            _ => {
                plain.push('[');
                rest = after;
            }
        }
    }
    plain.push_str(rest);
    Cow::Owned(
        plain.replace("\\t", "\t").replace("#011", "\t").replace("\\r", "").replace("\\_", "_"),
    )
}

/// Splits a line into words. A comma between digits is part of a CPU list, unless the text is
/// `comma_separated` and the comma is outside quotes.
pub(super) fn words(line: &str, comma_separated: bool) -> impl Iterator<Item = Word<'_>> {
    let mut chars = line.char_indices().zip(1..);
    let mut quoted = false;
    std::iter::from_fn(move || {
        let mut start: Option<(usize, usize)> = None;
        let mut end = line.len();
        for ((at, c), column) in chars.by_ref() {
            quoted ^= c == '"';
            let is_digit = |c: char| c.is_ascii_digit();
            let inside_word = match c {
                ',' => {
                    (quoted || !comma_separated)
                        && line[..at].ends_with(is_digit)
                        && line[at + 1..].starts_with(is_digit)
                }
                '\u{2500}'..='\u{257F}' => false,
                _ => !(c.is_whitespace() || c.is_control() || "|;:\"'`*+#[]<>(){}\\".contains(c)),
            };
            if inside_word {
                start.get_or_insert((at, column));
            } else if start.is_some() {
                end = at;
                break;
            }
        }
        start.map(|(at, column)| Word { column, text: &line[at..end] })
    })
}

/// The rest of `text` after `prefix`, in any case.
pub(super) fn after<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// Splits `GPU12…` into 12 and the rest, given the prefix `GPU`.
pub(super) fn numbered<'a>(text: &'a str, prefix: &str) -> Option<(usize, &'a str)> {
    let digits = after(text, prefix)?;
    let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
    Some((digits[..digits.len() - rest.len()].parse().ok()?, rest))
}

/// Joins a line that wrapped. A terminal cuts at one width, even inside a word; an editor or a
/// mail program breaks at a space and drops it.
pub(super) fn unwrap(pieces: &[&Line], cut_width: Option<usize>) -> Result<String, Error> {
    let mut text = String::new();
    for piece in pieces {
        text.push_str(if text.is_empty() {
            &piece.text
        } else {
            piece.text.trim_start_matches(BLANK)
        });
        if cut_width != Some(piece.width()) {
            text.push(' ');
        }
    }
    if text.len() > MAX_ROW_BYTES {
        return Err(pieces[0]
            .error(1, format!("a row or header may have at most {} KiB", MAX_ROW_BYTES >> 10)));
    }
    Ok(text)
}

impl<'a> Word<'a> {
    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    /// The word that is left when an ASCII head is taken off and `rest` remains.
    pub fn tail(&self, rest: &'a str) -> Self {
        Self { column: self.column + self.text.len() - rest.len(), text: rest }
    }
}
