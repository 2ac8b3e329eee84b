//! Turns bytes, however an editor or a terminal saved them, into plain lines.

use crate::error::Error;

/// The largest input that any reader takes.
pub const MAX_INPUT_BYTES: usize = 8 << 20;

pub(crate) fn decode(input: &[u8]) -> Result<String, Error> {
    if input.len() > MAX_INPUT_BYTES {
        return Err(Error::TooLarge);
    }
    Ok(plain_text(input))
}

/// Decodes UTF-8, UTF-16 or a Western code page; drops invisible characters; ends lines with `\n`.
pub fn plain_text(input: &[u8]) -> String {
    let text = match input {
        [0xFF, 0xFE, ..] | [1..=255, 0, ..] => utf16(input, u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=255, ..] => utf16(input, u16::from_be_bytes),
        _ => utf8_or_latin1(input),
    };
    text.replace("\r\n", "\n").chars().filter_map(plain_char).collect()
}

fn utf16(input: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units: Vec<u16> = input.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units)
}

fn utf8_or_latin1(input: &[u8]) -> String {
    let mut text = String::with_capacity(input.len());
    for chunk in input.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(char::from));
    }
    text
}

fn plain_char(c: char) -> Option<char> {
    match c {
        '\u{FEFF}' | '\u{200B}'..='\u{200F}' | '\u{2060}' | '\u{AD}' | '\u{1A}' | '\0' => None,
        '\r' | '\u{2028}' | '\u{2029}' => Some('\n'),
        '\u{2010}'..='\u{2013}' | '\u{2212}' => Some('-'),
        '\u{201C}' | '\u{201D}' => Some('"'),
        '\u{2018}' | '\u{2019}' => Some('\''),
        '\t' | '\n' => Some(c),
        _ if c.is_whitespace() => Some(' '),
        _ => Some(c),
    }
}
