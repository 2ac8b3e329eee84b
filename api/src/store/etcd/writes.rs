//! Fits entries and batches into etcd's limits: a long value is split among several keys, and a
//! large batch among several transactions.

use std::collections::{BTreeMap, HashMap};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::store::backend::{Change, Entries};

/// etcd's default limit on the operations of one transaction.
pub(super) const MAX_OPERATIONS: usize = 128;
/// Well under etcd's default limit on a request, which is 1.5 MiB.
const MAX_TRANSACTION_BYTES: usize = 1 << 20;
pub(super) const MAX_VALUE_BYTES: usize = 512 << 10;
/// The directory of the entries, under the store's prefix.
pub(super) const DATA: &str = "data";

/// Puts or deletes one key of etcd. The redo log stores a write as the JSON `[name, value]`.
#[derive(Serialize, Deserialize, Clone)]
#[serde(from = "(String, Option<String>)", into = "(String, Option<String>)")]
pub(super) struct Write {
    /// The key, without the store's prefix.
    pub name: String,
    /// The value in base64, or `None` to delete the key.
    pub base64: Option<String>,
}

impl Write {
    pub fn put(name: String, value: &[u8]) -> Self {
        Self { name, base64: Some(BASE64_STANDARD.encode(value)) }
    }

    fn delete(name: String) -> Self {
        Self { name, base64: None }
    }

    fn bytes(&self) -> usize {
        self.name.len() + self.base64.as_ref().map_or(0, String::len)
    }
}

impl From<(String, Option<String>)> for Write {
    fn from((name, base64): (String, Option<String>)) -> Self {
        Self { name, base64 }
    }
}

impl From<Write> for (String, Option<String>) {
    fn from(write: Write) -> Self {
        (write.name, write.base64)
    }
}

/// Cuts writes into runs that each fit one transaction.
pub(super) fn split_into_transactions(writes: &[Write]) -> Vec<&[Write]> {
    let mut runs = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    for (index, write) in writes.iter().enumerate() {
        let count = index - start;
        let is_full = count == MAX_OPERATIONS || bytes + write.bytes() > MAX_TRANSACTION_BYTES;
        if is_full && count > 0 {
            runs.push(&writes[start..index]);
            start = index;
            bytes = 0;
        }
        bytes += write.bytes();
    }
    if start < writes.len() {
        runs.push(&writes[start..]);
    }
    runs
}

/// Splits long values into parts and joins them again.
///
/// The first part of an entry is under `data/KEY`, and part N under `data/KEY\0N`, which sorts
/// directly after it.
#[derive(Default)]
pub(super) struct ValueParts {
    /// The number of parts of each entry that has more than one. When such a value shrinks or
    /// goes, its spare parts must be deleted.
    counts: HashMap<String, usize>,
}

impl ValueParts {
    /// Joins all that etcd has under `data/`, in order, into entries.
    pub fn join(&mut self, parts: Entries) -> Entries {
        self.counts.clear();
        let mut entries = Entries::new();
        for (name, part) in parts {
            let key = name.get(DATA.len() + 1..).unwrap_or_default();
            if let Some((owner, _)) = key.split_once('\0')
                && let Some((last_key, last_value)) = entries.last_mut()
                && owner == last_key
            {
                last_value.extend(part);
                *self.counts.entry(owner.into()).or_insert(1) += 1;
            } else {
                entries.push((key.into(), part));
            }
        }
        entries
    }

    /// The writes that carry out a batch.
    pub fn split(&mut self, batch: &[Change]) -> Vec<Write> {
        // etcd refuses a transaction that writes a key twice, so only each key's last change stays.
        let mut last_values = BTreeMap::new();
        for Change { key, value } in batch {
            last_values.insert(key, value.as_deref().unwrap_or_default());
        }

        let mut writes = Vec::new();
        for (key, value) in last_values {
            let old_count = self.counts.remove(key).unwrap_or(1);
            let new_count = value.len().div_ceil(MAX_VALUE_BYTES);
            if new_count > 1 {
                self.counts.insert(key.clone(), new_count);
            }
            for (index, part) in value.chunks(MAX_VALUE_BYTES).enumerate() {
                writes.push(Write::put(part_name(key, index), part));
            }
            for index in new_count..old_count {
                writes.push(Write::delete(part_name(key, index)));
            }
        }
        writes
    }
}

fn part_name(key: &str, index: usize) -> String {
    if index == 0 { format!("{DATA}/{key}") } else { format!("{DATA}/{key}\0{index:06}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redo_log_keeps_the_form_that_format_1_wrote() {
        let json = r#"[["data/a","MQ=="],["data/b",null]]"#;
        let writes = [Write::put("data/a".into(), b"1"), Write::delete("data/b".into())];
        assert_eq!(serde_json::to_string(&writes).unwrap(), json);
        let read: Vec<Write> = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&read).unwrap(), json);
    }

    #[test]
    fn a_transaction_is_bounded_by_operations_and_by_bytes() {
        let lengths = |count: usize, value_bytes: usize| {
            let writes = vec![Write::put("a".into(), &vec![0; value_bytes]); count];
            Vec::from_iter(split_into_transactions(&writes).iter().map(|run| run.len()))
        };
        assert_eq!(lengths(0, 1), [0; 0]);
        assert_eq!(lengths(128, 1), [128]);
        assert_eq!(lengths(257, 1), [128, 128, 1]);
        assert_eq!(lengths(5, 300 << 10), [2, 2, 1]);
    }
}
