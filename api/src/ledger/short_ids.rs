//! Short ids: the last digits of an allocation's id, for people to type.

use std::collections::BTreeSet;

use tightknit_scheduler::cluster::{AllocationId, Refusal};

use super::Ledger;
use super::keys::{ID_DIGITS, is_allocation_id};
use crate::problem::Problem;

/// These digits have 16 million values, so a new id seldom has to be drawn twice.
const SHORT_ID_DIGITS: usize = 6;

/// The short id of an allocation; `None` if its id does not have the usual form.
pub(crate) fn short_id(id: &str) -> Option<&str> {
    is_allocation_id(id).then(|| &id[ID_DIGITS - SHORT_ID_DIGITS..])
}

pub(crate) fn is_short_id(text: &str) -> bool {
    text.len() == SHORT_ID_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Finds allocations by the value of their short ids. Only those that an earlier version made can
/// share one.
#[derive(Default)]
pub(super) struct ShortIds(BTreeSet<(u32, AllocationId)>);

impl ShortIds {
    pub fn insert(&mut self, id: &AllocationId) {
        if let Some(value) = value_of(id) {
            self.0.insert((value, id.clone()));
        }
    }

    pub fn remove(&mut self, id: &AllocationId) {
        if let Some(value) = value_of(id) {
            self.0.remove(&(value, id.clone()));
        }
    }

    /// Whether some allocation has the short id that this id has.
    pub fn is_taken(&self, id: &AllocationId) -> bool {
        value_of(id).is_some_and(|value| self.with_value(value).next().is_some())
    }

    fn with_value(&self, value: u32) -> impl Iterator<Item = &AllocationId> {
        let from_value = self.0.range((value, AllocationId::from(String::new()))..);
        from_value.take_while(move |(found, _)| *found == value).map(|(_, id)| id)
    }

    fn find(&self, short_id: &str) -> Result<AllocationId, Problem> {
        let value = u32::from_str_radix(short_id, 16).map_err(|_| Refusal::UnknownAllocation)?;
        let mut found = self.with_value(value);
        match (found.next(), found.next()) {
            (Some(only), None) => Ok(only.clone()),
            (Some(one), Some(other)) => Err(Problem::invalid(format!(
                "{short_id} is short for both {one} and {other}; give the whole id"
            ))),
            (None, _) => Err(Refusal::UnknownAllocation.into()),
        }
    }
}

fn value_of(id: &AllocationId) -> Option<u32> {
    u32::from_str_radix(short_id(id.as_str())?, 16).ok()
}

impl Ledger {
    /// The whole id of the allocation that has a short id.
    pub fn find_by_short_id(&self, short_id: &str) -> Result<AllocationId, Problem> {
        self.keys.short_ids.find(short_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_id_that_two_allocations_share_names_neither() {
        let [one, other] =
            ["0000000100abcdef", "0000000277abcdef"].map(|id| AllocationId::from(id.to_owned()));
        let mut ids = ShortIds::default();
        ids.insert(&one);
        assert!(ids.is_taken(&other));
        ids.insert(&other);
        assert!(ids.find("abcdef").unwrap_err().detail.contains("give the whole id"));
        ids.remove(&one);
        assert_eq!(ids.find("abcdef").unwrap(), other);
        assert!(ids.find("abcdee").is_err());
    }
}
