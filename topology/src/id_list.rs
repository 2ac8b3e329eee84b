//! Lists of CPU or NUMA node numbers as Linux writes them: `0-15,32-47`.

use std::ffi::c_ulong;

const MAX_LIST_BYTES: usize = 16 << 10;
const MAX_ID: u32 = 65_535;

/// How many ids the list holds; `None` if it is not such a list.
pub(crate) fn count(list: &str) -> Option<u32> {
    if list.len() > MAX_LIST_BYTES {
        return None;
    }
    let id = |digits: &str| {
        let id: u32 = digits.parse().ok()?;
        (id <= MAX_ID && !digits.starts_with('+')).then_some(id)
    };
    list.split(',')
        .map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(id(last)?.checked_sub(id(first)?)? + 1)
        })
        .sum()
}

/// The ids of a list that `count` has passed.
pub fn ids(list: &str) -> impl Iterator<Item = u16> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(range).flatten()
}

pub(crate) fn contains(list: &str, id: usize) -> bool {
    ids(list).any(|listed| usize::from(listed) == id)
}

/// Writes the set bits of a kernel-style mask as a list; `None` if no bit is set.
pub(crate) fn from_mask(words: &[c_ulong]) -> Option<String> {
    let bits = c_ulong::BITS as usize;
    let ids: Vec<usize> =
        (0..words.len() * bits).filter(|id| words[id / bits] >> (id % bits) & 1 == 1).collect();
    let ranges: Vec<String> = ids
        .chunk_by(|a, b| a + 1 == *b)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        })
        .collect();
    (!ranges.is_empty()).then(|| ranges.join(","))
}
