//! Lists of CPU or NUMA node numbers as Linux writes them: `0-15,32-47`.

use std::ffi::c_ulong;
use std::ops::RangeInclusive;

const MAX_LIST_BYTES: usize = 16 << 10;

/// How many ids the list holds; `None` if it is not such a list.
pub(crate) fn count(list: &str) -> Option<u32> {
    if list.len() > MAX_LIST_BYTES || list.contains('+') {
        return None;
    }
    let mut count = 0;
    for item in list.split(',') {
        let range = parse_range(item)?;
        if range.is_empty() {
            return None;
        }
        count += range.len() as u32;
    }
    Some(count)
}

/// The ids of a list that `count` has passed.
pub fn ids(list: &str) -> impl Iterator<Item = u16> {
    list.split(',').filter_map(parse_range).flatten()
}

pub(crate) fn contains(list: &str, id: usize) -> bool {
    ids(list).any(|listed| usize::from(listed) == id)
}

/// Reads `3` or `0-15`.
fn parse_range(item: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    Some(first.parse().ok()?..=last.parse().ok()?)
}

/// Writes the set bits of a kernel-style mask as a list; `None` if no bit is set.
pub(crate) fn from_mask(words: &[c_ulong]) -> Option<String> {
    const WORD_BITS: usize = c_ulong::BITS as usize;
    let is_set = |id: &usize| words[id / WORD_BITS] & (1 << (id % WORD_BITS)) != 0;
    let ids: Vec<usize> = (0..words.len() * WORD_BITS).filter(is_set).collect();
    if ids.is_empty() {
        return None;
    }
    let mut ranges = Vec::new();
    for run in ids.chunk_by(|a, b| a + 1 == *b) {
        ranges.push(match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    }
    Some(ranges.join(","))
}
