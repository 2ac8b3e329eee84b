//! Slurm's host lists, such as `rack[1-2]-n[001-016,020],login`.
//!
//! A *list* has *patterns*, separated by commas or spaces. A pattern is a row of *pieces*, such as
//! `rack[1-2]` and `-n[001-016,020]`.

use std::collections::HashSet;

use crate::error::excerpt;

pub(super) const MAX_NAMES: u64 = 500_000;
const MAX_EXPANDED_BYTES: u64 = 32 << 20;
/// The longest DNS name.
const MAX_NAME_BYTES: usize = 253;

/// Text, then the numbers that follow it, if any.
struct Piece<'a> {
    text: &'a str,
    ranges: Vec<NumberRange>,
}

struct NumberRange {
    first: u32,
    last: u32,
    /// The digits that `first` is written with, leading zeros included. Numbers are padded to it.
    width: usize,
}

impl<'a> Piece<'a> {
    fn parse(piece: &'a str) -> Option<Self> {
        let Some((text, bracketed)) = piece.split_once('[') else {
            return Some(Self { text: piece, ranges: Vec::new() });
        };
        let ranges = bracketed.strip_suffix(']')?.split(',').map(NumberRange::parse);
        Some(Self { text, ranges: ranges.collect::<Option<_>>()? })
    }

    /// The length of [`Self::expand`].
    fn count(&self) -> u64 {
        let numbers = self.ranges.iter().map(|range| u64::from(range.last - range.first) + 1);
        numbers.sum::<u64>().max(1)
    }

    /// The digits of the piece's longest number.
    fn most_digits(&self) -> usize {
        let digits = |range: &NumberRange| range.width.max(range.last.to_string().len());
        self.ranges.iter().map(digits).max().unwrap_or(0)
    }

    fn expand(&self) -> Vec<String> {
        if self.ranges.is_empty() {
            return vec![self.text.to_owned()];
        }
        let mut expansions = Vec::new();
        for &NumberRange { first, last, width } in &self.ranges {
            for number in first..=last {
                expansions.push(format!("{}{number:0width$}", self.text));
            }
        }
        expansions
    }
}

impl NumberRange {
    /// Reads `020` or `001-016`.
    fn parse(range: &str) -> Option<Self> {
        if range.contains('+') {
            return None;
        }
        let (first_digits, last_digits) = range.split_once('-').unwrap_or((range, range));
        let first = first_digits.trim().parse().ok()?;
        let last = last_digits.trim().parse().ok()?;
        if first > last {
            return None;
        }
        Some(Self { first, last, width: first_digits.trim().len() })
    }
}

/// Limits what all the lists of one file may expand to.
#[derive(Default)]
pub(super) struct ExpansionBudget {
    names_used: u64,
    bytes_used: u64,
}

impl ExpansionBudget {
    /// Checks a list and counts its names, without making them.
    pub fn charge(&mut self, list: &str) -> Result<(), String> {
        for pattern in patterns(list) {
            check_before_parsing(pattern)?;
            let mut names = 1u64;
            // The pattern's longest name, with zeros for its numbers.
            let mut longest = String::new();
            for piece in pieces(pattern)? {
                names = names.saturating_mul(piece.count());
                longest += piece.text;
                longest += &"0".repeat(piece.most_digits());
            }
            check_name(&longest).map_err(|_| bad_name(pattern))?;

            let bytes = names.saturating_mul(longest.len() as u64);
            self.names_used = self.names_used.saturating_add(names);
            self.bytes_used = self.bytes_used.saturating_add(bytes);
            if self.names_used > MAX_NAMES || self.bytes_used > MAX_EXPANDED_BYTES {
                return Err(too_many_names(pattern));
            }
        }
        Ok(())
    }
}

/// Refuses a pattern with too many pieces or ranges to be held. Each piece adds a character to the
/// names, and each range adds a name.
fn check_before_parsing(pattern: &str) -> Result<(), String> {
    if pattern.matches(']').nth(MAX_NAME_BYTES).is_some() {
        return Err(bad_name(pattern));
    }
    if pattern.matches(',').nth(MAX_NAMES as usize).is_some() {
        return Err(too_many_names(pattern));
    }
    Ok(())
}

fn too_many_names(pattern: &str) -> String {
    format!(
        "with `{}` there are over {MAX_NAMES} names or {} MiB of them, which is the limit; \
         narrow the ranges",
        excerpt(pattern),
        MAX_EXPANDED_BYTES >> 20
    )
}

pub(super) fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_allowed) {
        return Err(bad_name(name));
    }
    Ok(())
}

fn bad_name(name: &str) -> String {
    format!(
        "`{}` is not a name; use 1 to {MAX_NAME_BYTES} letters, digits, `-`, `_` or `.`",
        excerpt(name)
    )
}

/// The names in one list.
pub fn host_names(list: &str) -> Result<Vec<String>, String> {
    ExpansionBudget::default().charge(list)?;
    let names = expand(&[list.to_owned()]);
    if names.is_empty() {
        return Err(bad_name(list));
    }
    Ok(names)
}

/// The names of lists that an [`ExpansionBudget`] has passed, in order and each once.
pub(super) fn expand(lists: &[String]) -> Vec<String> {
    let mut names = Vec::new();
    for pattern in lists.iter().flat_map(|list| patterns(list)) {
        names.extend(expand_pattern(pattern));
    }
    without_repeats(names)
}

fn expand_pattern(pattern: &str) -> Vec<String> {
    let mut names = vec![String::new()];
    for piece in pieces(pattern).expect("the budget has checked the pattern") {
        let endings = piece.expand();
        // Append in place where that is possible: a pattern may have hundreds of such pieces.
        if let [ending] = endings.as_slice() {
            for name in &mut names {
                name.push_str(ending);
            }
            continue;
        }
        let mut longer_names = Vec::with_capacity(names.len() * endings.len());
        for name in &names {
            for ending in &endings {
                longer_names.push([name.as_str(), ending].concat());
            }
        }
        names = longer_names;
    }
    names
}

fn without_repeats(names: Vec<String>) -> Vec<String> {
    let mut seen = HashSet::new();
    let mut is_first = Vec::with_capacity(names.len());
    for name in &names {
        is_first.push(seen.insert(name));
    }
    let firsts = names.into_iter().zip(is_first).filter(|&(_, is_first)| is_first);
    firsts.map(|(name, _)| name).collect()
}

/// Writes names as patterns again, where neighbours differ only in a last number that counts up.
pub(super) fn compress(names: &[String]) -> Vec<String> {
    let mut patterns = Vec::new();
    for run in names.chunk_by(|name, next| is_successor(name, next)) {
        if let [first, .., last] = run {
            let (stem, first_number) = split_last_number(first);
            let (_, last_number) = split_last_number(last);
            patterns.push(format!("{stem}[{first_number}-{last_number}]"));
        } else {
            patterns.push(run[0].clone());
        }
    }
    patterns
}

/// Whether `next` is `name` with its last number one higher, and padded alike.
fn is_successor(name: &str, next: &str) -> bool {
    let (stem, digits) = split_last_number(name);
    let (next_stem, next_digits) = split_last_number(next);
    let Ok(number) = digits.parse::<u32>() else { return false };
    let Some(successor) = number.checked_add(1) else { return false };
    stem == next_stem && next_digits == format!("{successor:0width$}", width = digits.len())
}

/// Splits `n007` into `n` and `007`.
fn split_last_number(name: &str) -> (&str, &str) {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    name.split_at(stem.len())
}

/// Splits a list at the commas and spaces outside brackets.
fn patterns(list: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    let ends_pattern = move |c: char| {
        match c {
            '[' => in_brackets = true,
            ']' => in_brackets = false,
            _ => {}
        }
        !in_brackets && (c == ',' || c.is_whitespace())
    };
    list.split(ends_pattern).filter(|pattern| !pattern.is_empty())
}

fn pieces(pattern: &str) -> Result<Vec<Piece<'_>>, String> {
    let pieces: Option<_> = pattern.split_inclusive(']').map(Piece::parse).collect();
    pieces.ok_or_else(|| format!("`{}` is not a host range like `n[01-16,20]`", excerpt(pattern)))
}
