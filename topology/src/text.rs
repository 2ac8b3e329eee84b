//! Turns bytes, however an editor or a terminal saved them, into plain lines.

use std::borrow::Cow;

use crate::error::Error;
use crate::limits::MAX_INPUT_BYTES;

/// Stands in decoded text for a byte that was not UTF-8, such as a letter of a Western code page.
pub const REPLACED_BYTE: char = char::REPLACEMENT_CHARACTER;

/// The end of a message about a [`REPLACED_BYTE`] that would change the result.
pub const NOT_UTF8: &str = "has a byte that is not UTF-8; save the file as UTF-8";

/// Decoded input.
pub(crate) struct Text {
    content: String,
    /// Whether decoding replaced a byte. Valid input may hold the replacement character too.
    has_replaced_bytes: bool,
}

impl Text {
    /// Decodes input of at most [`MAX_INPUT_BYTES`], as [`plain_text`] does.
    pub fn decode(input: &[u8]) -> Result<Self, Error> {
        if input.len() > MAX_INPUT_BYTES {
            return Err(Error::TooLarge);
        }
        match as_plain_ascii(input) {
            Some(text) => Ok(Self { content: text.to_owned(), has_replaced_bytes: false }),
            None => Ok(Self::decode_any_size(input)),
        }
    }

    fn decode_any_size(input: &[u8]) -> Self {
        let (decoded, _encoding, has_replaced_bytes) = encoding_rs::UTF_8.decode(input);
        Self { content: normalise(&decoded), has_replaced_bytes }
    }

    pub fn as_str(&self) -> &str {
        &self.content
    }

    /// Refuses a replaced byte outside a `#` comment, where it would be part of a name or a value.
    pub fn check_outside_comments(&self) -> Result<(), Error> {
        if !self.has_replaced_bytes {
            return Ok(());
        }
        for (line, number) in self.content.lines().zip(1..) {
            if without_comment(line).contains(REPLACED_BYTE) {
                return Err(Error::invalid(format!("line {number}"), format!("it {NOT_UTF8}")));
            }
        }
        Ok(())
    }
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, and normalises the text: invisible characters
/// are dropped, typographic ones become ASCII, and lines end with `\n`. ASCII that is
/// already plain is not copied, since a trace can take half of a machine's memory.
pub fn plain_text(input: &[u8]) -> Cow<'_, str> {
    match as_plain_ascii(input) {
        Some(text) => Cow::Borrowed(text),
        None => Cow::Owned(Text::decode_any_size(input).content),
    }
}

/// The input, if it is ASCII that [`normalise`] would not change. A search for each of the few
/// characters that it changes is much faster than a look at every character.
fn as_plain_ascii(input: &[u8]) -> Option<&str> {
    let text = str::from_utf8(input).ok()?;
    let mut changed = ('\0'..='\x7F').filter(|&c| is_invisible(c) || plain_char(c) != c);
    let is_plain = text.is_ascii() && !changed.any(|c| text.contains(c));
    is_plain.then_some(text)
}

fn normalise(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut previous = '\n';
    for c in text.chars().filter(|&c| !is_invisible(c)) {
        let ends_crlf = previous == '\r' && c == '\n';
        if !ends_crlf {
            plain.push(plain_char(c));
        }
        previous = c;
    }
    plain
}

/// Byte order marks, zero-width characters, the soft hyphen, DOS's end of file, and NUL.
fn is_invisible(c: char) -> bool {
    matches!(c, '\u{FEFF}' | '\u{200B}'..='\u{200F}' | '\u{2060}' | '\u{AD}' | '\u{1A}' | '\0')
}

fn plain_char(c: char) -> char {
    match c {
        '\r' | '\u{2028}' | '\u{2029}' => '\n',
        '\u{2010}'..='\u{2013}' | '\u{2212}' => '-',
        '\u{201C}' | '\u{201D}' => '"',
        '\u{2018}' | '\u{2019}' => '\'',
        '\t' | '\n' => c,
        _ if c.is_whitespace() => ' ',
        _ => c,
    }
}

/// The line up to a `#` that starts a word outside quotes.
fn without_comment(line: &str) -> &str {
    let mut open_quote = None;
    let mut previous = ' ';
    for (offset, c) in line.char_indices() {
        match (open_quote, c) {
            (None, '#') if previous.is_whitespace() => return &line[..offset],
            (None, '"' | '\'') if !previous.is_alphanumeric() => open_quote = Some(c),
            (Some(quote), _) if c == quote => open_quote = None,
            _ => {}
        }
        previous = c;
    }
    line
}
