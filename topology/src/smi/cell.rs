//! Tells a row's cells apart by their spelling, even where the spaces between them are lost.

use super::line::{Word, split_numbered, starts_with_digit, strip_prefix_any_case};

const FIXED_LABELS: [&str; 7] = ["X", "PIX", "PXB", "PHB", "NODE", "SYS", "SOC"];

/// What a cell holds when `nvidia-smi` does not know an affinity.
pub(super) const UNKNOWN: &str = "N/A";

/// The rest of `text` after the link label that it starts with, if it starts with one.
pub(super) fn strip_link_label(text: &str) -> Option<&str> {
    // In `NV10-63` nothing says where the count ends and the CPUs begin.
    if let Some((_count, rest)) = split_numbered(text, "NV")
        && !rest.starts_with(['-', ','])
    {
        return Some(rest);
    }
    FIXED_LABELS.iter().find_map(|label| strip_prefix_any_case(text, label))
}

/// Whether a word is one or more link labels, with perhaps the first affinity glued on.
pub(super) fn is_link_labels(word: &str) -> bool {
    let Some(mut rest) = strip_link_label(word) else { return false };
    while let Some(shorter) = strip_link_label(rest) {
        rest = shorter;
    }
    rest.is_empty() || is_affinity(rest)
}

pub(super) fn is_affinity(word: &str) -> bool {
    starts_with_digit(word) || strip_prefix_any_case(word, UNKNOWN).is_some()
}

/// Splits a word into its first link label and what is glued to it. A word that is not made of
/// labels stays whole, to be reported.
pub(super) fn split_link_label(word: Word<'_>) -> (&str, Option<Word<'_>>) {
    match strip_link_label(word.text) {
        Some(rest) if is_link_labels(word.text) => {
            let label = &word.text[..word.text.len() - rest.len()];
            (label, word.tail(rest))
        }
        _ => (word.text, None),
    }
}

/// Whether a word is a cell, or the end of an affinity that a line break cut.
pub(super) fn is_cell(word: &str) -> bool {
    is_link_labels(word) || word.starts_with(['-', ',']) || is_affinity(word)
}

/// Whether a word has only characters that cells have, and so could be any piece of a cell.
pub(super) fn could_be_part_of_cell(word: &str) -> bool {
    let occurs_in_cells =
        |c: char| c.is_ascii_digit() || "-,/ABDEHINOPSVXYC".contains(c.to_ascii_uppercase());
    word.chars().all(occurs_in_cells) && split_numbered(word, "NIC").is_none()
}
