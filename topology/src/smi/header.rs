//! The header: which columns a matrix has.

use super::line::{self, Commas, Line, Section, split_numbered, strip_prefix_any_case};
use crate::device::{MAX_NICS, is_identifier};
use crate::error::Error;
use crate::graph::MAX_GPUS;

/// The most lines that a header may wrap over.
const MAX_HEADER_LINES: usize = 64;

/// The title of a column that is not a GPU's or a NIC's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Title {
    CpuAffinity,
    NumaAffinity,
    GpuNumaId,
}

impl Title {
    const ALL: [Self; 3] = [Self::CpuAffinity, Self::NumaAffinity, Self::GpuNumaId];

    fn in_lower_case(self) -> &'static str {
        match self {
            Self::CpuAffinity => "cpu affinity",
            Self::NumaAffinity => "numa affinity",
            Self::GpuNumaId => "gpu numa id",
        }
    }

    /// The rest of `text` after this title, whatever became of the title's spaces.
    fn strip_from(self, text: &str) -> Option<&str> {
        let mut rest = text;
        for letter in self.in_lower_case().chars().filter(|&c| c != ' ') {
            let unpadded = rest.trim_start_matches([' ', '_']);
            rest = unpadded.strip_prefix([letter, letter.to_ascii_uppercase()])?;
        }
        Some(rest)
    }
}

#[derive(Debug, Default)]
pub(super) struct Header {
    pub gpu_count: usize,
    pub nics: Vec<String>,
    /// The columns that someone moved in front of the row labels.
    pub leading_titles: Vec<Title>,
    /// The columns after the links.
    pub trailing_titles: Vec<Title>,
    pub commas: Commas,
}

impl Header {
    /// Reads the header from the lines above a matrix's first row.
    pub fn find(section: Section) -> Result<Self, Error> {
        let nearby = &section.above[section.above.len().saturating_sub(MAX_HEADER_LINES)..];
        for (index, line) in nearby.iter().enumerate().rev() {
            if let Some(column) = gpu0_column(line) {
                return Self::read(&nearby[index..], column);
            }
        }
        let problem = "the matrix has no header; paste the line `GPU0 GPU1 …` above it too";
        Err(section.first_row().error(1, problem))
    }

    /// Reads a header that may wrap over several lines, the first of which has `GPU0`.
    fn read(lines: &[Line], gpu0_column: usize) -> Result<Self, Error> {
        let first_line = &lines[0];
        // Take the first line's width for a terminal's. Names and titles are told apart by their
        // spelling, so gluing two of them is safer than splitting one.
        let pieces: Vec<&Line> = lines.iter().collect();
        let text = line::join_wrapped(&pieces, Some(first_line.width()))?;

        let mut before_gpu0 = String::new();
        let mut columns = String::new();
        for word in line::words(&text, Commas::Separate) {
            let part = if word.column < gpu0_column { &mut before_gpu0 } else { &mut columns };
            part.push_str(word.text);
            part.push(' ');
        }

        let mut header = Self {
            leading_titles: titles_in(&before_gpu0),
            commas: meaning_of_commas(first_line, gpu0_column),
            ..Self::default()
        };
        header.read_columns(&columns).map_err(|problem| first_line.error(gpu0_column, problem))?;
        Ok(header)
    }

    fn read_columns(&mut self, mut text: &str) -> Result<(), String> {
        while !text.is_empty() {
            text = self.read_column(text)?.trim_start();
            if self.gpu_count > MAX_GPUS || self.nics.len() > MAX_NICS {
                return Err(format!("a node may have at most {MAX_GPUS} GPUs and {MAX_NICS} NICs"));
            }
        }
        Ok(())
    }

    /// Reads the column that `text` starts with, and returns the rest.
    fn read_column<'a>(&mut self, text: &'a str) -> Result<&'a str, String> {
        if let Some((title, rest)) = split_title(text) {
            if self.trailing_titles.contains(&title) {
                return Err("the header names a column twice; paste one matrix".into());
            }
            self.trailing_titles.push(title);
            return Ok(rest);
        }
        if let Some((index, rest)) = split_numbered(text, "GPU") {
            if index != self.gpu_count || !self.nics.is_empty() {
                return Err(format!(
                    "the header has GPU{index} out of order after GPU{}; paste it unedited",
                    self.gpu_count.saturating_sub(1)
                ));
            }
            self.gpu_count += 1;
            return Ok(rest);
        }
        let (name, rest) = split_nic_name(text);
        let is_nic = self.trailing_titles.is_empty()
            && is_identifier(&name)
            && name.starts_with(char::is_alphabetic);
        // Anything else is a log's own text, after the header.
        if is_nic {
            self.nics.push(name);
        }
        Ok(rest)
    }
}

/// Whether a line looks like the header of a matrix, judged without any row below it.
pub(super) fn is_header(line: &Line) -> bool {
    let upper = line.text.to_ascii_uppercase();
    // A host list such as `Nodes=gpu0,gpu1` is not a header.
    gpu0_column(line).is_some()
        && (upper.contains("GPU1") || upper.contains("AFFINITY"))
        && !upper.contains("NODES")
}

/// Where `GPU0` stands. The last one counts, since a host in a prefix can be called `gpu0`.
fn gpu0_column(line: &Line) -> Option<usize> {
    let is_gpu0 = |word: &line::Word| matches!(split_numbered(word.text, "GPU"), Some((0, _)));
    let last = line::words(&line.text, Commas::Separate).filter(is_gpu0).last()?;
    Some(last.column)
}

/// Whether the matrix is CSV. Where a space follows each comma between cells, those commas cannot
/// be mistaken for the ones in a CPU list, and it need not count as CSV.
fn meaning_of_commas(header_line: &Line, gpu0_column: usize) -> Commas {
    let mut from_first_comma = header_line.text.chars().skip(gpu0_column).skip_while(|&c| c != ',');
    match from_first_comma.nth(1) {
        None | Some(' ') => Commas::JoinDigits,
        Some(_) => Commas::Separate,
    }
}

/// The titles that occur in `text`, in order.
fn titles_in(text: &str) -> Vec<Title> {
    let text = text.to_ascii_lowercase();
    let position = |title: &Title| text.find(title.in_lower_case());
    let mut titles: Vec<Title> =
        Title::ALL.into_iter().filter(|title| position(title).is_some()).collect();
    titles.sort_by_key(position);
    titles
}

/// Splits off the title that `text` starts with.
fn split_title(text: &str) -> Option<(Title, &str)> {
    Title::ALL.into_iter().find_map(|title| Some((title, title.strip_from(text)?)))
}

/// Splits off one NIC's name, which may be glued to the next column's.
fn split_nic_name(text: &str) -> (String, &str) {
    if let Some((number, rest)) = split_numbered(text, "NIC") {
        return (format!("NIC{number}"), rest);
    }
    let word_end = text.find(' ').unwrap_or(text.len());
    for (offset, _) in text[..word_end].char_indices() {
        let (name, rest) = text.split_at(offset);
        if line::ends_with_digit(name)
            && (strip_prefix_any_case(rest, "mlx").is_some() || split_title(rest).is_some())
        {
            return (name.to_owned(), rest);
        }
    }
    (text[..word_end].to_owned(), &text[word_end..])
}
