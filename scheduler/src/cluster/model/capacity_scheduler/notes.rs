//! Says which settings of YARN were not carried over.

use std::collections::{BTreeMap, HashSet};

use tightknit_topology::shared::{excerpt, shortened};

use super::{PREFIX, ROOT};
use crate::cluster::listed;

const MAX_UNUSED_NOTES: usize = 100;
const MAX_SETTING_CHARS: usize = 120;

/// What comes nearest to the settings whose names start so.
const NEAREST: [(&str, &str); 5] = [
    ("acl_", "a token can be limited to some queues"),
    ("queue-mappings", "each request names its queue"),
    ("accessible-node-labels", "a request can require labels of its nodes"),
    ("ordering-policy", "`usage_half_life_seconds` orders users by their recent usage"),
    ("minimum-user-limit-percent", "`user_limit` is a fixed limit for each user"),
];

/// One note for each setting among the unused `properties`, with the queues that have it. `paths`
/// are those of all queues, as in `root.a.b`.
pub(super) fn of_unused<'a>(
    properties: impl Iterator<Item = &'a String>,
    paths: &HashSet<String>,
) -> Vec<String> {
    let mut queues_by_setting = BTreeMap::<&str, Vec<&str>>::new();
    for property in properties {
        let property = property.strip_prefix(PREFIX).unwrap_or(property);
        let (path, setting) = split_path(property, paths);
        queues_by_setting.entry(setting).or_default().extend(path);
    }

    let mut notes = Vec::new();
    for (setting, queues) in queues_by_setting.iter().take(MAX_UNUSED_NOTES) {
        let shown = shortened(setting.escape_debug(), MAX_SETTING_CHARS);
        let mut note = format!("`{shown}`");
        if !queues.is_empty() {
            note += &format!(" of {}", listed(queues.iter().map(|path| excerpt(path))));
        }
        note += " has no counterpart, and is left out";
        if let Some((_, nearest)) = NEAREST.iter().find(|(start, _)| setting.starts_with(start)) {
            note += &format!("; {nearest}");
        }
        notes.push(note);
    }
    if queues_by_setting.len() > MAX_UNUSED_NOTES {
        let rest = queues_by_setting.len() - MAX_UNUSED_NOTES;
        notes.push(format!("{rest} more settings have no counterpart, and are left out"));
    }
    notes
}

/// Splits `root.a.b.state` into the longest path of a queue, if it starts with one, and the rest.
fn split_path<'a>(property: &'a str, paths: &HashSet<String>) -> (Option<&'a str>, &'a str) {
    let mut split = (None, property);
    for (dot, _) in property.match_indices('.') {
        let path = &property[..dot];
        if path != ROOT && !paths.contains(path) {
            break;
        }
        split = (Some(path), &property[dot + 1..]);
    }
    split
}
