//! Slurm's host ranges, such as `rack[1-2]-n[001-016,020],login`.

use std::collections::HashSet;

use crate::error::excerpt;

const MAX_NAMES: u64 = 500_000;
const MAX_EXPANDED_BYTES: u64 = 32 << 20;
/// The longest DNS name.
const MAX_NAME_BYTES: usize = 253;

/// Text, then the numbers that follow it, if any.
struct Piece<'a> {
    text: &'a str,
    ranges: Vec<Range>,
}

struct Range {
    first: u32,
    last: u32,
    /// The digits of `first`, which leading zeros make more.
    width: usize,
}

/// What a whole file's ranges have expanded to so far.
#[derive(Default)]
pub(super) struct Allowance {
    names: u64,
    bytes: u64,
}

impl Allowance {
    /// Checks a list and counts its names, without making them.
    pub fn take(&mut self, list: &str) -> Result<(), String> {
        for pattern in patterns(list) {
            let (mut names, mut longest) = (1u64, String::new());
            for Piece { text, ranges } in pieces(pattern)? {
                let digits =
                    ranges.iter().map(|range| range.width.max(range.last.to_string().len())).max();
                longest.extend([text, &"0".repeat(digits.unwrap_or(0))]);
                let count: u64 =
                    ranges.iter().map(|range| u64::from(range.last - range.first) + 1).sum();
                names = names.saturating_mul(count.max(1));
            }
            check_name(&longest).map_err(|_| bad_name(pattern))?;
            self.names = self.names.saturating_add(names);
            self.bytes = self.bytes.saturating_add(names.saturating_mul(longest.len() as u64));
            if self.names > MAX_NAMES || self.bytes > MAX_EXPANDED_BYTES {
                return Err(format!(
                    "with `{}` there are over {MAX_NAMES} names or {} MiB of them, which is the limit",
                    excerpt(pattern),
                    MAX_EXPANDED_BYTES >> 20
                ));
            }
        }
        Ok(())
    }
}

pub(super) fn check_name(name: &str) -> Result<(), String> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if plain && (1..=MAX_NAME_BYTES).contains(&name.len()) { Ok(()) } else { Err(bad_name(name)) }
}

fn bad_name(name: &str) -> String {
    format!(
        "`{}` is not a name; use 1 to {MAX_NAME_BYTES} letters, digits, `-`, `_` or `.`",
        excerpt(name)
    )
}

/// The names in one list.
pub fn host_names(list: &str) -> Result<Vec<String>, String> {
    Allowance::default().take(list)?;
    Some(expand(&[list.into()])).filter(|names| !names.is_empty()).ok_or_else(|| bad_name(list))
}

/// The names of lists that an `Allowance` has taken, in order and each once.
pub(super) fn expand(lists: &[String]) -> Vec<String> {
    let mut all = Vec::new();
    for pattern in lists.iter().flat_map(|list| patterns(list)) {
        let mut names = vec![String::new()];
        for Piece { text, ranges } in pieces(pattern).expect("the allowance has checked it") {
            let numbers = |&Range { first, last, width }| {
                (first..=last).map(move |number| format!("{text}{number:0width$}"))
            };
            let endings: Vec<String> = if ranges.is_empty() {
                vec![text.into()]
            } else {
                ranges.iter().flat_map(numbers).collect()
            };
            match endings.as_slice() {
                [only] => names.iter_mut().for_each(|name| name.push_str(only)),
                _ => {
                    names = names
                        .iter()
                        .flat_map(|name| {
                            endings.iter().map(move |end| [name.as_str(), end].concat())
                        })
                        .collect()
                }
            }
        }
        all.append(&mut names);
    }
    let mut seen = HashSet::new();
    let is_first: Vec<bool> = all.iter().map(|name| seen.insert(name)).collect();
    all.into_iter().zip(is_first).filter_map(|(name, is_first)| is_first.then_some(name)).collect()
}

/// Writes names as ranges again, where neighbours differ only in a last number that counts up.
pub(super) fn compress(names: &[String]) -> Vec<String> {
    let split = |name| {
        let stem = str::trim_end_matches(name, |c: char| c.is_ascii_digit());
        (stem, &name[stem.len()..])
    };
    let follows = |a, b| {
        let ((stem, first), (next_stem, second)) = (split(a), split(b));
        let next = first.parse::<u32>().ok().and_then(|number| number.checked_add(1));
        stem == next_stem
            && next.is_some_and(|next| format!("{next:0width$}", width = first.len()) == second)
    };
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let pattern = |run: &[_]| match (split(run[0]), split(run[run.len() - 1])) {
        ((stem, first), (_, last)) if run.len() > 1 => format!("{stem}[{first}-{last}]"),
        _ => run[0].to_owned(),
    };
    names.chunk_by(|a, b| follows(a, b)).map(pattern).collect()
}

/// Splits a list at the commas and spaces outside brackets.
fn patterns(list: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    let ends_pattern = move |c: char| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        !in_brackets && (c == ',' || c.is_whitespace())
    };
    list.split(ends_pattern).filter(|pattern| !pattern.is_empty())
}

fn pieces(pattern: &str) -> Result<Vec<Piece<'_>>, String> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let number = |digits: &str| digits.trim().parse().ok().filter(|_| !digits.contains('+'));
        Some(Range { first: number(first)?, last: number(last)?, width: first.trim().len() })
            .filter(|range| range.first <= range.last)
    };
    let piece = |piece| match str::split_once(piece, '[') {
        Some((text, ranges)) => Some(Piece {
            text,
            ranges: ranges.strip_suffix(']')?.split(',').map(range).collect::<Option<_>>()?,
        }),
        None => Some(Piece { text: piece, ranges: Vec::new() }),
    };
    let pieces: Option<_> = pattern.split_inclusive(']').map(piece).collect();
    pieces.ok_or_else(|| format!("`{}` is not a host range like `n[01-16,20]`", excerpt(pattern)))
}
