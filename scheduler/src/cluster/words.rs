//! Small helpers for the wording of messages.

/// Counts things in words: "1 GPU", "2 GPUs".
pub fn counted(count: usize, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{plural}")
}

/// Counts thousandths of things in words: "1 GPU", "0.25 GPUs".
pub(super) fn in_thousandths(thousandths: usize, noun: &str) -> String {
    let plural = if thousandths == 1000 { "" } else { "s" };
    format!("{} {noun}{plural}", decimal(thousandths))
}

/// Some thousandths as a number, which prints without a point if it is whole.
pub(super) fn decimal(thousandths: usize) -> f64 {
    thousandths as f64 / 1000.0
}

/// Lists the first few of some names: "a, b, c and 4 more".
pub fn listed(names: impl IntoIterator<Item = impl ToString>) -> String {
    const MAX_SHOWN: usize = 5;
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(MAX_SHOWN).map(|name| name.to_string()).collect();
    let shown = shown.join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
